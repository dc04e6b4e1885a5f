"""TensorRT or TensorRT-RTX, whichever is installed, and what it logs."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import re
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ort_bridge import Call, LogLevel
from ort_bridge.errors import Fail, OrtError, OutOfMemory, ProviderUnavailableError

# The last is TensorRT-RTX without the package that only gives it a shorter name.
_MODULES = ("tensorrt", "tensorrt_rtx", "tensorrt_rtx_bindings")
INSTALL = "Install ort-provider-tensorrt with the extra [tensorrt], or with [rtx] for an RTX GPU."
_ERROR, _WARNING, _INFO = 1, 2, 3  # ILogger.Severity
_NO_MEMORY = re.compile(r"OutOfMemory|out of memory")
_ERRORS_SHOWN = 5


def without_source(message: str) -> str:
    """Its errors end with a place in its own source, which is of no use to the reader."""
    return re.sub(r"\s*In \w+ at /[^\s)]+", "", message)


class Messages(list[tuple[int, str]]):
    """What TensorRT logged. It reports a failure as None or False, and the reason only here."""

    def reasons(self) -> list[str]:
        errors = [without_source(text) for severity, text in self if severity <= _ERROR]
        return errors[:_ERRORS_SHOWN] or ["TensorRT logged no reason"]

    def error(self, what: str, remedy: str = "", kind: type[OrtError] = Fail) -> OrtError:
        text = "\n  ".join([f"{what}:", *self.reasons()])
        if _NO_MEMORY.search(text):
            return OutOfMemory(f"{text}\nUse smaller inputs, or lower trt_max_workspace_size.")
        return kind(f"{text}\n{remedy}".rstrip())


class Library:
    """A process has one, because TensorRT keeps the first logger that it is given."""

    def __init__(self, module: Any) -> None:
        self.trt = module
        self.is_rtx = "rtx" in module.__name__
        self.has_timing_cache = not self.is_rtx  # RTX times nothing while it builds
        self.name = f"{'TensorRT-RTX' if self.is_rtx else 'TensorRT'} {module.__version__}"
        if not hasattr(module.OnnxParser, "load_initializer"):
            raise ProviderUnavailableError(f"{self.name} is too old. {INSTALL}")
        listeners: dict[int, Messages] = {}
        self._listeners = listeners

        class Logger(module.ILogger):  # type: ignore[misc]
            def log(self, severity: Any, text: str) -> None:
                if int(severity) <= _INFO:
                    own = listeners.get(threading.get_ident())
                    # One of the builder's own threads could be working for any listener.
                    for messages in list(listeners.values()) if own is None else [own]:
                        messages.append((int(severity), text.strip()))

        self.logger = Logger()
        if not self.is_rtx:
            module.init_libnvinfer_plugins(self.logger, "")  # some ONNX operators are plugins

    @contextmanager
    def listening(self, call: Call | None = None, detailed: bool = False) -> Iterator[Messages]:
        """Collect what TensorRT logs, and afterwards pass it on to `call`'s log."""
        thread, messages = threading.get_ident(), Messages()
        self._listeners[thread] = messages
        try:
            yield messages
        finally:
            del self._listeners[thread]
            for severity, text in messages if call else ():
                # It warns of much that is harmless, such as each int64 input.
                level = LogLevel.INFO if severity <= _WARNING else LogLevel.VERBOSE
                assert call is not None
                call.log(LogLevel.WARNING if detailed else level, f"{self.name}: {text}")

    def target(self, sm: int) -> Any:
        """What TensorRT-RTX must be told to build for. TensorRT asks the GPU."""
        if not self.is_rtx:
            return None
        targets = self.trt.ComputeCapability.__members__
        if f"SM{sm}" not in targets:
            known = ", ".join(name for name in targets if name.startswith("SM"))
            raise ProviderUnavailableError(
                f"{self.name} builds for {known}, and this GPU is SM{sm}. "
                "Install ort-provider-tensorrt with the extra [tensorrt]."
            )
        return targets[f"SM{sm}"]


def find() -> list[str]:
    """The modules that are installed, without the cost of importing one."""
    if found := [name for name in _MODULES if importlib.util.find_spec(name)]:
        return found
    raise ProviderUnavailableError(
        f"provider 'tensorrt' found neither TensorRT nor TensorRT-RTX. {INSTALL}"
    )


_lock = threading.Lock()


def load() -> Library:
    with _lock:
        return _load()


@functools.cache
def _load() -> Library:
    failures = []
    for name in find():
        try:
            return Library(importlib.import_module(name))
        except (ImportError, AttributeError) as error:  # the latter: a mere folder of that name
            failures.append(f"{name} ({error})")
    raise ProviderUnavailableError(
        f"provider 'tensorrt' cannot import {' or '.join(failures)}. {INSTALL}"
    )
