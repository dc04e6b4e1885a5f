"""Restates a node in an opset that atc reads, where that changes nothing that it computes.

A change of an operator's definition is crossed only if it is listed here, so an opset newer than
this file is declined, not guessed at. What is left is then checked against the target's schema.
"""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx.defs import OpSchema

from ort_bridge import Graph, Node, Value
from ort_bridge.onnx_export import find_schema

OLDEST, NEWEST = 11, 18

# By opset: the operators that there gained only types, attributes, choices or broadcasting, or
# whose other differences `_difference` looks for.
_SHAPING = (
    "Cast ConstantOfShape Flatten Identity Pad Reshape Shape Size Squeeze Transpose Unsqueeze"
)
_WIDENED = {
    8: "Max MaxPool Mean Min Sum",
    9: "BatchNormalization Cast Flatten Gemm Greater Less MatMul PRelu",
    10: "AveragePool Dropout MaxPool Slice TopK",
    11: "ArgMax ArgMin AveragePool Clip Concat Conv ConvTranspose DepthToSpace Equal Flatten Gather"
    " Gemm Hardmax LogSoftmax LpPool MaxPool MaxUnpool Pad ReduceL1 ReduceL2 ReduceLogSum"
    " ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum ReduceSumSquare Slice"
    " Softmax Split Squeeze TopK Unsqueeze",
    19: "AveragePool Cast Equal Identity Pad Reshape Resize Shape Size",
    20: "ConstantOfShape ReduceMax ReduceMin",
    21: _SHAPING,
    22: "Acos Acosh Asin Asinh Atan Atanh AveragePool Conv ConvTranspose Cos Cosh Det Dropout Elu"
    " EyeLike GlobalAveragePool GlobalLpPool GlobalMaxPool HardSigmoid HardSwish"
    " InstanceNormalization LSTM LpNormalization LpPool MaxPool MaxRoiPool MaxUnpool RoiAlign Round"
    " Selu Sin Sinh Softplus Softsign ThresholdedRelu",
    23: _SHAPING,
    24: _SHAPING + " TopK",
    25: _SHAPING,
    27: "Range",
    28: "Cast Celu DepthToSpace Einsum Mod OneHot ReduceLogSum ReduceLogSumExp ReverseSequence"
    " SpaceToDepth",
    29: "GatherND Gemm",
}
_NEW_CHOICES = {"mode": "wrap", "coordinate_transformation_mode": "half_pixel_symmetric"}
# These concern only 8-bit floats, which the provider never takes.
_IRRELEVANT = {"Cast": ("saturate", "round_mode")}
# Attributes that are inputs by opset 11, in the inputs' order.
_NOW_INPUTS = {
    "Clip": ("min", "max"),
    "Pad": ("pads", "value"),
    "Slice": ("starts", "ends", "axes"),
    "TopK": ("k",),
}


def target_opset(graph: Graph) -> int:
    used = max((node.opset for node in graph.nodes if not node.domain), default=NEWEST)
    return min(max(used, OLDEST), NEWEST)


def convert(node: Node, opset: int) -> list[Node] | str:
    """Nodes of `opset` that compute the same, or the reason why there are none."""
    if node.op_type == "Gelu" and node.opset <= max(_WIDENED):
        return _gelu(node, opset)
    own, target = (find_schema(node.op_type, "", version) for version in (node.opset, opset))
    refusal = f"atc reads opsets {OLDEST} to {NEWEST}, and at opset {opset} {node.op_type}"
    if own is None or target is None:
        return f"{refusal} does not exist"
    if own.since_version == target.since_version:
        return [replace(node, opset=opset)]
    low, high = sorted((node.opset, opset))
    for version in range(low + 1, high + 1):
        schema = find_schema(node.op_type, "", version)
        changed = schema is not None and schema.since_version == version
        if changed and node.op_type not in _WIDENED.get(version, "").split():
            return f"{refusal} is not known to mean what it does at opset {node.opset}"

    result = replace(node, opset=opset, inputs=list(node.inputs), attributes=dict(node.attributes))
    if node.opset < OLDEST:
        _attributes_to_inputs(result, own)
    for name in node.attributes.keys() & result.attributes.keys() - target.attributes.keys():
        item = result.attributes.pop(name)
        if not _has_no_effect(own, name, item):
            return f"{refusal} has no attribute {name!r}"
    if difference := _difference(result, own, target):
        return f"{refusal} {difference}"
    return [result]


def _has_no_effect(schema: OpSchema, name: str, item: Any) -> bool:
    if name in _IRRELEVANT.get(schema.name, ()):
        return True
    if name == "dilations":
        return all(step == 1 for step in item)
    default = onnx.helper.get_attribute_value(schema.attributes[name].default_value)
    return bool(item == (default.decode() if isinstance(default, bytes) else default))


def _attributes_to_inputs(node: Node, own: OpSchema) -> None:
    names = [name for name in _NOW_INPUTS.get(node.op_type, ()) if name in own.attributes]
    dtype = node.reads()[0].dtype
    for name in names:
        item = node.attributes.pop(name, None)
        if item is None:
            node.inputs.append(None)
            continue
        with np.errstate(over="ignore"):  # a bound of FLT_MAX, for float16
            array = np.array(item, dtype) if isinstance(item, float) else np.array(item, ndmin=1)
        node.inputs.append(Value.of(name, array if array.size else array.astype(np.int64)))
    while node.inputs[-1] is None:
        node.inputs.pop()


def _difference(node: Node, own: OpSchema, target: OpSchema) -> str | None:
    allowed = {each.type_param_str: each.allowed_type_strs for each in target.type_constraints}
    for values, formals in ((node.inputs, target.inputs), (node.outputs, target.outputs)):
        for index, value in enumerate(values):
            kind = formals[min(index, len(formals) - 1)].type_str
            if value is not None and str(value.type) not in allowed.get(kind, [kind]):
                return f"does not take {value.type}"
    for name, choice in _NEW_CHOICES.items():
        if node.attributes.get(name) == choice:
            return f"has no {name} {choice!r}"
    first, since = node.reads()[0], own.since_version
    if since >= 22 and node.attributes.get("ceil_mode"):
        return "keeps a last window that starts in the padding, with ceil_mode"
    if since > NEWEST and node.op_type == "Gemm" and first.rank != 2:
        return "takes only matrices"
    is_float = first.dtype is not None and first.dtype.kind == "f"
    if since > NEWEST and node.op_type == "Mod" and is_float and not node.attributes.get("fmod"):
        return "takes floats only with fmod"
    return None


def _gelu(node: Node, opset: int) -> list[Node]:
    """The formulas that define it."""
    (x,), nodes = node.reads(), []

    def step(op_type: str, *operands: Value | float) -> Value:
        inputs: list[Value | None] = [
            item if isinstance(item, Value) else Value.of("gelu", np.array(item, x.dtype))
            for item in operands
        ]
        result = Value(f"{node.name}_{op_type}", x.type)
        nodes.append(Node(op_type, inputs, [result], opset=opset, name=result.name))
        return result

    if node.attributes.get("approximate") == "tanh":
        cubic = step("Add", x, step("Mul", step("Pow", x, 3.0), 0.044715))
        curve = step("Tanh", step("Mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = step("Erf", step("Div", x, math.sqrt(2)))
    step("Mul", step("Mul", x, 0.5), step("Add", curve, 1.0))
    nodes[-1].outputs = list(node.outputs)
    return nodes
