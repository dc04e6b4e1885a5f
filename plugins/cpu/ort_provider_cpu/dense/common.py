"""What the lowerings and fusions of this package share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ort_bridge.dtypes import CODES, DType
from ort_bridge.graph import Node, Value, ValueType

FLOAT, INT32 = np.dtype(np.float32), np.dtype(np.int32)
BYTES = frozenset(map(np.dtype, (np.int8, np.uint8)))
OPSET = 21
"""Of the standard nodes that fusions make."""


def is_float(value: Value | None) -> bool:
    return value is not None and value.dtype == FLOAT


def all_float(node: Node) -> bool:
    """Whether every input that is there holds float32."""
    return all(value.dtype == FLOAT for value in node.inputs if value is not None)


def required(value: Value | None) -> Value:
    """An input or output that the operator cannot do without."""
    if value is None:
        raise ValueError("a required input or output is missing")
    return value


def permuted(value: Value, perm: Sequence[int]) -> Value:
    """A new value whose type is that of `value` transposed."""
    shape = value.shape if value.rank == len(perm) else None
    dims = tuple(None if shape is None else shape[axis] for axis in perm)
    return Value(value.name, ValueType.tensor(value.dtype, dims))


def transpose_node(source: Value, target: Value, perm: Sequence[int]) -> Node:
    if list(perm) == sorted(perm):
        return Node("Identity", [source], [target], opset=OPSET)
    return Node("Transpose", [source], [target], {"perm": list(perm)}, opset=OPSET)


def to_channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


def to_channels_first(rank: int) -> list[int]:
    return [0, rank - 1, *range(1, rank - 1)]


class Spelling:
    """Standard nodes, in order, that will stand for one."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []

    def add(
        self,
        op_type: str,
        inputs: Sequence[Any],
        like: Value,
        dtype: DType | None = None,
        /,
        **attributes: Any,
    ) -> Value:
        """Arrays among the inputs become constants. The output has the shape of `like`."""
        values = [
            item
            if item is None or isinstance(item, Value)
            else Value.of(like.name, np.asarray(item))
            for item in inputs
        ]
        output = Value(
            like.name, ValueType.tensor(like.dtype if dtype is None else dtype, like.shape)
        )
        self.nodes.append(Node(op_type, values, [output], attributes, opset=OPSET))
        return output

    def cast(self, value: Value, dtype: DType) -> Value:
        return self.add("Cast", [value], value, dtype, to=CODES[dtype])

    def writing(self, result: Value) -> list[Node]:
        """The nodes, the last of which now writes `result`."""
        self.nodes[-1].outputs = [result]
        return self.nodes
