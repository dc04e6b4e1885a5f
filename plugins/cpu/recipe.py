"""How the CPU provider's library is built. setup.py runs this file from the project's root.

Every .c file under native/ is part of the library. Those under native/isa/ are compiled once for
each instruction set of the machine's architecture; native/isa.h chooses among them at run time.
"""

import os
import platform
from pathlib import Path

from setuptools import Extension

NATIVE = Path("plugins/cpu/native")

# No -ffast-math: NaN, infinity and the order of sums are part of the results.
FLAGS = ["-O2", "-g1", "-fwrapv", "-fno-math-errno", "-fno-trapping-math", "-fno-strict-aliasing"]
VECTORIZE = ["-ftree-vectorize", "-Wno-psabi"]
AVX2 = ["-mavx2", "-mfma", "-mf16c"]
AVX512 = [*AVX2, "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]


def instruction_sets(machine: str) -> dict[str, list[str]]:
    """The compiler flags of each instruction set. native/isa.h lists the same ones."""
    sets: dict[str, list[str]] = {"baseline": []}
    if machine == "x86_64":
        sets["avx2"] = AVX2
        # Tests run the AVX-512 build's lane count and tile sizes on machines that lack it.
        emulated = os.environ.get("ORT_EMULATE_AVX512")
        sets["avx512"] = AVX2 if emulated else [*AVX512, "-mprefer-vector-width=512"]
    elif machine == "aarch64":
        sets["neon"] = ["-fno-schedule-insns"]  # early scheduling spills the GEMM's accumulators
    return {name: [f"-DISA_{name.upper()}", *VECTORIZE, *flags] for name, flags in sets.items()}


def extensions(common_flags: list[str]) -> list[Extension]:
    sources = sorted(NATIVE.rglob("*.c"))
    library = Extension(
        "ort_provider_cpu._native",
        sources=[str(path) for path in sources],
        depends=[str(path) for path in sorted(NATIVE.rglob("*.h"))],
        include_dirs=[str(NATIVE), "ort_bridge/include"],
        define_macros=[("ISA_EMULATED", "1")] if os.environ.get("ORT_EMULATE_AVX512") else [],
        libraries=["m"],
        extra_compile_args=[*common_flags, *FLAGS],
        extra_link_args=["-Wl,--no-undefined"],
        py_limited_api=True,
    )
    sets = instruction_sets(platform.machine())
    library.variants = {str(path): sets for path in sources if NATIVE / "isa" in path.parents}
    return [library]
