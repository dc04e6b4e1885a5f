"""What counts as a leak of Python objects."""

import collections
import gc

import pytest

from ort_core.testing.leaks import find_leak


def litter(count):
    """Makes garbage that only a collection frees."""
    for _ in range(count):
        cycle = []
        cycle.append(cycle)


@pytest.fixture(autouse=True)
def older_garbage():
    gc.disable()
    litter(10_000)
    yield
    gc.enable()


@pytest.mark.parametrize("garbage", [0, 50])
def test_one_object_a_call_is_found_among_garbage(garbage):
    chain = [None]

    def action():
        litter(garbage)
        chain[0] = (chain[0],)

    assert find_leak(action) == "1 Python objects"


def test_garbage_and_a_bounded_cache_are_none():
    latest = collections.deque(maxlen=20)
    assert find_leak(lambda: (litter(50), latest.append(object()))) is None
