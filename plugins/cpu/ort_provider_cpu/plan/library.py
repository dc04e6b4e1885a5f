"""The native library, and what it says about its steps."""

from __future__ import annotations

import ctypes
import importlib.util
import itertools
import struct
from collections.abc import Mapping
from functools import cache, cached_property
from typing import Any

import numpy as np

import ort_bridge
from ort_bridge.dtypes import BITS, CODES, STRING
from ort_bridge.errors import AbiMismatchError, ProviderUnavailableError

FIXED_WIDTH = frozenset(dtype for dtype, bits in BITS.items() if bits >= 8 and dtype != STRING)
"""The element types that the signature letter `t` accepts."""

_NON_TENSOR, _ABSENT = 1 << 0, 1 << 31


def _mask(*dtypes: Any) -> int:
    return sum(1 << CODES[np.dtype(dtype)] for dtype in dtypes)


_LETTERS = {
    "f": _mask(np.float32),
    "d": _mask(np.float32, np.float64),
    "l": _mask(np.int64),
    "i": _mask(np.int32, np.int64),
    "w": _mask(np.int32),
    "b": _mask(np.bool_),
    "u": _mask(np.uint8),
    "q": _mask(np.int8, np.uint8),
    "t": _mask(*FIXED_WIDTH),
    "a": _mask(*CODES),
    "v": _mask(*CODES) | _NON_TENSOR,
}
_LETTERS |= {letter.upper(): mask | _ABSENT for letter, mask in _LETTERS.items()}
_FORMATS = {"int64_t": "q", "int32_t": "i", "float": "f", "double": "d", "Ints": "qP"}


class _Registration(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_char_p) for name in ("name", "signature", "fields")),
        ("run", ctypes.c_void_p),
        ("isa", ctypes.c_int32),
    )


def address_of(array: np.ndarray[Any, Any]) -> int:
    return array.ctypes.data


class StepKind:
    """One `DEFINE_STEP`."""

    def __init__(self, registration: _Registration) -> None:
        self.name: str = registration.name.decode()
        self.run: int = registration.run
        self._signature: str = registration.signature.decode()
        self._declarations: str = registration.fields.decode()
        self._accepts: dict[int, list[int]] = {}

    def accepts(self, count: int) -> list[int]:
        """The types allowed for each input of a step that is given `count`, and those it omits."""
        if count not in self._accepts:
            letters = self._signature
            if letters.endswith("*"):
                letters = letters[:-2].ljust(count, letters[-2])
            if count > len(letters):
                raise ValueError(f"it has {count} inputs, and takes at most {len(letters)}")
            self._accepts[count] = [_LETTERS[letter] for letter in letters]
        return self._accepts[count]

    @cached_property
    def _fields(self) -> dict[str, str]:
        """The `struct` format of each parameter."""
        fields = {}
        for declaration in filter(str.strip, self._declarations.split(";")):
            *words, name = declaration.replace("*", " * ").split()
            fields[name] = "P" if "*" in words else _FORMATS[words[-1]]
        return fields

    @cached_property
    def _layout(self) -> struct.Struct:
        return struct.Struct("".join(self._fields.values()) + "0q")

    def pack(self, params: Mapping[str, Any], keep: list[Any]) -> bytes:
        """The struct of parameters. Whatever it points at is added to `keep`."""
        if not params.keys() <= self._fields.keys():
            raise KeyError(f"step {self.name!r} has no {params.keys() - self._fields.keys()}")
        items: list[Any] = []
        for name, code in self._fields.items():
            item = params.get(name)
            if item is None:
                items += (0, 0) if code == "qP" else (0,)
            elif code == "qP":
                keep.append(np.array(item, np.int64).reshape(-1))
                items += (keep[-1].size, address_of(keep[-1]))
            elif code == "P" and isinstance(item, np.ndarray):
                keep.append(np.ascontiguousarray(item))
                items.append(address_of(keep[-1]))
            else:
                items.append(item)
        return self._layout.pack(*items)


@cache
def library() -> ctypes.CDLL:
    spec = importlib.util.find_spec("ort_provider_cpu._native")
    if spec is None or spec.origin is None:
        raise ProviderUnavailableError(
            "the CPU provider's native library is missing. Reinstall ort-core."
        )
    loaded = ctypes.CDLL(spec.origin)
    if not loaded.cpu_attach(ctypes.c_void_p(ort_bridge.host_address())):
        raise AbiMismatchError(
            f"{spec.origin} was built for a different ProviderHost. Reinstall ort-core."
        )
    loaded.cpu_step_kind.argtypes = [ctypes.c_int64]
    loaded.cpu_step_kind.restype = ctypes.POINTER(_Registration)
    loaded.cpu_find_loop.argtypes = [ctypes.c_char_p, ctypes.c_int32]
    loaded.cpu_find_loop.restype = ctypes.c_void_p
    return loaded


@cache
def find_loop(name: str, isa: int = 0) -> int:
    """The address of an element-wise loop, or 0. Every instruction set has the same names."""
    return library().cpu_find_loop(name.encode(), isa) or 0


@cache
def step_kinds(isa: int) -> dict[str, StepKind]:
    """The steps by name, as compiled for one instruction set."""
    pointers = itertools.takewhile(bool, map(library().cpu_step_kind, itertools.count()))
    kinds = [StepKind(item[0]) for item in pointers if item[0].isa in (-1, isa)]
    return {kind.name: kind for kind in kinds}
