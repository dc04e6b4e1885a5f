"""Writes standard nodes at the opset of the model, as far as that opset can say them.

A provider that hands ONNX to a vendor's compiler cannot mix opsets freely in one partition.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np

from ort_bridge.dtypes import CODES, FLOATS, HALVES
from ort_bridge.errors import Unsupported
from ort_bridge.graph import Node, Value
from ort_core.loading.outlines import TABLED_OPSETS, find_outline, newest_opset

Spelling: TypeAlias = Callable[..., Value | list[Value]]
"""Takes a `Writer`, then the inputs, then the attributes as annotated keyword-only parameters."""

_INT64 = np.dtype(np.int64)


def _opsets_from(first: int) -> Iterator[int]:
    """In two parts, since to ask for the newest is to import onnx."""
    yield from range(first, TABLED_OPSETS[""] + 1)
    yield from range(max(first, TABLED_OPSETS[""] + 1), (newest_opset("") or 0) + 1)


class Writer:
    def __init__(self, name: str, opset: int, producers: Mapping[Value, Node]) -> None:
        self.name, self.opset, self.producers = name, opset, producers
        self.nodes: list[Node] = []

    def __call__(self, op_type: str, *inputs: Value | None, **named: Any) -> Value:
        return self.several(1, op_type, *inputs, **named)[0]

    def several(self, count: int, op_type: str, *given: Value | None, **named: Any) -> list[Value]:
        """Add a node with `count` outputs.

        Each of `named` that is not None becomes an attribute or an input, as the schema has it.
        """
        named = {key: item for key, item in named.items() if item is not None}
        for item in named.values():
            numbers = item if isinstance(item, list) else [item]
            if any(isinstance(n, int) and not -(2**63) <= n < 2**63 for n in numbers):
                raise OverflowError
        for opset in _opsets_from(self.opset):
            if outline := find_outline(op_type, "", opset):
                attributes = {
                    key: item.constant.tolist() if isinstance(item, Value) else item  # type: ignore[union-attr]
                    for key, item in named.items()
                    if key in outline.kinds
                    and not (isinstance(item, Value) and item.constant is None)
                }
                formal = [item.name for item in outline.inputs][len(given) :]
                if named.keys() <= {*attributes, *formal}:
                    break
        else:
            raise Unsupported(f"it stands for a {op_type} that needs a newer onnx. Upgrade onnx.")
        inputs = [*given, *(self._operand(named.get(key)) for key in formal)]
        while inputs[-1] is None:
            inputs.pop()
        name = f"{self.name}/{op_type}_{len(self.nodes)}"
        outputs = [Value(f"{name}:{index}") for index in range(count)]
        self.nodes.append(Node(op_type, inputs, [*outputs], attributes, "", opset, name))
        return outputs

    def constant(self, contents: Any, dtype: Any = _INT64) -> Value:
        array = np.array(contents, dtype, order="C")
        array.flags.writeable = False
        return Value.of(f"{self.name}/constant", array)

    def floats(self, contents: Any, like: Value) -> Value:
        """A constant of an input's type."""
        if like.dtype not in FLOATS | HALVES:
            raise ValueError(f"its input is {like.type}, and must be of a floating-point type")
        return self.constant(contents, like.dtype)

    def reshaped(self, value: Value, shape: list[int]) -> Value:
        """A constant stays one, since nothing is folded after a spelling has been written."""
        if value.constant is not None:
            return self.constant(value.constant.reshape(shape), value.dtype)
        return self("Reshape", value, shape=shape)

    def int64(self, value: Value) -> Value:
        """An input of indices, in the type that standard operators want."""
        if value.dtype not in (np.int32, _INT64):
            raise ValueError(f"{value.name!r} is {value.type}, and must be int32 or int64")
        if value.constant is not None:
            return self.constant(value.constant)
        return value if value.dtype == _INT64 else self("Cast", value, to=CODES[_INT64])

    def checked(self, value: Value, shape: list[int], what: str) -> Value:
        """A value that must have this shape, where 0 is any size: if not now, then in the run."""
        if value.shape is not None:
            pairs = [pair for pair in zip(value.shape, shape, strict=False) if pair[1]]
            if value.rank != len(shape) or any(isinstance(a, int) and a != b for a, b in pairs):
                raise ValueError(f"its input has the shape {list(value.shape)}, and must be {what}")
            if all(a == b for a, b in pairs):
                return value
        return self("Reshape", value, shape=shape)

    def _operand(self, item: Value | list[int] | None) -> Value | None:
        return self.constant(item) if isinstance(item, list) else item
