"""Argument checks and small conversions that every family of kernels uses."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, TypeAlias

import numpy as np
import numpy.typing as npt

from ort_bridge.dtypes import BY_CODE, FLOATS, INTEGERS, STRING, Array, DType
from ort_bridge.errors import OutOfMemory

Ints: TypeAlias = Sequence[int]
IntsOrTensor: TypeAlias = Ints | Array
"""Many parameters were attributes in early opsets, and became inputs later."""

NUMBERS = FLOATS | INTEGERS

_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def unary(function: Callable[[Array], Any]) -> Callable[[Array], Any]:
    """A kernel that applies a ufunc, which by itself would take a stray input for `out`."""
    return lambda x: function(x)


def binary(function: Callable[[Array, Array], Any]) -> Callable[[Array, Array], Any]:
    """A kernel that applies a ufunc to two inputs of one type."""

    def apply(a: Array, b: Array) -> Any:
        check_same_type(a, b)
        return function(a, b)

    return apply


def check_same_type(*tensors: Array) -> None:
    """Refuse what NumPy would quietly promote to a type that the graph does not expect."""
    for tensor in tensors[1:]:
        if tensor.dtype != tensors[0].dtype:
            raise ValueError(f"the inputs' types differ: {tensors[0].dtype} and {tensor.dtype}")


def check_size(shape: Iterable[int], dtype: npt.DTypeLike = np.float32) -> tuple[int, ...]:
    """The shape, once it is known that a tensor of that shape could be allocated."""
    sizes = tuple(int(size) for size in shape)
    if any(size < 0 for size in sizes):
        raise ValueError(f"the shape {list(sizes)} has a negative dimension")
    needed = math.prod(sizes) * np.dtype(dtype).itemsize
    if needed > _MEMORY_BYTES:
        raise OutOfMemory(
            f"a tensor of shape {list(sizes)} needs {needed:,} bytes, "
            f"and this machine has {_MEMORY_BYTES:,}"
        )
    return sizes


def check_rank(name: str, tensor: Array, *ranks: int) -> None:
    if tensor.ndim not in ranks:
        wanted = " or ".join(map(str, ranks))
        raise ValueError(f"{name} must have rank {wanted}, but has shape {list(tensor.shape)}")


def check_shape(name: str, tensor: Array, shape: Ints) -> None:
    if tensor.shape != tuple(shape):
        raise ValueError(f"{name} must have shape {list(shape)}, but has {list(tensor.shape)}")


def check_choice(name: str, value: object, choices: Collection[object]) -> None:
    if value not in choices:
        raise ValueError(f"{name} is {value!r}, but must be one of {list(choices)}")


def check_indices(indices: Array, size: int, lowest: int | None = None) -> None:
    """Indices must lie in [lowest, size); by default they may count from the end."""
    lowest = -size if lowest is None else lowest
    if indices.size:
        for index in (int(indices.min()), int(indices.max())):
            if not lowest <= index < size:
                raise IndexError(f"index {index} is outside the range [{lowest}, {size - 1}]")


def to_axis(axis: int, rank: int) -> int:
    """An axis, counted from the front."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for rank {rank}")
    return axis % rank


def to_axes(axes: IntsOrTensor, rank: int) -> tuple[int, ...]:
    """Distinct axes, counted from the front."""
    result = tuple(to_axis(axis, rank) for axis in to_ints(axes))
    if len(set(result)) != len(result):
        raise ValueError(f"the axes {to_ints(axes)} name one axis twice")
    return result


def to_ints(values: IntsOrTensor) -> list[int]:
    """Python integers, whose arithmetic cannot overflow."""
    return [int(value) for value in np.ravel(values).tolist()]


def to_scalar(tensor: Array, name: str) -> Any:
    """The only element. Exporters often give shape [1] where ONNX asks for a scalar."""
    if tensor.size != 1:
        raise ValueError(f"{name} must be a scalar, but has shape {list(tensor.shape)}")
    return tensor.item()


def to_dtype(code: int) -> DType:
    """The dtype that an attribute names by ONNX's number."""
    if code not in BY_CODE:
        raise ValueError(f"{code} is not an ONNX element type")
    return BY_CODE[code]


def zero_of(dtype: DType) -> Array:
    """What ONNX pads with: 0, false or the empty string."""
    return np.array("", STRING) if dtype == STRING else np.zeros((), dtype)


def widen(x: Array) -> Array:
    """Floating-point values in at least float32."""
    return x if x.dtype in FLOATS else x.astype(np.float32)


def along(vector: Array, axis: int, rank: int) -> Array:
    """A vector, shaped to broadcast along one axis of a tensor of the given rank."""
    return vector.reshape((vector.size,) + (1,) * (rank - 1 - to_axis(axis, rank)))


def on_axis(axis: int, index: slice | Array | int) -> tuple[Any, ...]:
    """The subscript that applies `index` to one axis. It gives an array, even at rank 0."""
    return (*[slice(None)] * axis, index, ...)


def subscript(*items: Any) -> tuple[slice, ...]:
    """An index of mixed parts, which NumPy's annotations cannot describe."""
    return items


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
