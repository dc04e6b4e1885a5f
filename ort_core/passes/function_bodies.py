"""Expands an operator into the body that ONNX defines for it, unless that body loses accuracy."""

from __future__ import annotations

from onnx import FunctionProto, NodeProto, TypeProto
from onnx.defs import OpSchema

from ort_bridge.errors import OrtError
from ort_bridge.graph import Graph, Node, Value, ValueType
from ort_bridge.onnx_export import Exporter, find_schema, write_type
from ort_core.loading.graphs import Arguments, GraphBuilder, Scope, read_opsets
from ort_core.loading.tensors import TensorReader
from ort_core.passes.cast_chains import shorten_casts
from ort_core.passes.dead_nodes import remove_dead_nodes
from ort_core.passes.sweep import Sweep

_INACCURATE = {
    # They take the exponential of the input as it is, which overflows.
    "LogCumSumExp",
    "ReduceLogSumExp",
    "Softplus",
    # They find the variance as a difference of two large means.
    "GroupNormalization",
    "LayerNormalization",
    "MeanVarianceNormalization",
    # It adds up its steps, and drifts.
    "Range",
}


def expand(node: Node) -> list[Node] | None:
    """Typed nodes that write the node's outputs, or None if there are none to be trusted."""
    schema = find_schema(node.op_type, node.domain, node.opset)
    if schema is None or node.op_type in _INACCURATE or node.bodies():
        return None
    proto = NodeProto(op_type=node.op_type, domain=node.domain)
    proto.input.extend(f"in{i}" if value else "" for i, value in enumerate(node.inputs))
    proto.output.extend(f"out{i}" if value else "" for i, value in enumerate(node.outputs))
    Exporter().write_attributes(proto, node)
    function = _function(schema, node, proto)
    if function is None:
        return None

    opsets = read_opsets(function.opset_import) | {node.domain: node.opset}
    defaults = {name: item.default_value for name, item in schema.attributes.items()}
    given = defaults | {item.name: item for item in proto.attribute}
    arguments: Arguments = {
        name: (item, Scope(opsets)) for name, item in given.items() if item.type
    }
    # The node's own outputs keep their types, which the rest of the graph was inferred from.
    results = [value and Value(f"{value.name}/result") for value in node.outputs]
    call = Node(node.op_type, node.inputs, results, name=node.name)
    sweep = Sweep([shorten_casts], mark="@")
    try:
        nodes = GraphBuilder(TensorReader()).inline(function, call, arguments, opsets)
        body = Graph(nodes, [], call.writes())
        sweep.visit(body, True)
    except OrtError:  # such as a body that does not take the node's types
        return None
    remove_dead_nodes(body)
    _forget_symbols(body, sweep)
    for result, output in zip(body.outputs, node.writes(), strict=True):
        name = f"{node.name}/output"
        body.nodes.append(Node("Identity", [result], [output], {}, "", opsets[""], name))
    return body.nodes


def _function(schema: OpSchema, node: Node, proto: NodeProto) -> FunctionProto | None:
    fixed = schema.function_opset_versions  # type: ignore[attr-defined]
    dependent = schema.context_dependent_function_opset_versions  # type: ignore[attr-defined]
    version = max((v for v in [*fixed, *dependent] if v <= node.opset), default=None)
    if version is None:
        return None
    if version in fixed:
        data = schema.get_function_with_opset_version(version)  # type: ignore[attr-defined]
    else:
        types = [TypeProto() for _ in node.inputs]
        for item, value in zip(types, node.inputs, strict=True):
            write_type(item, value.type if value else ValueType())
        try:
            data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined]
                version, proto.SerializeToString(), [item.SerializeToString() for item in types]
            )
        except (ValueError, RuntimeError, IndexError):
            return None
    function = FunctionProto.FromString(data)
    return function if function.node else None


def _forget_symbols(graph: Graph, sweep: Sweep) -> None:
    """The symbols of this sweep mean nothing in the model, which has its own."""
    for value in graph.inputs + [value for node in graph.nodes for value in node.writes()]:
        value.type = sweep.inference.sizes.forget(value.type, 0)
    for node in graph.nodes:
        for body in node.bodies():
            _forget_symbols(body, sweep)
