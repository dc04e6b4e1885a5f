"""A stand-in for the NVIDIA driver, which runs the provider's kernel text on the CPU.

Run a process with `environment()`; never load the stand-in into pytest's own, where every other
test would then find a GPU. `STAND_IN_` and one of `SM`, `MULTIPROCESSORS`, `GPUS`, `DRIVER` and
`MEMORY` describe the machine, and with `STUBS` its kernels do nothing. In that process,
`import stand_in` gives `counter`, `memory`, `enqueue` and `on_capture`.
"""

import ctypes
import functools
import hashlib
import importlib.util
import itertools
import os
import subprocess
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent


def include_folder():
    """Where pip put cuda.h and its companions."""
    for folder in importlib.util.find_spec("nvidia").submodule_search_locations:
        if Path(folder, "cu13/include/cuda.h").exists():
            return Path(folder, "cu13/include")
    raise FileNotFoundError("cuda.h is missing: install the dependency group `cuda`")


def _cache_folder(name, *patterns):
    """It changes with the files that the patterns match."""
    paths = sorted(path for pattern in patterns for path in HERE.glob(pattern))
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()
    root = os.environ.get("ORT_TEST_CACHE") or Path.home() / ".cache/ort-core-tests"
    (folder := Path(root, f"{name}-{digest[:12]}")).mkdir(parents=True, exist_ok=True)
    return folder


@functools.cache
def build_folder():
    """Holds libcuda.so.1."""
    folder = _cache_folder("cuda-stand-in", "*.cpp", "*.h")
    with FileLock(folder / "lock"):
        if not (folder / "libcuda.so.1").exists():
            # Fortified longjmp refuses to jump between stacks, which is how fibers switch.
            flags = "-std=c++17 -O1 -Wall -Wextra -Werror -U_FORTIFY_SOURCE -fcf-protection=none"
            if os.uname().machine != "x86_64":
                flags = flags.removesuffix(" -fcf-protection=none")
            sources = [HERE / "driver.cpp", HERE / "threads.cpp"]
            link = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", "-o", folder / "partial"]
            command = ["g++", *flags.split(), "-isystem", include_folder(), *sources, *link]
            subprocess.run(command, check=True)
            (folder / "partial").rename(folder / "libcuda.so.1")
    return folder


def environment(**settings):
    """For a process, and its children, that should find the stand-in: `environment(SM=75)`."""
    folder, modules = build_folder(), _cache_folder("cuda-modules", "*.h", "modules.py")

    def prepended(name, *paths):
        return os.pathsep.join(filter(None, [*map(str, paths), os.environ.get(name)]))

    return {
        **os.environ,
        "LD_LIBRARY_PATH": prepended("LD_LIBRARY_PATH", folder),
        "PYTHONPATH": prepended("PYTHONPATH", HERE / "site", HERE.parent),
        "STAND_IN_MODULES": str(modules),
        # The stand-in can load only the cubins that it saw being compiled.
        "ORT_CACHE_DIR": str(modules / "cache"),
        **{f"STAND_IN_{name}": str(value) for name, value in settings.items()},
    }


def is_active():
    return "STAND_IN_MODULES" in os.environ


@functools.cache
def library():
    found = ctypes.CDLL("libcuda.so.1")
    found.stand_in_counter.restype = ctypes.c_long
    found.stand_in_image_key.restype = ctypes.c_uint64
    found.stand_in_memory.restype = ctypes.c_void_p
    found.stand_in_memory.argtypes = [ctypes.c_uint64, ctypes.c_size_t]
    return found


def counter(name):
    """Calls of a driver function by its name in cuda.h (`cuMemAlloc_v2`), or one of `bytes`,
    `pinned bytes`, `bytes uploaded`, `bytes downloaded` and `kernels run`."""
    return library().stand_in_counter(name.encode())


def memory(address, size):
    """Device memory as it is now, as a writable buffer. Use it inside `enqueue`."""
    found = library().stand_in_memory(address, size)
    assert found, f"{size} bytes at {address:#x} are not within one live allocation"
    return (ctypes.c_char * size).from_address(found)


_waiting, _captured, _hooks, _numbers = {}, {}, [], itertools.count(1)


@ctypes.CFUNCTYPE(None, ctypes.c_void_p)
def _call(number):
    """What ran once is let go, or the conformance kit would find a leak. A graph may run again."""
    (_captured.get(number) or _waiting.pop(number))()


def enqueue(stream, function):
    """Call `function()` in the stream's order, as a library's kernel would run."""
    number = next(_numbers)
    (_captured if library().stand_in_open_captures() else _waiting)[number] = function
    status = library().cuLaunchHostFunc(ctypes.c_void_p(stream), _call, ctypes.c_void_p(number))
    assert status == 0, f"the stream refused the work, with status {status}"


def on_capture(function):
    """Call `function()` in the middle of the next capture."""
    _hooks.append(ctypes.CFUNCTYPE(None)(function))
    library().stand_in_on_capture(_hooks[-1])
