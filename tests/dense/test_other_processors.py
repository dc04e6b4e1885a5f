"""The kernel tests again, on builds for processors that this machine may not have."""

import importlib.metadata
import os
import platform
import shutil
import sys

import pytest

from tests.support.models import cached
from tests.support.native_steps import ISAS
from tests.support.wheels import copy_source, run

KERNEL_TESTS = ["-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "not full and not long"]
BUILD = ["setup.py", "-q", "build_ext", "--inplace"]
WHEELS = ["cffi", "ml_dtypes", "numpy", "onnx", "pluggy", "pyelftools", "pytest", "setuptools"]
ARM_TOOLS = ["apt-get", "dpkg-deb", "aarch64-linux-gnu-gcc", "qemu-aarch64"]

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="builds on x86-64")


def build_copy(folder, *python):
    """Builds the project anew, with the command `python`."""
    copy_source(folder)
    run(*python, "setup.py", "-q", "egg_info", cwd=folder)  # the CPU provider's entry point
    run(*python, *BUILD, cwd=folder)
    where = run(*python, "-c", "import ort_provider_cpu as p; print(p.__file__)", cwd=folder)
    assert where.startswith(str(folder))


def search_path(folder, *others):
    return "PYTHONPATH=" + os.pathsep.join(map(str, [folder, folder / "plugins/cpu", *others]))


@pytest.mark.full
@pytest.mark.skipif("avx2" not in ISAS or "avx512" in ISAS, reason="for AVX2 without AVX-512")
def test_the_lanes_and_tiles_of_avx512_compiled_for_avx2(tmp_path):
    python = "env", "ORT_EMULATE_AVX512=1", search_path(tmp_path), sys.executable
    build_copy(tmp_path, *python)
    run("env", "ORT_CPU_ISA=avx512", *python, *KERNEL_TESTS, "tests/dense", cwd=tmp_path)


def install_arm_python(root):
    """Unpacks Debian's Python for arm64, and installs the packages that are installed here."""
    state = root / "apt"
    for name in "lists", "archives":
        (state / name / "partial").mkdir(parents=True)
    (state / "status").touch()
    settings = ["APT::Architecture=arm64", "APT::Architectures=arm64", f"Dir::Cache={state}"]
    settings += [f"Dir::State::lists={state}/lists", f"Dir::State::status={state}/status"]
    apt = ["apt-get", "-qy", "--no-install-recommends", *(f"-o{item}" for item in settings)]
    run(*apt, "update", cwd=root)
    run(*apt, "--download-only", "install", "python3", "libpython3-dev", "libstdc++6", cwd=root)
    for package in (state / "archives").glob("*.deb"):
        run("dpkg-deb", "--extract", package, root, cwd=root)
    shutil.rmtree(state)
    version = (root / "usr/bin/python3").resolve().name.removeprefix("python")
    pins = [f"{name}=={importlib.metadata.version(name)}" for name in WHEELS]
    platforms = [f"--platform=manylinux_2_{minor}_aarch64" for minor in (17, 26, 27, 28)]
    target = ["--only-binary=:all:", f"--python-version={version}", f"--target={root}/packages"]
    run(sys.executable, "-m", "pip", "install", "--quiet", *platforms, *target, *pins, cwd=root)


@pytest.mark.long
@pytest.mark.skipif(not all(map(shutil.which, ARM_TOOLS)), reason=f"needs {ARM_TOOLS}")
def test_neon_under_qemu(tmp_path):
    root = cached("arm-python", install_arm_python)
    flags = f"CFLAGS=-idirafter {root}/usr/include"
    emulator = "env", flags, search_path(tmp_path, root / "packages"), "qemu-aarch64", "-L", root
    python = root / "usr/bin/python3"
    build_copy(tmp_path, *emulator, python)
    tests = [python, *KERNEL_TESTS]
    # The first processor has the dot-product instructions, and the second lacks them.
    run(
        "env",
        "ORT_CPU_ISA=neon",
        *emulator,
        "-cpu",
        "neoverse-n1",
        *tests,
        "tests/dense",
        cwd=tmp_path,
    )
    quantized = "tests/dense/test_quantized_products.py"
    run(*emulator, "-cpu", "cortex-a72", *tests, quantized, cwd=tmp_path)
