"""A child process with all that it starts, on Windows: a job, which dies with its one handle."""

from __future__ import annotations

import ctypes
import msvcrt
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from ctypes.wintypes import DWORD, HANDLE
from typing import IO, Any, NoReturn

assert sys.platform == "win32"

_kernel, _native = ctypes.WinDLL("kernel32", use_last_error=True), ctypes.WinDLL("ntdll")
_kernel.CreateJobObjectW.restype = _kernel.OpenProcess.restype = HANDLE

_CREATE_SUSPENDED, _PROCESS_SUSPEND_RESUME = 0x4, 0x800
_NO_CRASH_DIALOG, _SILENT_BREAKAWAY, _KILL_ON_CLOSE = 0x400, 0x1000, 0x2000  # JOB_OBJECT_LIMIT_*
_PROCESS_LIST, _EXTENDED_LIMITS = 3, 9  # JOBOBJECTINFOCLASS


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION."""

    _fields_ = (("times", ctypes.c_int64 * 2), ("flags", DWORD), ("rest", ctypes.c_uint64 * 15))


class _Members(ctypes.Structure):
    """JOBOBJECT_BASIC_PROCESS_ID_LIST."""

    _fields_ = (("assigned", DWORD), ("listed", DWORD), ("ids", ctypes.c_size_t * 256))


def _checked(result: int | None) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result


def _start_in_job(
    command: Sequence[str],
    environment: Mapping[str, str],
    limits: int,
    creationflags: int = 0,
    **settings: Any,
) -> tuple[subprocess.Popen[bytes], Any]:
    """It starts suspended, so that all that it starts is in the job too."""
    if command[0] == sys.executable != (base := sys._base_executable):  # type: ignore[attr-defined]
        # A virtual environment's python.exe would only start that one, and outlive it a moment.
        command = [base, *command[1:]]
        environment = {**environment, "__PYVENV_LAUNCHER__": sys.executable}
    job = subprocess.Handle(_checked(_kernel.CreateJobObjectW(None, None)))  # type: ignore[attr-defined]
    wanted = _Limits(flags=limits | _KILL_ON_CLOSE)
    place = ctypes.byref(wanted), ctypes.sizeof(wanted)
    _checked(_kernel.SetInformationJobObject(HANDLE(job), _EXTENDED_LIMITS, *place))
    creationflags |= _CREATE_SUSPENDED
    process = subprocess.Popen(command, env=environment, creationflags=creationflags, **settings)
    handle = HANDLE(process._handle)  # type: ignore[attr-defined]
    try:
        _checked(_kernel.AssignProcessToJobObject(HANDLE(job), handle))
    except BaseException:
        process.kill()
        raise
    _native.NtResumeProcess(handle)
    return process, job


def shared_memory() -> int:
    """The descriptor of a file that stays in memory if it can, and goes with its last handle."""
    path = os.path.join(tempfile.gettempdir(), f"ort-core-{os.urandom(8).hex()}")
    flags = os.O_CREAT | os.O_EXCL | os.O_RDWR | os.O_BINARY | os.O_TEMPORARY | os.O_SHORT_LIVED
    return os.open(path, flags, 0o600)


class Family:
    def __init__(
        self,
        command: Sequence[str],
        connection: int,
        files: Sequence[int],
        environment: Mapping[str, str],
        output: IO[bytes] | None,
    ) -> None:
        """The last argument that `command` gets is a list of what it inherits."""
        shared = [connection, *map(msvcrt.get_osfhandle, files)]
        try:
            for handle in shared:
                os.set_handle_inheritable(handle, True)
            self.process, self._job = _start_in_job(
                [*command, " ".join(map(str, shared))],
                environment,
                _NO_CRASH_DIALOG,
                subprocess.CREATE_NEW_PROCESS_GROUP,  # which is spared Ctrl-C
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                startupinfo=subprocess.STARTUPINFO(lpAttributeList={"handle_list": shared}),
            )
        finally:
            for handle in shared:
                os.set_handle_inheritable(handle, False)

    def has_exited(self) -> bool:
        return self.process.poll() is not None

    def kill(self) -> int:
        """The first process's exit status."""
        _kernel.TerminateJobObject(HANDLE(self._job), 1)
        status = self.process.wait()
        self._job.Close()
        self.process._handle.Close()  # type: ignore[attr-defined]
        return status

    def pause(self) -> None:
        self._tell_each(_native.NtSuspendProcess)

    def resume(self) -> None:
        self._tell_each(_native.NtResumeProcess)

    def _tell_each(self, function: Any) -> None:
        if self._job.closed:
            return
        members = _Members()
        place = ctypes.byref(members), ctypes.sizeof(members), None
        _kernel.QueryInformationJobObject(HANDLE(self._job), _PROCESS_LIST, *place)
        for number in members.ids[: members.listed]:
            if handle := _kernel.OpenProcess(_PROCESS_SUSPEND_RESUME, False, number):
                function(HANDLE(handle))
                _kernel.CloseHandle(HANDLE(handle))

    def disown(self) -> None:
        """Windows has no fork."""


def become_python(arguments: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Windows cannot replace a process, so this one waits, and passes the exit status on.

    The program dies if this process is killed; what the program starts is its own affair.
    """
    for number in (signal.SIGINT, signal.SIGBREAK):  # the console sends them to the program too
        signal.signal(number, lambda *_: None)
    command = [sys.executable, *arguments]
    process, _job = _start_in_job(command, environment, _SILENT_BREAKAWAY, close_fds=False)
    sys.exit(ctypes.c_int32(process.wait()).value)  # a crash's status is too large for `exit`
