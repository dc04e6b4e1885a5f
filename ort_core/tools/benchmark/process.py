"""A runtime in a process of its own, which runs only while it has been asked something.

Runtimes in one process disturb each other: the idle one's threads spin, and take half the cores.
"""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ort_bridge import errors
from ort_core._system import meters
from ort_core._system.child import Child

OURS = "ort-core"
PEERS = ("onnxruntime", "openvino")
# The peers report usage unless told otherwise before they are imported.
_NO_REPORTING = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}


@dataclass(frozen=True)
class Workload:
    """A model, and the calls to make on it, over and over."""

    model: Path
    feeds: Sequence[Mapping[str, Any]]
    carry: Mapping[str, str] = field(default_factory=dict)
    """For a model with state: the input that each of these outputs feeds in all but the first."""


@dataclass(frozen=True)
class Entrant:
    """What one process is to time."""

    workload: Workload
    runtime: str = OURS
    threads: int = 0
    """0 leaves the number to the runtime."""
    providers: Sequence[Any] | None = None
    environment: Mapping[str, str] = field(default_factory=dict)
    plugin: str | None = None
    """A provider of ours, for onnxruntime to use."""
    precision: str = "f32"
    """OpenVINO's."""


class Process:
    def __init__(self, entrant: Entrant) -> None:
        self.entrant = entrant
        self._module = entrant.runtime.replace("-", "_")
        if importlib.util.find_spec(self._module) is None:
            raise errors.InvalidArgument(
                f"{entrant.runtime} is not installed. Install it: pip install {entrant.runtime}"
            )
        # Any NumPy kernel must keep to the same number of threads as the rest.
        blas = {"OPENBLAS_NUM_THREADS": str(entrant.threads)} if entrant.threads else {}
        environment = {**blas, **entrant.environment, **_NO_REPORTING}
        self._child = Child("ort_core.tools.benchmark.worker", environment)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._child.stop(grace=0)

    def load(self, profile_prefix: Path | None = None) -> dict[str, Any]:
        entrant, workload = self.entrant, self.entrant.workload
        providers = entrant.providers if entrant.runtime == OURS else ["CPUExecutionProvider"]
        facts: dict[str, Any] = self.ask(
            "load",
            self._module,
            str(workload.model),
            entrant.threads,
            providers,
            [dict(feeds) for feeds in workload.feeds],
            dict(workload.carry),
            profile_prefix and str(profile_prefix),
            meters.__file__,
            entrant.plugin,
            entrant.precision,
        )
        return facts

    def ask(self, method: str, *arguments: Any) -> Any:
        """Wake the process, call a method of its `Server`, and stop it again."""
        runtime = self.entrant.runtime
        try:
            return self._child.take_turn(method, *arguments)
        except errors.OrtError as error:
            if not self._child.usable:
                raise errors.Fail(f"the process that ran {runtime} {error}") from None
            raise error if runtime == OURS else errors.Fail(f"{runtime} failed: {error}") from None
