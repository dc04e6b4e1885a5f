"""A process in which a provider can crash or hang without taking its caller along."""

from __future__ import annotations

import contextlib
import faulthandler
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from typing import Any, Self, TypeVar

from ort_bridge.errors import Fail, OrtError, ProviderCrashedError

_Result = TypeVar("_Result")

_START_S = 120.0
_GRACE_S = 2.0  # for the process to print where it hung, before it is killed
_LINES_SHOWN = 14
# The caller's path comes first, so that the process finds the same modules.
_MAIN = f"import sys; sys.path[:] = sys.argv[2:]; from {__name__} import serve; serve()"


class Worker:
    """Calls functions in one long-lived process, and replaces that process when it dies."""

    def __init__(self, timeout: float, environment: Mapping[str, str] | None = None) -> None:
        self._timeout, self._environment = timeout, environment or {}
        self._child: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.kill()

    @property
    def is_running(self) -> bool:
        return self._child is not None

    def call(
        self, function: Callable[..., _Result], *arguments: Any, at_least: float = 0
    ) -> _Result:
        """Raises what the function raises, or `ProviderCrashedError` for a crash or a hang.

        `at_least` allows this call more seconds than the worker's own timeout.
        """
        timeout = max(self._timeout, at_least)
        if self._child is None:
            self._start()
        self._output.truncate(0)
        with contextlib.suppress(ConnectionError):  # `_receive` says how it died
            self._connection.send((function, arguments, timeout))
        error, result = self._receive(timeout)
        if error is not None:
            raise error
        returned: _Result = result
        return returned

    def finish(self) -> None:
        """Let the process exit as a program would. Raises if it does not end cleanly."""
        if self._child is not None:
            self._connection.close()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(self._timeout)
            if self._child.returncode != 0:
                raise self._post_mortem(self._timeout)
            self.kill()

    def kill(self) -> None:
        if self._child is not None:
            if self._child.returncode is None:  # once it is reaped, its number may be another's
                os.killpg(self._child.pid, signal.SIGKILL)
                self._child.wait()
            self._connection.close()
            self._output.close()
            self._child = None

    def _start(self) -> None:
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - `kill` closes it
        self._connection, theirs = multiprocessing.Pipe()
        with theirs:
            self._child = subprocess.Popen(
                [sys.executable, "-c", _MAIN, str(theirs.fileno()), *sys.path],
                env={**os.environ, **self._environment},
                pass_fds=[theirs.fileno()],
                process_group=0,  # so that a compiler that it has started is killed with it
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
            )
        self._receive(_START_S)

    def _receive(self, timeout: float) -> Any:
        assert self._child is not None
        try:
            if self._connection.poll(timeout + _GRACE_S):
                return self._connection.recv()
        except (EOFError, ConnectionError):
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._child.wait(_GRACE_S)
        raise self._post_mortem(timeout)

    def _post_mortem(self, timeout: float) -> ProviderCrashedError:
        assert self._child is not None
        status = self._child.returncode
        self._output.seek(0)
        printed = self._output.read().decode(errors="replace")
        self.kill()
        if status is None or "Timeout (" in printed:  # faulthandler's words
            cause = f"hung: no answer in {timeout:g} s"
        elif status < 0:
            cause = f"crashed: {signal.strsignal(-status)}"
        else:
            cause = f"ended the process, with status {status}"
        lines = [line for line in printed.splitlines() if line.strip()][:_LINES_SHOWN]
        return ProviderCrashedError("\n".join([f"the provider {cause}", *lines]))


def serve() -> None:
    faulthandler.enable()
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    connection.send(None)
    while True:
        try:
            function, arguments, timeout = connection.recv()
        except EOFError:
            return
        # This also ends a hung process whose caller has been killed.
        faulthandler.dump_traceback_later(timeout, exit=True)
        answer: tuple[OrtError | None, Any]
        try:
            answer = None, function(*arguments)
        except OrtError as error:
            answer = type(error)(str(error)), None
        except Exception:
            answer = Fail(traceback.format_exc()), None
        faulthandler.cancel_dump_traceback_later()
        connection.send(answer)
