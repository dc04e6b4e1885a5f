"""Registers our providers with the onnxruntime of this process."""

from __future__ import annotations

import importlib.util
import os
import threading
from pathlib import Path
from typing import Any

from ort_bridge import Provider
from ort_bridge._system.libraries import path_for_onnxruntime
from ort_core import compat
from ort_core.errors import InvalidArgument, InvalidType, ProviderUnavailableError
from ort_core.providers import loading, selection
from ort_core.providers.discovery import Installed, default_display_name

OLDEST = (1, 24)
MARK = "ort-core: "
"""Begins the message of an error in making a session, which onnxruntime wraps in its own."""

_providers: dict[str, str | Provider] = {}
_lock = threading.RLock()


def library() -> Path:
    """The library that onnxruntime opens."""
    spec = importlib.util.find_spec("ort_core.interop._loader")
    if spec is None or spec.origin is None:
        raise ProviderUnavailableError("ort-core was built without its plugin. Reinstall it.")
    return Path(spec.origin)


def check(provider: str | Provider) -> str:
    """Its name in onnxruntime's style. None of its code runs, so it may still be isolated."""
    if isinstance(provider, Provider):
        return default_display_name(provider.name)
    found = selection.find(provider)
    if isinstance(found, Installed):
        loading.check(found)
        return found.manifest().display_name
    if found.library:
        loading.check_library(found.library, found.name)
    return default_display_name(found.name)


def _is_same(a: str | Provider, b: str | Provider) -> bool:
    if isinstance(a, str) and isinstance(b, str):
        return selection.find(a) == selection.find(b)
    return a is b


def registered(name: str) -> str | Provider:
    if name not in _providers:
        raise InvalidArgument(
            f"no provider is registered as {name!r}. Call ort_core.interop.register, or load the "
            "library that `ort plugin` writes, with its .conf file beside it."
        )
    return _providers[name]


def import_onnxruntime() -> Any:
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    try:
        module = importlib.import_module("onnxruntime")
    except ImportError as error:
        raise ProviderUnavailableError(f"{error}. Install it: pip install onnxruntime") from None
    if tuple(map(int, module.__version__.split(".")[:2])) < OLDEST:
        raise ProviderUnavailableError(
            f"onnxruntime {module.__version__} cannot load the plugin, which needs "
            f"{OLDEST[0]}.{OLDEST[1]} or later: pip install --upgrade onnxruntime"
        )
    return module


def register(provider: str | Provider) -> str:
    """Make a provider available to stock onnxruntime, and return its name for `providers=[...]`.

    Calling it again gives the same name.
    """
    if not isinstance(provider, str | Provider):
        raise InvalidType(f"a provider is a name or a Provider, not {type(provider).__name__}")
    display_name, onnxruntime = check(provider), import_onnxruntime()
    if compat.is_installed():  # `onnxruntime` is ort-core itself, which takes it as it is
        return provider  # type: ignore[return-value]
    with _lock:
        name, number = f"OrtCore{display_name}", 1  # onnxruntime has a CPU and a CUDA of its own
        while (other := _providers.get(name)) is not None:
            if _is_same(other, provider):
                return name
            name = f"OrtCore{(number := number + 1)}{display_name}"
        _providers[name] = selection.anchored(provider)
        try:
            onnxruntime.register_execution_provider_library(name, path_for_onnxruntime(library()))
        except BaseException:
            del _providers[name]
            raise
    return name
