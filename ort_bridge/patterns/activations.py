"""Activations that are spelled out as `x` times a gate: GELU, Swish and HardSwish."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal, TypeAlias

from ort_bridge.graph import Node, Value
from ort_bridge.patterns.common import (
    FLOATS,
    Index,
    is_close,
    other_input,
    scalar,
    scaling,
    with_scalar,
)

ACTIVATION_ANCHORS = ("Erf", "Tanh", "Sigmoid", "HardSigmoid", "Clip")

Kind: TypeAlias = Literal["gelu", "gelu_tanh", "swish", "hard_swish"]
_Polynomial: TypeAlias = dict[int, float]
"""A coefficient for each power."""

_TANH_LINEAR = math.sqrt(2 / math.pi)
_TANH_CUBIC = 0.044715 * _TANH_LINEAR
_MOST_NODES = 5
"""In a row, in the gate's argument. The tanh form of GELU has that many."""


@dataclass(frozen=True)
class Activation:
    """Swish is `x * sigmoid(alpha * x)`, and HardSwish `x * clip(alpha * x + beta, 0, 1)`."""

    kind: Kind
    x: Value
    alpha: float
    beta: float
    last: Node


def match_activation(graph: Index, gate: Node) -> Activation | None:
    """Valid if the constants are the formula's, however its factors are grouped and ordered."""
    product, value, slope, offset = _gate_onwards(graph, gate)
    if product is None:
        return None
    factor = other_input(product, value)
    scaled = scaling(graph.producer(factor))
    for x, weight in [(factor, 1.0), *([scaled] if scaled else [])]:
        argument = _polynomial(graph, gate.input(0), x, _MOST_NODES)
        if x is None or x.dtype not in FLOATS or argument is None:
            continue
        for last, total in _scalings(graph, product, weight):
            found = _identify(gate, x, argument, slope * total, offset * total)
            if found is not None:
                return Activation(found[0], x, found[1], found[2], last)
    return None


def clip_bounds(node: Node) -> tuple[float, float] | None:
    """Of a Clip, if they are constant numbers."""
    bounds = []
    for index, name, default in ((1, "min", -math.inf), (2, "max", math.inf)):
        if node.opset < 11:
            # Attributes that are left out mean the largest float32, not infinity.
            bound = node.attributes.get(name, math.copysign(3.4028234663852886e38, default))
        else:
            bound = default if node.input(index) is None else scalar(node.input(index))
        if not isinstance(bound, float) or math.isnan(bound):
            return None
        bounds.append(bound)
    return bounds[0], bounds[1]


def _gate_onwards(graph: Index, gate: Node) -> tuple[Node | None, Value | None, float, float]:
    """The Mul that takes `slope * gate + offset`, that input of it, the slope and the offset."""
    value, slope, offset = gate.output(0), 1.0, 0.0
    for _ in range(3):
        node = graph.sole_reader(value, "Mul", "Div", "Add")
        if node is None:
            break
        if scaled := scaling(node):
            slope, offset = slope * scaled[1], offset * scaled[1]
        elif node.op_type == "Add" and not offset and (shifted := with_scalar(node)):
            offset = shifted[1]
        else:
            return (node if node.op_type == "Mul" else None), value, slope, offset
        value = node.output(0)
    return None, None, slope, offset


def _scalings(graph: Index, node: Node, factor: float) -> Iterator[tuple[Node, float]]:
    """The node and the factor so far; then the same after one more scaling, if one follows."""
    yield node, factor
    following = graph.sole_reader(node.output(0), "Mul", "Div")
    if following and (scaled := scaling(following)):
        yield following, factor * scaled[1]


def _polynomial(
    graph: Index, value: Value | None, x: Value | None, depth: int
) -> _Polynomial | None:
    """`value` in terms of `x`. No two terms of one power are ever added, so nothing cancels."""
    if value is x:
        return {1: 1.0}
    node = graph.producer(value, "Mul", "Div", "Add", "Pow")
    if node is None or depth == 0:
        return None
    if scaled := scaling(node):
        inner = _polynomial(graph, scaled[0], x, depth - 1)
        return {power: number * scaled[1] for power, number in inner.items()} if inner else None
    right: _Polynomial | None
    if found := with_scalar(node):
        if node.op_type == "Pow":
            return {int(found[1]): 1.0} if found[0] is x and found[1] in (2, 3) else None
        left = _polynomial(graph, found[0], x, depth - 1) if node.op_type == "Add" else None
        right = {0: found[1]}
    else:
        left, right = (_polynomial(graph, node.input(side), x, depth - 1) for side in (0, 1))
    if left is None or right is None:
        return None
    if node.op_type == "Add" and left.keys().isdisjoint(right):
        return left | right
    if node.op_type == "Mul" and 1 in (len(left), len(right)):
        return {i + j: a * b for i, a in left.items() for j, b in right.items()}
    return None


def _identify(
    gate: Node, x: Value, argument: _Polynomial, slope: float, offset: float
) -> tuple[Kind, float, float] | None:
    """What `x * (slope * gate(argument) + offset)` is."""

    def argument_is(expected: _Polynomial) -> bool:
        return argument.keys() == expected.keys() and all(
            is_close(argument[power], expected[power], x) for power in expected
        )

    is_halved = is_close(slope, 0.5, x) and slope == offset
    if gate.op_type == "Erf" and is_halved and argument_is({1: math.sqrt(0.5)}):
        return "gelu", 0, 0
    if gate.op_type == "Tanh" and is_halved and argument_is({1: _TANH_LINEAR, 3: _TANH_CUBIC}):
        return "gelu_tanh", 0, 0
    if offset or argument.keys() - {0} != {1}:
        return None
    alpha, beta = argument[1], argument.get(0, 0.0)
    if gate.op_type == "Sigmoid" and slope == 1 and not beta:
        return "swish", alpha, 0
    if gate.op_type == "HardSigmoid" and slope == 1 and argument == {1: 1.0}:
        return "hard_swish", gate.attributes.get("alpha", 0.2), gate.attributes.get("beta", 0.5)
    bounds = clip_bounds(gate) if gate.op_type == "Clip" else None
    if bounds and bounds[0] == 0 < bounds[1] and is_close(slope * bounds[1], 1, x):
        return "hard_swish", alpha / bounds[1], beta / bounds[1]
    return None
