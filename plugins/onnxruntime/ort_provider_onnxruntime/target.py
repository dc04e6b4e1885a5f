"""The execution provider inside onnxruntime that the options choose, and sessions on it."""

from __future__ import annotations

import os
import threading
import weakref
from collections.abc import Mapping
from typing import Any

from ort_bridge import Settings
from ort_bridge._system.libraries import path_for_onnxruntime
from ort_bridge.dtypes import Array
from ort_bridge.errors import InvalidArgument, ProviderUnavailableError
from ort_provider_onnxruntime import library
from ort_provider_onnxruntime.options import CUSTOM_OPS_KEY, read_pairs

CPU = "CPUExecutionProvider"
NO_FALLBACK_KEY = "session.disable_cpu_ep_fallback"
FATAL = 4  # its errors arrive as exceptions, and need not be printed as well

_plugins: dict[str, list[str]] = {}
"""For each library that has been registered, the execution providers that it brought."""
_lock = threading.Lock()
_PROTOBUF_LIMIT = 2 << 30


def _short(name: str) -> str:
    return name.lower().removesuffix("executionprovider")


def _register(native: Any, path: str, wanted: str) -> list[str]:
    """For the life of the process: any session may still be using it."""
    path = path_for_onnxruntime(os.path.realpath(path))
    with _lock:
        if path not in _plugins:
            before = {device.ep_name for device in native.get_ep_devices()}
            with library.translated(f"onnxruntime cannot load {path}", ProviderUnavailableError):
                # Some plugins call their provider whatever they are registered as.
                native.register_execution_provider_library(wanted or path, path)
            _plugins[path] = [
                device.ep_name
                for device in native.get_ep_devices()
                if device.ep_name not in before or device.ep_metadata.get("library_path") == path
            ]
    if not _plugins[path]:
        raise ProviderUnavailableError(f"{path} found no device. Check the device's driver.")
    return _plugins[path]


class Target:
    def __init__(self, settings: Settings) -> None:
        self.native = native = library.load()
        self._settings, given = settings, settings.options
        self._options = read_pairs("options", given["options"])
        self._config = read_pairs("config", given["config"])
        self._custom_ops = [*filter(None, settings.config.get(CUSTOM_OPS_KEY, "").split("\n"))]

        wanted, path, index = given["execution_provider"], given["library"], given["device"]
        built_in = native.get_available_providers()
        if path:
            names = _register(native, path, wanted)
        else:
            names = [CPU, *built_in, *(device.ep_name for device in native.get_ep_devices())]
        matches = [name for name in names if not wanted or _short(name) == _short(wanted)]
        if not matches:
            raise ProviderUnavailableError(
                f"{path or 'the installed onnxruntime'} has no execution provider {wanted!r}, only "
                f"{', '.join(sorted(set(names)))}. Install a build that has it, or give the path "
                "of its plugin as the option 'library'."
            )
        self.name: str = matches[0]
        devices = [
            device
            for device in native.get_ep_devices()
            if device.ep_name == self.name
            and (self.name not in built_in or "library_path" in device.ep_metadata)
        ]
        if not 0 <= index < max(len(devices), 1):
            remedy = f"expected 0 to {len(devices) - 1}" if devices else "use its own 'options'"
            raise InvalidArgument(f"option 'device' is {index}; for {self.name}, {remedy}")
        self._devices = devices[index : index + 1]

    def open(self, model: bytes, weights: Mapping[str, Array], *, trial: bool = False) -> Any:
        """A session. A trial is cheap to make, and fails unless the provider takes every node."""
        native, settings = self.native, self._settings
        options = native.SessionOptions()
        options.log_severity_level = FATAL
        options.intra_op_num_threads = 1 if trial else settings.thread_count
        level = 0 if trial else settings.optimization_level
        options.graph_optimization_level = native.GraphOptimizationLevel(level)
        config = {
            "session.force_spinning_stop": "1",  # the next partition needs the cores
            "session.intra_op.allow_spinning": "1",
            "session.disable_prepacking": str(int(trial)),
        }
        config = {key: settings.config.get(key, value) for key, value in config.items()}
        config |= self._config | {"session.record_ep_graph_assignment_info": "1"}
        if self.name != CPU and (trial or settings.config.get(NO_FALLBACK_KEY) == "1"):
            config[NO_FALLBACK_KEY] = "1"
        # onnxruntime copies weights into a protobuf, unless told to read them where they lie.
        if lent := any(buffer.nbytes >= _PROTOBUF_LIMIT for buffer in weights.values()):
            config["session.use_external_initializer_file_buffers_directly"] = "1"
        for key, value in config.items():
            options.add_session_config_entry(key, value)
        for path in self._custom_ops:
            with library.translated(f"onnxruntime cannot load {path}", InvalidArgument):
                options.register_custom_ops_library(path)
        if weights:
            buffers = list(weights.values())
            sizes = [buffer.nbytes for buffer in buffers]
            options.add_external_initializers_from_files_in_memory(list(weights), buffers, sizes)
        if self._devices:
            options.add_provider_for_devices(self._devices, self._options)
        session = native.InferenceSession(options, model, False, False)
        if lent:
            weakref.finalize(session, dict(weights).clear).atexit = False
        names, own = ([], []) if self._devices else ([self.name], [self._options])
        session.initialize_session(names, own, set())
        if self.name not in session.get_providers():  # it only logs that, and takes the CPU
            raise ProviderUnavailableError(
                f"onnxruntime could not start {self.name}. Its own message, on standard error, "
                "says which library or device is missing."
            )
        return session

    def left_to_cpu(self, session: Any) -> list[str]:
        """The nodes that onnxruntime did not give to the provider that was asked for."""
        return [
            f"{node.name!r} ({node.op_type})"
            for part in session.get_provider_graph_assignment_info()
            if part.ep_name == CPU != self.name
            for node in part.get_nodes()
        ]
