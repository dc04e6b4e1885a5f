"""What the translations of operators on images share. They keep images channel-last."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ort_bridge.graph import Value
from ort_core.torch.builder import Builder, Declined, Size
from ort_core.torch.operators.common import FLOAT
from ort_core.torch.tensors import inverse


def _order(rank: int) -> tuple[int, ...]:
    return (0, *range(2, rank), 1)


def require_floats(b: Builder, *tensors: Value | None) -> None:
    for tensor in filter(None, tensors):
        if tensor.dtype != FLOAT:
            raise Declined(f"ort-core has no fast kernel for it in {tensor.dtype}")
        if 0 in b.shape(tensor):
            raise Declined("it has an empty tensor")


def fixed(items: Sequence[Size], count: int = 1) -> list[int]:
    """The numbers of a window. One alone stands for `count`."""
    if not all(isinstance(item, int) for item in items):
        raise Declined("its window or its channels vary")
    return [*items] * (count if len(items) == 1 else 1)


def wanted(b: Builder, dtypes: Sequence[Any]) -> list[Any]:
    """For `Builder.fused`, whose outputs are the operator's results."""
    return [result and dtype for result, dtype in zip(b.results, dtypes, strict=False)]


def are_constant(b: Builder, *tensors: Value | None) -> bool:
    return all(b.transpose(x, b.stored(x)).constant is not None for x in tensors if x)


def is_last(b: Builder, x: Value) -> bool:
    return b.stored(x) == _order(len(b.shape(x)))


def last(b: Builder, x: Value) -> Value:
    """As [batch, *pixels, channels]."""
    return b.transpose(x, _order(len(b.shape(x))))


def first(b: Builder, y: Value, rank: int) -> Value:
    """The inverse of `last`."""
    return b.transpose(y, inverse(_order(rank)))


def stored_last(b: Builder, y: Value, rank: int) -> Value:
    """The result of a standard operator, which a provider will have made channel-last."""
    return first(b, b("Identity", b.transpose(y, _order(rank))), rank)
