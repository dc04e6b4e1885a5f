"""Python for Windows under Wine, and ort-core built for it. All is kept in the tests' cache."""

import ctypes
import functools
import io
import os
import shutil
import subprocess
import sys
import tomllib
import zipfile
import zlib
from pathlib import Path

from tests.support import cross
from tests.support.models import cache_folder, cached

ROOT = Path(__file__).parents[2]
# Users' folders have such names.
FOLDER = ROOT / "build/windows/Zoë's 模型"
PYTHON_VERSION = "3.11"
# The first four keep Wine from offering downloads and dialogs. NumPy needs Microsoft's C library,
# and that needs Microsoft's C++ library: Wine's takes a FILE for its own kind, and overruns it.
OVERRIDES = "mscoree=;mshtml=;winedbg.exe=d;winemenubuilder.exe=d;ucrtbase,msvcp140=n,b"
ADDR_NO_RANDOMIZE = 0x40000
PRIVATE = "PYTHON", "VIRTUAL_ENV", "MALLOC_", "XDG_", "TMP", "TEMP"
"""How the names of variables start that describe this system, and would mislead the other."""


def _need(program, remedy):
    if not shutil.which(program):
        sys.exit(f"The tests for Windows need {program}, which is not on PATH. {remedy}")


def _requirements():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    groups = [project["dependency-groups"][name] for name in ("test", "cross")]
    # pip judges markers by the system on which it runs, and so leaves out colorama.
    listed = [*project["project"]["dependencies"], *groups[0], *groups[1], "colorama", "pip"]
    return sorted(item for item in listed if isinstance(item, str))


def _install_python(folder):
    _need("micromamba", "It fetches conda-forge's Python for Windows: see mamba's manual.")
    create = ["micromamba", "create", "-yq", "-p", folder / "python", "--platform", "win-64"]
    subprocess.run([*create, "-c", "conda-forge", f"python={PYTHON_VERSION}"], check=True)
    for name in "lib", "bin":  # where it puts its own pip, as if for Linux
        shutil.rmtree(folder / "python" / name, ignore_errors=True)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts"]
    target = ["--target", folder / "python/Lib/site-packages", "--platform", "win_amd64"]
    versions = ["--only-binary=:all:", "--python-version", PYTHON_VERSION]
    subprocess.run([*pip, *target, *versions, *_requirements()], check=True)


def base_python():
    """The folder of a Python for Windows, with the packages that the tests need."""
    key = zlib.crc32(repr([PYTHON_VERSION, _requirements()]).encode())
    return cached(f"windows-python-{key:x}", _install_python) / "python"


def windows_path(path):
    """Wine shows the root folder as drive Z."""
    return "Z:" + str(Path(path).absolute()).replace("/", "\\")


def _compilers():
    """A folder in which compiler.py is a program of each name, made as pip makes commands."""
    launcher = base_python() / "Lib/site-packages/pip/_vendor/distlib/t64.exe"
    start = f'#!"{windows_path(base_python() / "python.exe")}" -IS\n'.encode()
    source = Path(__file__).with_name("compiler.py").read_bytes()

    def fill(folder):
        for name in "cc", "c++":
            (folder / f"{name}.exe").write_bytes(launcher.read_bytes() + start + archive.getvalue())

    with zipfile.ZipFile(archive := io.BytesIO(), "w") as files:
        files.writestr("__main__.py", source)
    return cached(f"windows-compilers-{zlib.crc32(start + source):x}", fill)


def _supply_random_bytes(system):
    """Wine 8 lacks this DLL of Windows 10's, without which no package written in Rust loads."""
    if not (library := system / "bcryptprimitives.dll").exists():
        empty = cross.compile_object("", "x86_64-windows-msvc", library.with_suffix(".obj"))
        cross.link_dll(library, empty, "/export:ProcessPrng=advapi32.SystemFunction036")


@functools.cache
def environment():
    """The variables with which to start Wine. Its server is running on return."""
    _need("wine", "On Debian and Ubuntu: apt-get install wine wine64")
    variables = {name: text for name, text in os.environ.items() if not name.startswith(PRIVATE)}
    variables |= {
        "WINEPREFIX": str(cached("wine", lambda folder: None)),
        "WINEDLLOVERRIDES": OVERRIDES,
        "WINEDEBUG": "-all",
        "WINEPATH": windows_path(_compilers()),
        "LINUX_ZIG": str(cross.ziglang() / "zig"),
        "LC_ALL": "C.UTF-8",  # by which Wine reads the names of files
        "ORT_TEST_CACHE": windows_path(cache_folder()),
    }
    # Now and then Linux would put the heap of a new process where Windows has its shared page,
    # and CreateProcess would fail with error 1359. Children inherit this.
    ctypes.CDLL(None).personality(ADDR_NO_RANDOMIZE)
    # Wine's services outlive their first program, and would hold its pipes open.
    silent = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    subprocess.run(["wine", "cmd", "/c", "exit"], env=variables, check=True, **silent)
    _supply_random_bytes(Path(variables["WINEPREFIX"], "drive_c/windows/system32"))
    return variables


def run(program, *arguments, cwd=ROOT, echo=True):
    """The status and output of a Windows program. Python under Wine can write only to pipes."""
    command = ["wine", program, *(windows_path(a) if isinstance(a, Path) else a for a in arguments)]
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    output = b""
    with subprocess.Popen(command, cwd=cwd, env=environment(), **pipes) as process:
        while piece := process.stdout.read1():
            output += piece
            if echo:
                sys.stdout.buffer.write(piece)
                sys.stdout.flush()
    return process.returncode, output.decode(errors="replace")


def check(program, *arguments, cwd=ROOT):
    status, output = run(program, *arguments, cwd=cwd, echo=False)
    if status:
        sys.exit(f"{program} {' '.join(map(str, arguments))} failed under Wine:\n{output}")
    return output


def virtual_environment(folder):
    """Makes one that also sees the base's packages, and returns its python.exe."""
    options = "--clear", "--without-pip", "--system-site-packages"
    check(base_python() / "python.exe", "-m", "venv", *options, folder)
    return folder / "Scripts/python.exe"


def setup(*arguments):
    """Runs setup.py for Windows, through ccache if there is one."""
    variables = os.environ | cross.clang_variables(ROOT)
    variables["ORT_WINDOWS_PYTHON"] = str(base_python())
    command = [sys.executable, "-Wignore", "setup.py", "--quiet", *arguments]
    subprocess.run(command, cwd=ROOT, env=variables, check=True)


def install_wheel():
    """Builds the wheel, and returns the python.exe of a new environment that has it."""
    for stale in FOLDER, *ROOT.glob("build/lib.win-*"):
        shutil.rmtree(stale, ignore_errors=True)
    setup("bdist_wheel", "--dist-dir", FOLDER)
    (wheel,) = FOLDER.glob("*.whl")
    print(f"Built {wheel.relative_to(ROOT)}", flush=True)
    python = virtual_environment(FOLDER / "venv")
    check(python, "-m", "pip", "install", "--no-index", wheel, cwd=FOLDER)
    return python
