"""Tells a leak, which grows with every repetition, from a cache, which stops growing."""

from __future__ import annotations

import contextlib
import gc
import sys
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ort_bridge.host.runtime import Runtime
from ort_core._system.meters import heap_bytes, open_files, thread_count

_ROUNDS = 4
_REPEATS = 8
_SMALLEST_ALLOCATION = 16


class _Meter(NamedTuple):
    what: str
    measure: Callable[[], int]
    least: int = 1
    """That one call could leak."""


def _python_objects() -> int:
    """Without the names in CPython's cache of attributes, which takes hundreds of calls to fill."""
    getattr(sys, "_clear_internal_caches" if sys.version_info >= (3, 13) else "_clear_type_cache")()
    return sys.getallocatedblocks()


@contextlib.contextmanager
def _older_objects_set_aside() -> Iterator[None]:
    """Collections are then quick, and no older garbage goes in them, which would hide growth."""
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


def _growth(
    meters: Sequence[_Meter], action: Callable[[], object], times: int
) -> dict[_Meter, int]:
    """For one call, by each meter that shows any. An array adds no objects as it is filled."""
    growth = array("q", [0] * len(meters))

    def read() -> None:
        gc.collect()
        for index, meter in enumerate(meters):
            growth[index] = meter.measure() - growth[index]

    read()
    for _ in range(times):
        action()
    read()
    totals = zip(meters, growth, strict=True)
    return {meter: total // times for meter, total in totals if total >= times * meter.least}


def find_leak(action: Callable[[], object], runtime: Runtime | None = None) -> str | None:
    """What each call of `action` leaves behind, such as "4096 bytes of heap"; or None."""
    suspects = [
        _Meter("host values or allocations", lambda: runtime.usage().live_blocks if runtime else 0),
        _Meter("file descriptors", open_files),
        _Meter("threads", thread_count),
        _Meter("bytes of heap", heap_bytes, _SMALLEST_ALLOCATION),
        _Meter("Python objects", _python_objects),
    ]
    with _older_objects_set_aside():
        # Most actions are cleared by one of the two single calls.
        for repeats in (1, 1, *[_REPEATS] * _ROUNDS):
            growth = _growth(suspects, action, repeats)
            if not (suspects := list(growth)):
                return None
    return f"{growth[suspects[0]]} {suspects[0].what}"


def blocks_left(runtime: Runtime) -> int:
    """The values and allocations that are still held, after their session has gone."""
    if runtime.usage().live_blocks:
        gc.collect()
    return runtime.usage().live_blocks
