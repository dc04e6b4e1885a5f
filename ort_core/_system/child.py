"""Supervises a Python process that may crash or hang, and that never outlives its parent."""

from __future__ import annotations

import importlib.util
import math
import os
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from multiprocessing.connection import Pipe
from typing import IO, Any

from ort_bridge.errors import Fail, ProviderCrashedError
from ort_core._system import serving

if sys.platform == "win32":
    from ort_core._system.windows_processes import Family, become_python, shared_memory
else:
    from ort_core._system.posix_processes import Family, become_python, shared_memory

__all__ = ["Child", "become_python"]

_POLL_S = 0.05
_GRACE_S = 2.0


class Child:
    """A process that answers with the methods of the class `Server` in a module."""

    def __init__(
        self,
        module: str,
        environment: Mapping[str, str] = {},
        output: IO[bytes] | None = None,
        traced: bool = False,
    ) -> None:
        """What it prints goes to `output`, or else where this process prints.

        With `traced`, the account of a crash says where in native code it was.
        """
        spec = importlib.util.find_spec(module)
        assert spec and spec.origin
        ours, theirs = Pipe()
        memory = shared_memory()
        self._channel = serving.Channel(ours, memory)
        self._trace = open(shared_memory(), "rb", buffering=0) if traced else None  # noqa: SIM115
        self._stack = b""
        with theirs:
            self._family = Family(
                [sys.executable, "-P", serving.__file__, spec.origin, *map(str, sys.path)],
                theirs.fileno(),
                [memory, self._trace.fileno()] if self._trace else [memory],
                {**os.environ, **environment},
                output,
            )
        self.usable = True
        self.status: int | None = None
        """Its exit status, once it has ended by itself."""
        _children.add(self)

    def alive(self) -> bool:
        return self.usable and not self._family.has_exited()

    def ask(
        self,
        name: str,
        arguments: object,
        limit: float = math.inf,
        poll: Callable[[], None] = lambda: None,
    ) -> Any:
        """The child's answer. `poll` is called while waiting, and may raise to give up.

        A crash or a hang raises `ProviderCrashedError`, whose text says what the process did.
        """
        try:
            self._channel.send((name, arguments))
            deadline = time.monotonic() + limit
            while not self._channel.connection.poll(_POLL_S):
                poll()
                if self._family.has_exited():
                    raise EOFError
                if time.monotonic() > deadline:
                    raise ProviderCrashedError(f"hung: no answer in {limit:g} s")
            answer, failure = self._channel.receive()
        except (EOFError, ConnectionError):
            self.stop()
            raise ProviderCrashedError(self.ending()) from None
        except BaseException:
            self.stop(grace=0)  # it is still busy, and its late answer would be taken for the next
            raise
        if failure is not None:
            raise (failure or [Fail])[0](answer)
        return answer

    def stop(self, grace: float = _GRACE_S) -> None:
        """Let it finish by itself for a moment; then kill it, and whatever it has started."""
        if not self.usable:
            return
        self.usable = False
        self._channel.close()
        deadline = time.monotonic() + grace
        while not self._family.has_exited() and time.monotonic() < deadline:
            time.sleep(0.005)
        exited = self._family.has_exited()
        status = self._family.kill()
        self.status = status if exited else None
        if self._trace:
            with self._trace:
                self._trace.seek(0)
                self._stack = self._trace.read()

    def ending(self) -> str:
        """How a process that has been stopped came to its end."""
        if self.status is None:
            return "hung, and was killed"
        from ort_core._system.crashes import describe_crash

        crash = describe_crash(self.status, self._stack)
        return f"crashed: {crash}" if crash else f"exited with status {self.status}"

    def pause(self) -> None:
        self._family.pause()

    def resume(self) -> None:
        self._family.resume()

    def take_turn(self, name: str, *arguments: object) -> Any:
        """Asks, and then pauses it, so that its idle threads take no time from the next."""
        self.resume()
        try:
            return self.ask(name, arguments)
        finally:
            self.pause()

    def disown(self) -> None:
        """After a fork: the child serves the original process, and must die with that."""
        self.usable = False
        self._family.disown()
        self._channel.close()
        if self._trace:
            self._trace.close()


def _disown_all() -> None:
    for child in _children:
        child.disown()


_children: weakref.WeakSet[Child] = weakref.WeakSet()
if sys.platform != "win32":
    os.register_at_fork(after_in_child=_disown_all)
