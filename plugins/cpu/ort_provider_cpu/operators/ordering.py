"""Operators that search and sort. NaN counts as larger than any number, as in NumPy."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from ort_bridge.dtypes import HALVES, Array
from ort_provider_cpu.operators.common import on_axis, to_axis, to_scalar
from ort_provider_cpu.operators.registry import kernel


def _sortable(x: Array) -> Array:
    return x.astype(np.float32) if x.dtype in HALVES else x


def _searching(find: Callable[..., Any]) -> Callable[..., Any]:
    def apply(x: Array, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Any:
        x, axis = _sortable(x), to_axis(axis, x.ndim)
        if select_last_index:
            return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=bool(keepdims))
        return find(x, axis, keepdims=bool(keepdims))

    return apply


kernel("ArgMax")(_searching(np.argmax))
kernel("ArgMin")(_searching(np.argmin))


@kernel("TopK")
def top_k(
    x: Array,
    k_input: Array | None = None,
    *,
    k: int = 0,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> tuple[Array, Array]:
    """The result is always sorted, and of equal elements the earlier comes first."""
    axis = to_axis(axis, x.ndim)
    count, size = k if k_input is None else to_scalar(k_input, "K"), x.shape[axis]
    if not 0 <= count <= size:
        raise ValueError(f"K is {count}, but axis {axis} has {size} elements")
    if largest:  # negating the keys would overflow integers and misplace NaN
        order = np.flip(np.flip(_sortable(x), axis).argsort(axis, stable=True), axis)
        indices = size - 1 - order[on_axis(axis, slice(count))]
    else:
        indices = _sortable(x).argsort(axis, stable=True)[on_axis(axis, slice(count))]
    return np.take_along_axis(x, indices, axis), indices


@kernel("Unique")
def unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    x, axis = (x.ravel(), 0) if axis is None else (x, to_axis(axis, x.ndim))
    keys = _sortable(x)
    if x.ndim > 1:  # NumPy compares slices only of plain numbers, so rank the elements first
        keys = np.unique(keys.ravel(), return_inverse=True)[1].reshape(x.shape)
    _, first, inverse, counts = np.unique(keys, True, True, True, axis if x.ndim > 1 else None)
    inverse = inverse.ravel()
    if not sorted:
        order = first.argsort()
        first, counts, inverse = first[order], counts[order], order.argsort()[inverse]
    return x.take(first, axis), first, inverse, counts
