"""Clang, which builds for Windows and macOS, has no `__builtin_shuffle` and must infer each one."""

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


@pytest.mark.parametrize(("isa", "processor"), [("AVX2", "haswell"), ("AVX512", "skylake_avx512")])
def test_lanes_are_not_moved_one_at_a_time(isa, processor, tmp_path):
    (source := tmp_path / "shuffles.c").write_text(SOURCE)
    folders = "native", "ort_provider_cpu/include"
    flags = [cross.INCLUDE, *(f"-I{ROOT / 'plugins/cpu' / name}" for name in folders)]
    flags += ["-target", "x86_64-windows-gnu", f"-mcpu={processor}", f"-DISA_{isa}", "-O2"]
    cross.zig("cc", *flags, "-S", source, "-o", tmp_path / "shuffles.s")
    assembly = (tmp_path / "shuffles.s").read_text()
    assert re.search(r"vperm|vshuf", assembly) and "vinsertps" not in assembly
