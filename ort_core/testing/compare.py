"""Whether a model's results equal the expected ones, and if not, where they differ."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from ort_bridge.dtypes import BFLOAT16, ONNX_NAMES, Array

# ONNX's own test runner allows bfloat16 two units in the last place, whatever the case asks for.
_BFLOAT16_RTOL = 2**-6


def difference(
    actual: Any, expected: Any, *, rtol: float = 1e-3, atol: float = 1e-7, name: str = "output"
) -> str | None:
    """The first difference in words, or `None` if the two values match.

    A value is a tensor, `None`, or a list or dict of values. Types and shapes must be equal, and
    so must integers, booleans and strings. A floating-point element may be off by
    `atol + rtol * abs(expected)`, and NaN matches NaN.
    """
    if _kind(actual) != _kind(expected):
        return f"{name} is {_kind(actual)}, but should be {_kind(expected)}"
    if expected is None:
        return None
    if isinstance(expected, Mapping):
        if actual.keys() != expected.keys():
            return f"{name} has the keys {list(actual)}, but should have {list(expected)}"
        keys = list(expected)
    elif isinstance(expected, list | tuple):
        keys = list(range(len(expected)))
    else:
        return _tensor_difference(_tensor(actual), _tensor(expected), rtol, atol, name)
    found = (
        difference(actual[key], expected[key], rtol=rtol, atol=atol, name=f"{name}[{key!r}]")
        for key in keys
    )
    return next(filter(None, found), None)


def assert_matches(actual: Any, expected: Any, *, rtol: float = 1e-3, atol: float = 1e-7) -> None:
    """Raise `AssertionError` with the `difference`, if there is one."""
    if found := difference(actual, expected, rtol=rtol, atol=atol):
        raise AssertionError(found)


def _tensor(value: Any) -> Array:
    array = np.asarray(value)
    return array.astype(object) if array.dtype.kind == "U" else array


def _kind(value: Any) -> str:
    if value is None:
        return "an empty optional"
    if isinstance(value, Mapping):
        return "a map"
    if isinstance(value, list | tuple):
        return f"a sequence of {len(value)}"
    array = _tensor(value)
    return f"tensor({ONNX_NAMES.get(array.dtype, array.dtype)}) of shape {list(array.shape)}"


def _tensor_difference(
    actual: Array, expected: Array, rtol: float, atol: float, name: str
) -> str | None:
    if "float" in expected.dtype.name or expected.dtype.kind == "c":
        rtol = max(rtol, _BFLOAT16_RTOL) if expected.dtype == BFLOAT16 and rtol else rtol
        wide = np.complex128 if expected.dtype.kind == "c" else np.float64
        with np.errstate(all="ignore"):
            close = np.isclose(actual.astype(wide), expected.astype(wide), rtol, atol, True)
    else:
        close = actual == expected
    wrong = np.flatnonzero(~np.asarray(close))
    if not wrong.size:
        return None
    first = np.unravel_index(wrong[0], expected.shape)
    return (
        f"{name} differs in {wrong.size} of {expected.size} elements; "
        f"at {list(map(int, first))} it is {actual.item(first)!r}, "
        f"but should be {expected.item(first)!r}"
    )
