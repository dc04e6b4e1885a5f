"""What the recognisers ask of a graph and of its constants."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from typing import Protocol

import ml_dtypes
import numpy as np

from ort_bridge.dtypes import DType
from ort_bridge.graph import Node, Value

_EPSILONS: dict[DType, float] = {
    np.dtype(np.float16): 2**-10,
    np.dtype(ml_dtypes.bfloat16): 2**-7,
    np.dtype(np.float32): 2**-23,
    np.dtype(np.float64): 2**-52,
}
FLOATS = frozenset(_EPSILONS)
_MILD = 1e4
"""Factors within this of 1 may be applied in another order: no ordinary value overflows."""


class Index(Protocol):
    """A graph whose producers and readers are known, such as a `Rewriter`."""

    @property
    def outputs(self) -> Collection[Value]: ...

    def readers(self, value: Value | None) -> Sequence[Node]:
        """The nodes that read a value, once for each use."""

    def producer(self, value: Value | None, *op_types: str) -> Node | None:
        """The node that writes a value; if operators are given, only when it is one of them."""

    def sole_reader(self, value: Value | None, *op_types: str) -> Node | None:
        """The node that makes the only use of a value which is not an output."""


def other_input(node: Node, value: Value | None) -> Value | None:
    """The other of a binary node's inputs."""
    return node.input(1) if node.input(0) is value else node.input(0)


def rank_of(value: Value | None) -> int | None:
    return None if value is None else value.rank


def scalar(value: Value | None, rank: int | None = None) -> float | None:
    """The number in a constant that leaves a tensor of this rank its shape when they broadcast."""
    array = None if value is None else value.constant
    if array is None or array.size != 1 or array.ndim > (rank or 0):
        return None
    return float(array.reshape(())) if array.dtype in FLOATS or array.dtype.kind in "iu" else None


def with_scalar(node: Node | None) -> tuple[Value, float] | None:
    """The variable and the number of `x op c`, or of `c op x` if the operator commutes."""
    if node is None or len(node.inputs) != 2:
        return None
    for side in (0, 1) if node.op_type in ("Add", "Mul") else (0,):
        variable = node.inputs[side]
        if variable is not None and variable.dtype in FLOATS:
            number = scalar(node.inputs[1 - side], variable.rank)
            if number is not None:
                return variable, number
    return None


def scaling(node: Node | None) -> tuple[Value, float] | None:
    """The variable and the factor of a Mul or Div by a number that is neither huge nor tiny."""
    if node is None or node.domain or node.op_type not in ("Mul", "Div"):
        return None
    found = with_scalar(node)
    if found is None or not 1 / _MILD <= abs(found[1]) <= _MILD:
        return None
    return found if node.op_type == "Mul" else (found[0], 1 / found[1])


def is_close(number: float, exact: float, like: Value) -> bool:
    """Whether a number is `exact`, but for a few roundings to the type of `like`."""
    return like.dtype is not None and math.isclose(number, exact, rel_tol=2 * _EPSILONS[like.dtype])


def permutation(node: Node) -> tuple[int, ...] | None:
    """Of a Transpose, if it is known and well formed."""
    rank = rank_of(node.input(0))
    perm = node.attributes.get("perm")
    if perm is None:
        return None if rank is None else tuple(reversed(range(rank)))
    is_valid = isinstance(perm, list) and perm and sorted(perm) == list(range(len(perm)))
    return tuple(perm) if is_valid and rank in (None, len(perm)) else None


def reduced_axes(node: Node) -> list[int] | None:
    """The axes that a Reduce node lists, if they are constant and there are some."""
    axes = node.attributes.get("axes")
    if node.input(1) is not None:
        array = node.constant(1)
        axes = array.tolist() if array is not None and array.dtype.kind == "i" else None
    is_valid = isinstance(axes, list) and axes and all(isinstance(axis, int) for axis in axes)
    return axes if is_valid else None
