"""A graph, as TensorRT's ONNX parser reads it."""

from __future__ import annotations

from typing import Any

import ml_dtypes
import numpy as np
import onnx

from ort_bridge import Graph, Node, Value, ValueType, dtypes
from ort_bridge.dtypes import Array, DType
from ort_bridge.onnx_export import Exporter, write_tensor
from ort_provider_tensorrt.library import Library, without_source

# By the names of TensorRT's DataType. It narrows float64 and the other integers without a word.
TYPES: dict[str, DType] = {
    "FLOAT": np.dtype(np.float32),
    "HALF": np.dtype(np.float16),
    "BF16": dtypes.BFLOAT16,
    "INT8": np.dtype(np.int8),
    "INT32": np.dtype(np.int32),
    "INT64": np.dtype(np.int64),
    "BOOL": np.dtype(np.bool_),
    "UINT8": np.dtype(np.uint8),
    "FP8": np.dtype(ml_dtypes.float8_e4m3fn),
}
WEIGHT_TYPES = frozenset(map(np.dtype, (ml_dtypes.int4, ml_dtypes.float4_e2m1fn)))
"""Further types that constants may have."""

_LENT_FROM = 1024
"""Weights of this many bytes are lent to the parser: no copy, and no limit of 2 GiB."""


class Network:
    """Keeps together what must outlive a build: the builder, the parser and the lent weights."""

    def __init__(self, library: Library, graph: Graph) -> None:
        trt = library.trt
        self._lent: dict[str, Array] = {}
        model = Exporter(self._store).export(graph)
        self.builder = trt.Builder(library.logger)
        strong = 1 << int(trt.NetworkDefinitionCreationFlag.STRONGLY_TYPED)
        self.definition = self.builder.create_network(strong)
        self._parser = parser = trt.OnnxParser(self.definition, library.logger)
        self.refusals: dict[Node | None, str] = {}
        """The parser's reasons, under `None` where it names no node."""
        if (
            parser.load_model_proto(model.SerializeToString())
            and all(
                parser.load_initializer(k, a.ctypes.data, a.nbytes) for k, a in self._lent.items()
            )
            and parser.parse_model_proto()
        ):
            self._check_types(graph)
            return
        owners = {
            name: node
            for node, proto in zip(graph.nodes, model.graph.node, strict=False)
            for name in _node_names(proto)
        }
        for error in map(parser.get_error, range(parser.num_errors)):
            self.refusals.setdefault(owners.get(error.node_name()), _reason(error))
        self.refusals = self.refusals or {None: "the parser gave no reason"}

    def _store(self, proto: onnx.TensorProto, array: Array) -> None:
        if array.nbytes < _LENT_FROM:
            write_tensor(proto, array)
            return
        proto.data_type, proto.data_location = dtypes.CODES[array.dtype], onnx.TensorProto.EXTERNAL
        proto.dims.extend(array.shape)
        packed = array.dtype in dtypes.PACKED
        self._lent[proto.name] = dtypes.pack(array) if packed else np.ascontiguousarray(array)

    def _check_types(self, graph: Graph) -> None:
        producers = graph.producers()
        for index, value in enumerate(graph.outputs):
            made = self.definition.get_output(index).dtype.name
            if made not in TYPES or TYPES[made] != value.dtype:
                self.refusals[producers[value]] = f"it would give {made} for {value.type}"

    def inputs(self) -> list[Any]:
        return [self.definition.get_input(index) for index in range(self.definition.num_inputs)]


def unsqueeze_quantized_scalars(graph: Graph) -> None:
    """The parser reshapes a scalar to dequantise it, which the builder forbids for a constant."""
    nodes: list[Node] = []
    for node in graph.nodes:
        nodes.append(node)
        for body in node.bodies():
            unsqueeze_quantized_scalars(body)
        held = node.constant(0) if node.qualified_type == "DequantizeLinear" else None
        if held is not None and held.ndim == 0:
            (result,) = node.writes()
            row = Value(f"{result.name}/row", ValueType.tensor(result.dtype, (1,)))
            node.inputs = [Value.of(f"{result.name}/quantized", held.reshape(1)), *node.inputs[1:]]
            node.outputs = [row]
            nodes.append(Node("Squeeze", [row], [result], opset=node.opset))
    graph.nodes = nodes


def _node_names(proto: onnx.NodeProto) -> list[str]:
    inner = [node for attribute in proto.attribute for node in attribute.g.node]
    return [proto.name, *(name for node in inner for name in _node_names(node))]


def _reason(error: Any) -> str:
    text = error.desc().strip()
    if text == "false":  # the whole of the assertion that turns away an operator
        return f"{error.node_operator()} is not supported"
    lines = [line for line in text.splitlines() if not line.startswith("Invalid Node")]
    return without_source(lines[0] if lines else text)
