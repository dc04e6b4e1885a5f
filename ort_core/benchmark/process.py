"""A runtime in a process of its own, which runs only while it has been asked something.

Runtimes in one process disturb each other: the idle one's threads spin, and take half the cores.
"""

from __future__ import annotations

import contextlib
import importlib.util
import multiprocessing
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from ort_bridge import errors
from ort_core.benchmark import worker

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
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            # In a group of its own, it is stopped with its children; and if this process dies,
            # the kernel ends a stopped group rather than leaving it behind.
            self._child = subprocess.Popen(
                [sys.executable, "-P", worker.__file__, str(theirs.fileno())],
                env={**os.environ, **blas, **entrant.environment, **_NO_REPORTING},
                pass_fds=[theirs.fileno()],
                process_group=0,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._signal(signal.SIGKILL)
        self._child.wait()
        self._connection.close()

    def load(self, profile_prefix: Path | None = None) -> dict[str, Any]:
        entrant, workload = self.entrant, self.entrant.workload
        providers = entrant.providers if entrant.runtime == OURS else ["CPUExecutionProvider"]
        facts: dict[str, Any] = self.ask(
            "load",
            module=self._module,
            model=str(workload.model),
            threads=entrant.threads,
            providers=providers,
            feeds=[dict(feeds) for feeds in workload.feeds],
            carry=dict(workload.carry),
            profile_prefix=profile_prefix and str(profile_prefix),
        )
        return facts

    def ask(self, method: str, **arguments: Any) -> Any:
        """Wake the process, call a method of its `Worker`, and stop it again."""
        runtime = self.entrant.runtime
        self._signal(signal.SIGCONT)
        try:
            self._connection.send((method, arguments))
            failure, answer = self._connection.recv()
        except (EOFError, ConnectionError):
            status = self._child.wait()
            cause = signal.strsignal(-status) if status < 0 else f"exit status {status}"
            raise errors.Fail(f"the process that ran {runtime} died: {cause}") from None
        self._signal(signal.SIGSTOP)
        if failure is None:
            return answer
        if runtime == OURS and hasattr(errors, failure):
            raise getattr(errors, failure)(answer)
        raise errors.Fail(f"{runtime} failed: {failure}: {answer}")

    def _signal(self, number: int) -> None:
        if self._child.returncode is None:  # once it is reaped, its number may be another's
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._child.pid, number)
