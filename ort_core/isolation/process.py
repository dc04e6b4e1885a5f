"""The session's handle on one child process."""

from __future__ import annotations

import contextlib
import ctypes
import os
import select
import signal
import socket
import subprocess
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from ort_bridge.errors import ProviderCrashedError
from ort_core.isolation.channel import Channel

_POLL_S = 0.05
_GRACE_S = 2.0
# The child must find the packages that this process finds.
_PROGRAM = (
    "import sys; sys.path[:] = sys.argv[4:]; "
    "from ort_core.isolation.child import serve; serve(*map(int, sys.argv[1:4]))"
)


def _shared_memory() -> int:
    """Through the C library, because conda's builds of Python have no `os.memfd_create`."""
    close_on_exec = 1  # MFD_CLOEXEC
    memory: int = ctypes.CDLL(None, use_errno=True).memfd_create(b"ort-core", close_on_exec)
    if memory < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return memory


class Child:
    def __init__(self) -> None:
        ours, theirs = socket.socketpair()
        memory = _shared_memory()
        lifeline, held_end = os.pipe()
        self._lifeline = open(held_end, "wb", buffering=0)  # noqa: SIM115
        self._channel = Channel(ours.detach(), memory)
        shared = theirs.fileno(), memory, lifeline
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _PROGRAM, *map(str, shared), *map(str, sys.path)],
                stdin=subprocess.DEVNULL,
                pass_fds=shared,
                start_new_session=True,  # its own group, to be killed whole and spared Ctrl-C
            )
        finally:
            theirs.close()
            os.close(lifeline)
        self.usable = True
        _children.add(self)

    def alive(self) -> bool:
        return self.usable and not self._has_exited()

    def _has_exited(self) -> bool:
        """Without reaping it: until then its id, and so its group's, cannot be used again."""
        try:
            flags = os.WEXITED | os.WNOHANG | os.WNOWAIT
            return os.waitid(os.P_PID, self._process.pid, flags) is not None
        except ChildProcessError:  # the program ignores SIGCHLD, or reaps all children
            return True

    def ask(self, name: str, arguments: object, limit: float, poll: Callable[[], None]) -> Any:
        """The child's answer. `poll` is called while waiting, and may raise to give up."""
        try:
            self._channel.send((name, arguments))
            deadline = time.monotonic() + limit
            readable = select.poll()
            readable.register(self._channel.socket, select.POLLIN)
            while not readable.poll(_POLL_S * 1000):
                poll()
                if self._has_exited():
                    raise EOFError
                if time.monotonic() > deadline:
                    raise ProviderCrashedError(f"gave no answer in {limit:g} s, and was killed")
            answer, failure = self._channel.receive()
        except (EOFError, ConnectionError):
            self.stop()
            raise ProviderCrashedError(_describe_exit(self._process.returncode)) from None
        except BaseException:
            self.stop(grace=0)  # it is still busy, and its late answer would be taken for the next
            raise
        if failure is not None:
            raise failure(answer)
        return answer

    def stop(self, grace: float = _GRACE_S) -> None:
        """Let it finish by itself for a moment; then kill it, and whatever it has started."""
        if not self.usable:
            return
        self.usable = False
        self._channel.close()
        deadline = time.monotonic() + grace
        while not self._has_exited() and time.monotonic() < deadline:
            time.sleep(0.005)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()
        self._lifeline.close()

    def disown(self) -> None:
        """After a fork: the child serves the original process, and must die with that."""
        self.usable = False
        self._process.returncode = 0  # nothing to wait for here
        self._channel.close()
        self._lifeline.close()


def _describe_exit(code: int) -> str:
    return f"exited with status {code}" if code >= 0 else f"died: {signal.strsignal(-code)}"


def _disown_all() -> None:
    for child in _children:
        child.disown()


_children: weakref.WeakSet[Child] = weakref.WeakSet()
os.register_at_fork(after_in_child=_disown_all)
