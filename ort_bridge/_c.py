"""The host's C library, and the rules for crossing into and out of it."""

from __future__ import annotations

import atexit
import functools
import importlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

from ort_bridge import dtypes
from ort_bridge.errors import BY_STATUS, Fail, OrtError, OutOfMemory

_native = importlib.import_module("ort_bridge._native")
ffi: Any = _native.ffi
lib: Any = _native.lib
host: Any = ffi.addressof(lib.ortb_host)
"""The `OrtbProviderHost *`."""


def _load_marshal() -> Any:
    """The library's second module: see marshal.c."""
    loader = importlib.machinery.ExtensionFileLoader("ort_bridge._marshal", str(_native.__file__))
    return importlib.util.module_from_spec(
        importlib.machinery.ModuleSpec(loader.name, loader, origin=loader.path)
    )


def address(pointer: Any) -> int:
    return int(ffi.cast("uintptr_t", pointer))


def encode(text: str) -> bytes:
    """Bytes of a model that were not UTF-8 come back as they were."""
    return text.encode("utf-8", "surrogateescape")


def decode(pointer: Any, size: int | None = None) -> str:
    data: bytes = ffi.string(pointer) if size is None else ffi.unpack(pointer, size)
    return data.decode("utf-8", "surrogateescape")


def make_error(status: int, message: bytes, cause: BaseException | None) -> BaseException:
    """The exception for a failed call. `cause` is what a Python callback raised inside it."""
    if cause is not None and not isinstance(cause, Exception):
        return cause  # Ctrl-C or SystemExit
    kind = BY_STATUS.get(status, Fail)
    if isinstance(cause, OrtError) and cause.status == status:
        kind = type(cause)
    error = kind(message.decode("utf-8", "replace") or f"status {status}, with no message")
    error.__cause__ = cause
    return error


def check(call: Any, status: int) -> None:
    """Raise the call's error, unless `status` is ORTB_OK."""
    if status and call == ffi.NULL:
        raise make_error(status, b"the host cannot hold this value", None)
    if status:
        cause = marshal.swap_exception(address(call), None)
        raise make_error(status, ffi.string(host.error_message(call)), cause)


def _report(call: Any, error: BaseException) -> int:
    if isinstance(error, OrtError):
        status, message = error.status, str(error)
    else:
        status = (OutOfMemory if isinstance(error, MemoryError) else Fail).status
        message = f"{type(error).__name__}: {error}"
    marshal.swap_exception(address(call), error)
    return int(host.fail(call, status, message.encode("utf-8", "backslashreplace")))


def fallible(call_index: int) -> Callable[[Callable[..., None]], None]:
    """Implement the `extern "Python"` function of the same name, which returns an OrtbStatus.

    Left to itself cffi would print an exception and return 0, which reads as success.
    """

    def define(function: Callable[..., None]) -> None:
        @functools.wraps(function)
        def guarded(*arguments: Any) -> int:
            try:
                function(*arguments)
            except BaseException as error:
                return _report(arguments[call_index], error)
            return 0

        ffi.def_extern(error=Fail.status)(guarded)

    return define


def infallible(function: Callable[..., None]) -> None:
    """Implement the `extern "Python"` function of the same name, which returns nothing."""
    ffi.def_extern(onerror=lambda *raised: sys.excepthook(*raised))(function)


marshal = _load_marshal()
PLAIN_CODES = {
    dtype: code
    for dtype, code in dtypes.CODES.items()
    if dtype not in dtypes.PACKED and dtype != dtypes.STRING
}
"""The types whose layout is the same in NumPy and across the ABI."""
marshal.configure(PLAIN_CODES, make_error)
atexit.register(lib.ortb_stop_releasing)
