"""Rewrites a float32 graph to compute in float16, since a strongly typed network has no such flag.

Products and convolutions are narrowed, and operators that cannot overflow much follow them while
all their inputs are float16 already. The rest stay in float32: softmax, normalisation, reductions,
powers, and any node with a constant that float16 cannot hold, such as an attention mask's. The
graph's inputs and outputs keep their types.
"""

from __future__ import annotations

import numpy as np

from ort_bridge import Graph, Node, Value, ValueType, dtypes
from ort_bridge.dtypes import Array, DType

_FLOAT, _HALF = np.dtype(np.float32), np.dtype(np.float16)
_LEADERS = ("Conv", "ConvTranspose", "Einsum", "Gemm", "MatMul")
_FOLLOWERS = (
    *("Add", "AveragePool", "Clip", "Concat", "DepthToSpace", "Flatten", "Gather", "Gelu"),
    *("HardSigmoid", "HardSwish", "LeakyRelu", "MaxPool", "Mul", "PRelu", "Pad", "Relu", "Reshape"),
    *("Shape", "Sigmoid", "Slice", "Split", "Squeeze", "Tanh", "Transpose", "Unsqueeze"),
)


def _fits(array: Array) -> bool:
    largest = max(array.max(initial=0), -array.min(initial=0))
    return bool(largest == 0 or np.finfo(_HALF).smallest_normal <= largest <= np.finfo(_HALF).max)


def narrow(graph: Graph) -> None:
    halves: dict[Value, Value] = {}
    born_half: set[Value] = set()
    # TensorRT fuses these with their readers into integer kernels, which a cast would prevent.
    quantized = {node.outputs[0] for node in graph.nodes if node.op_type == "DequantizeLinear"}
    nodes: list[Node] = []
    widenings: set[Node] = set()

    def can_narrow(node: Node, floats: list[Value]) -> bool:
        if node.op_type in _FOLLOWERS:
            variables = [value for value in floats if value.constant is None]
            is_square = node.op_type == "Mul" and node.inputs[0] is node.inputs[1]
            if is_square or not variables or not born_half.issuperset(variables):
                return False
        elif node.op_type not in _LEADERS or not floats or not quantized.isdisjoint(floats):
            return False
        return all(value.constant is None or _fits(value.constant) for value in floats)

    def cast(source: Value, target: Value, dtype: DType, opset: int) -> Node:
        attributes = {"to": dtypes.CODES[dtype]}
        return Node("Cast", [source], [target], attributes, opset=opset, name=f"{target.name}/cast")

    for node in graph.nodes:
        floats = [value for value in node.reads() if value.dtype == _FLOAT]
        if node.domain or not can_narrow(node, floats):
            nodes.append(node)
            continue
        results = [value for value in node.writes() if value.dtype == _FLOAT]
        for value in dict.fromkeys(v for v in floats + results if v not in halves):
            half = halves[value] = Value(f"{value.name}/half", ValueType.tensor(_HALF, value.shape))
            if value.constant is not None:
                half.constant = value.constant.astype(_HALF)
            elif value not in results:
                nodes.append(cast(value, half, _HALF, node.opset))
        node.inputs = [value and halves.get(value, value) for value in node.inputs]
        node.outputs = [value and halves.get(value, value) for value in node.outputs]
        born_half.update(results)
        casts = [cast(halves[value], value, _FLOAT, node.opset) for value in results]
        nodes += [node, *casts]
        widenings.update(casts)
    read = {*graph.outputs, *(value for node in nodes for value in node.reads())}
    graph.nodes = [node for node in nodes if node not in widenings or node.outputs[0] in read]
