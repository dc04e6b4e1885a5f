"""onnxruntime's options for a session and for a run."""

from __future__ import annotations

import enum
from dataclasses import dataclass, field

from ort_bridge.errors import InvalidArgument
from ort_bridge.host.program import StopFlag


class GraphOptimizationLevel(enum.IntEnum):
    ORT_DISABLE_ALL = 0
    ORT_ENABLE_BASIC = 1
    ORT_ENABLE_EXTENDED = 2
    ORT_ENABLE_LAYOUT = 3
    ORT_ENABLE_ALL = 99


class ExecutionMode(enum.IntEnum):
    ORT_SEQUENTIAL = 0
    ORT_PARALLEL = 1


@dataclass(slots=True)
class SessionOptions:
    intra_op_num_threads: int = 0
    """0 gives one thread for each physical core that the process may use."""
    inter_op_num_threads: int = 0
    execution_mode: ExecutionMode = ExecutionMode.ORT_SEQUENTIAL
    graph_optimization_level: GraphOptimizationLevel = GraphOptimizationLevel.ORT_ENABLE_ALL
    optimized_model_filepath: str = ""
    log_severity_level: int = -1
    """0 verbose, 1 info, 2 warning, 3 error, 4 fatal; -1 for the default, warning."""
    logid: str = ""
    enable_profiling: bool = False
    profile_file_prefix: str = "onnxruntime_profile_"
    _config: dict[str, str] = field(default_factory=dict, init=False)

    def add_session_config_entry(self, key: str, value: str) -> None:
        if not (isinstance(key, str) and isinstance(value, str)):
            raise InvalidArgument(f"a config entry is two strings, not {key!r} and {value!r}")
        self._config[key] = value

    def get_session_config_entry(self, key: str) -> str:
        if key not in self._config:
            raise InvalidArgument(f"the session has no config entry {key!r}")
        return self._config[key]


class RunOptions:
    def __init__(self) -> None:
        self.log_severity_level = -1
        self._stop = StopFlag()

    @property
    def terminate(self) -> bool:
        """While this is set, runs that use these options stop with `Cancelled`."""
        return self._stop.get()

    @terminate.setter
    def terminate(self, stop: bool) -> None:
        self._stop.set(stop)
