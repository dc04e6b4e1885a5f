"""Which build of the native kernels a session uses."""

from __future__ import annotations

import os
from collections.abc import Callable

from ort_bridge.errors import InvalidArgument

NAMES = ("baseline", "avx2", "avx512", "neon")
"""Numbered as `Isa` in native/isa.h."""
VARIABLE = "ORT_CPU_ISA"


def choose_isa(option: str, is_available: Callable[[int], int]) -> int:
    """The one that the `isa` option names, else the environment variable, else the best."""
    available = [name for number, name in enumerate(NAMES) if is_available(number)]
    source, wanted = "the CPU provider's option 'isa'", option
    if wanted == "auto":
        source, wanted = f"the environment variable {VARIABLE}", os.environ.get(VARIABLE) or "auto"
    if wanted == "auto":
        wanted = available[-1]
    if wanted not in available:
        raise InvalidArgument(
            f"{source} asks for {wanted!r}, which this machine cannot run; "
            f"use 'auto' or one of: {', '.join(available)}"
        )
    return NAMES.index(wanted)
