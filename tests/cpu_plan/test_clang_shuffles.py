"""Clang, which builds for Windows and macOS, lacks `__builtin_shuffle`."""

import re

import pytest

from tests.support import cross
from tests.support.wheels import ROOT

pytestmark = pytest.mark.full
SOURCE = """
#include "isa/simd.h"
void transpose(vec *rows) { vec_transpose(rows); }
float sum(vec *x) { return vec_sum(*x); }
"""


@pytest.mark.parametrize(("isa", "processor"), [("AVX2", "haswell"), ("AVX512", "skylake-avx512")])
def test_lanes_are_not_moved_one_at_a_time(isa, processor):
    flags = ["--target=x86_64-windows-gnu", f"-march={processor}", f"-DISA_{isa}", "-O2"]
    flags += [f"-I{ROOT / 'plugins/cpu' / name}" for name in ("native", "ort_provider_cpu/include")]
    for name in "include", "libc/include/any-windows-any":
        flags.append(f"-isystem{cross.ziglang() / 'lib' / name}")
    assembly = cross.zig("clang", *flags, cross.INCLUDE, "-S", "-xc", "-", "-o-", input=SOURCE)
    assert "vperm" in assembly and not re.search(r"vinsertps|vbroadcastss", assembly)
