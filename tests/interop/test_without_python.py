"""`ort plugin`, loaded by a C++ program on the oldest onnxruntime that we serve."""

import ctypes
import os
import shutil
import subprocess
import sys
from pathlib import Path

import onnx
import pytest

from ort_core.interop import bundle, registry
from tests.support import models, packages
from tests.support.systems import WINE, needs_windows
from tests.support.text_models import parse

HERE = Path(__file__).parent
HEADERS = "include/onnxruntime/core/session"
SCALING = """
import numpy as np
from ort_bridge import Option, Provider
provider = Provider("acme", options=[Option("greeting", "")])
provider.kernel("Relu", types=[np.float32])(lambda x: np.maximum(x, 0) * 2)
"""


@pytest.fixture(scope="module")
def stock():
    def install(folder):
        wanted = "--override-channels", "-c", "conda-forge", "onnxruntime-cpp=1.24.2=*cpu"
        subprocess.run(["micromamba", "create", "-yq", "-p", folder / "env", *wanted], check=True)

    if not shutil.which("micromamba"):
        pytest.skip("onnxruntime's C++ package is installed with micromamba")
    return models.cached("onnxruntime-cpp-1.24.2", install) / "env"


@pytest.fixture(scope="module")
def host(stock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("host")
    library = f"-L{stock}/lib", f"-Wl,-rpath,{stock}/lib", "-lonnxruntime"
    command = "g++", "-std=c++17", f"-I{stock / HEADERS}", HERE / "host.cpp", "-o", folder / "host"
    subprocess.run([*command, *library, "-Wl,--allow-shlib-undefined"], check=True)
    onnx.save(parse("g (float[3] x) => (float[3] y) { y = Relu(x) }"), folder / "m.onnx")
    return lambda plugin: subprocess.run(
        [folder / "host", plugin, folder / "m.onnx"], capture_output=True, text=True
    )


def plugin(provider, folder):
    command = sys.executable, "-m", "ort_core", "plugin", provider, "-o", folder / "a földer"
    return Path(subprocess.check_output(command, text=True).strip())


@pytest.mark.full
def test_our_slots_are_those_of_the_headers(stock, tmp_path):
    def check(folder):
        command = "cc", "-fsyntax-only", f"-I{folder}", f"-I{stock / HEADERS}", HERE / "slots.c"
        return subprocess.run(command, capture_output=True, text=True)

    native = HERE.parents[1] / "ort_core/interop/native"
    assert (done := check(native)).returncode == 0, done.stderr
    (tmp_path / "slots.h").write_text((native / "slots.h").read_text().replace(" 378,", " 377,"))
    assert "GetTensorData" in check(tmp_path).stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("provider", "printed"),
    [("cpu", "0 0.5 2 "), ("acme,greeting=a b", "0 1 4 "), ("acme,isolate=true", "0 1 4 ")],
)
def test_a_program_with_no_python_runs_our_provider(host, provider, printed, tmp_path, monkeypatch):
    files = {"__init__.py": SCALING, "ort_provider.toml": packages.python_manifest()}
    packages.install(tmp_path, "acme", files)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    done = host(plugin(provider, tmp_path))
    assert (done.returncode, done.stdout) == (0, printed), done.stderr


@pytest.mark.full
@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: "\ufeff# mine\r\n" + text.replace("\n", " \r\n"), None),
        (lambda text: text.replace("format = 1", "format = 2"), "it has format 2"),
        (lambda text: text.replace("libpython", "libgone"), "is not a usable Python"),
        (lambda text: text.replace("python = /", "python = /gone/"), "which has gone"),
        (lambda text: text.replace("= cpu", "= gone"), "'gone' is not installed"),
        (lambda text: text + "speed = high", "speed"),
        (lambda text: "", "lacks python"),
    ],
)
def test_settings_that_were_edited_work_or_say_why_not(host, edit, message, tmp_path):
    library = plugin("cpu", tmp_path)
    settings = Path(f"{library}.conf")
    settings.write_bytes(edit(settings.read_text()).encode())
    done = host(library)
    assert done.returncode == bool(message) and (message or "") in done.stderr, done.stderr


def test_the_library_refuses_an_onnxruntime_that_is_too_old():
    said, word = [], ctypes.c_void_p
    create_status = ctypes.CFUNCTYPE(word, ctypes.c_int, ctypes.c_char_p)(
        lambda code, text: said.append(text) or 1
    )
    table, version = (word * 1)(ctypes.cast(create_status, word)), ctypes.c_buffer(b"1.23.2")
    functions = (
        ctypes.CFUNCTYPE(word, ctypes.c_uint32)(lambda n: ctypes.addressof(table) * (n <= 23)),
        ctypes.CFUNCTYPE(word)(lambda: ctypes.addressof(version)),
    )
    base, count = (word * 2)(*(ctypes.cast(f, word) for f in functions)), ctypes.c_size_t(9)
    library = ctypes.CDLL(os.fspath(registry.library()))
    library.CreateEpFactories(
        b"Mine", base, None, (word * 1)(), ctypes.c_size_t(1), ctypes.byref(count)
    )
    assert count.value == 0 and b"1.24 or later, and this is 1.23.2" in said[0]


@needs_windows
def test_on_windows_the_library_starts_the_environment_that_wrote_it(tmp_path):
    subprocess.run(["cc", HERE / "windows_host.c", "-o", tmp_path / "host.exe"], check=True)
    library = bundle.write("cpu", {}, tmp_path / "a földer 模型")
    stock = Path(registry.import_onnxruntime().__file__).parent / "capi/onnxruntime.dll"
    variables = os.environ | {"STOCK": str(stock), "PLUGIN": str(library)}
    variables["PATH"] += os.pathsep + sys.base_prefix  # for the C++ run time
    if WINE:  # whose own C run time lacks what NumPy calls
        for name in "ucrtbase.dll", "msvcp140.dll":
            shutil.copy(Path(sys.base_prefix, name), tmp_path)

    def said():
        done = subprocess.run(tmp_path / "host.exe", env=variables, capture_output=True)
        return done.returncode, (done.stdout + done.stderr).decode().strip()

    assert said() == (0, "ort-core")
    Path(f"{library}.conf").unlink()
    status, message = said()
    assert status == 1 and f"{library}.conf cannot be read" in message
