"""Profiles widen to cover what was seen, and keep the relations between sizes."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

pytestmark = pytest.mark.full
SIZES = st.tuples(st.integers(0, 999), st.integers(-1, 999))


@settings(derandomize=True, deadline=None, database=None)
@given(st.lists(SIZES, min_size=2, max_size=8))
def test_the_roomiest_profile_covers_all_that_came_before_and_at_most_doubles(history):
    from ort_provider_tensorrt.profiles import widenings

    profile = None
    for count, sizes in enumerate(history, 1):
        profile = widenings(profile, [sizes])[0]
        ((least, best, greatest),) = profile
        assert best == sizes
        for axis, column in enumerate(zip(*history[:count], strict=True)):
            assert min(*column, 0) <= least[axis] <= min(column)
            assert max(column) <= greatest[axis] <= max(2 * max(column), max(column))


def test_a_decoders_mask_stays_one_longer_than_its_cache():
    from ort_provider_tensorrt.profiles import covers, widenings

    profile, engines = None, 0
    for step in range(1000):
        seen = [(1, step), (1, step + 1)]
        if profile is None or not covers(profile, seen):
            profile, engines = widenings(profile, seen)[0], engines + 1
            past, mask = profile
            assert [sizes[1] + 1 for sizes in past] == [sizes[1] for sizes in mask]
    assert engines <= 11
