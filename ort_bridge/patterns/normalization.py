"""LayerNormalization and RMSNormalization, spelled out with ReduceMean and Sqrt."""

from __future__ import annotations

from dataclasses import dataclass

from ort_bridge.graph import Node, Value
from ort_bridge.patterns.common import FLOATS, Index, other_input, reduced_axes, scalar

NORMALIZATION_ANCHORS = ("Sqrt",)


@dataclass(frozen=True)
class Normalization:
    """`d / sqrt(mean(d * d) + epsilon) * scale + bias`, over the axes from `axis` to the last."""

    x: Value
    centered: bool
    """Whether `d` is `x - mean(x)`, or `x` itself."""
    axis: int
    """Negative."""
    epsilon: float
    scale: Value | None
    """A constant with one element for each normalised element. Likewise `bias`."""
    bias: Value | None
    last: Node


def match_normalization(graph: Index, sqrt: Node) -> Normalization | None:
    """Valid if the means keep their dimensions and cover the same trailing axes."""
    add = graph.producer(sqrt.input(0), "Add")
    for variance in add.inputs if add else ():
        assert add is not None
        mean = _trailing_mean(graph, variance)
        deviation = _squared(graph, mean[0]) if mean else None
        if mean is None or deviation is None or deviation.dtype not in FLOATS:
            continue
        axis = mean[1]
        epsilon = scalar(other_input(add, variance), deviation.rank or -axis)
        division = _division(graph, sqrt.output(0), deviation.rank or -axis)
        if epsilon is None or division is None:
            continue
        last, numerator = division
        x = _centered(graph, deviation, axis)
        if numerator is not deviation and (x is None or _centered(graph, numerator, axis) is not x):
            continue
        source = x or deviation
        last, scale = _per_element(graph, last, "Mul", source, axis)
        last, bias = _per_element(graph, last, "Add", source, axis)
        return Normalization(source, x is not None, axis, epsilon, scale, bias, last)
    return None


def _trailing_mean(graph: Index, value: Value | None) -> tuple[Value, int] | None:
    """The input and the first axis, counted from the end, of a mean over the last axes."""
    node = graph.producer(value, "ReduceMean")
    source = node.input(0) if node else None
    if node is None or source is None or node.attributes.get("keepdims", 1) != 1:
        return None
    axes = reduced_axes(node)
    if axes is None or (source.rank is None and max(axes) >= 0):
        return None
    rank = len(axes) if source.rank is None else source.rank
    from_end = sorted(axis - rank if axis >= 0 else axis for axis in axes)
    is_trailing = len(axes) <= rank and from_end == list(range(-len(axes), 0))
    return (source, -len(axes)) if is_trailing else None


def _squared(graph: Index, value: Value) -> Value | None:
    node = graph.producer(value, "Pow", "Mul")
    base = node.input(0) if node else None
    if node is None or base is None:
        return None
    if node.op_type == "Mul":
        return base if node.input(1) is base else None
    return base if scalar(node.input(1), base.rank) == 2 else None


def _centered(graph: Index, value: Value | None, axis: int) -> Value | None:
    """The `x` of `x - mean(x)`."""
    node = graph.producer(value, "Sub")
    if node is None or _trailing_mean(graph, node.input(1)) != (node.input(0), axis):
        return None
    return node.input(0)


def _division(graph: Index, root: Value | None, rank: int) -> tuple[Node, Value | None] | None:
    """The last node and the numerator of `n / root`, `n * (1 / root)` or `n * Reciprocal(root)`."""
    node = graph.sole_reader(root, "Div", "Reciprocal")
    if node is None or (node.op_type == "Div" and node.input(1) is not root):
        return None
    if node.op_type == "Div" and scalar(node.input(0), rank) != 1:
        return node, node.input(0)
    product = graph.sole_reader(node.output(0), "Mul")
    return (product, other_input(product, node.output(0))) if product else None


def _per_element(
    graph: Index, last: Node, op_type: str, x: Value, axis: int
) -> tuple[Node, Value | None]:
    """Takes in a following Mul or Add by a constant that has the shape of the normalised axes."""
    node = graph.sole_reader(last.output(0), op_type)
    operand = other_input(node, last.output(0)) if node else None
    if node is None or operand is None or operand.constant is None or x.shape is None:
        return last, None
    array = operand.constant
    padded = (1,) * (len(x.shape) - array.ndim) + array.shape
    fits = array.dtype == x.dtype and padded == (1,) * (len(x.shape) + axis) + x.shape[axis:]
    return (node, operand) if fits else (last, None)
