"""The comparison that the node suite and the conformance kit rely on notices every kind of miss."""

import numpy as np
import pytest
from ml_dtypes import bfloat16, float8_e4m3fn, int4

from ort_core.testing.compare import assert_matches, difference

f32 = np.float32


@pytest.mark.parametrize(
    ("actual", "expected", "words"),
    [
        (f32([1, 2.1]), f32([1, 2]), "1 of 2 elements; at [1]"),
        (f32([np.nan]), f32([0]), "it is nan"),
        (f32([np.inf]), f32([-np.inf]), "should be -inf"),
        (np.float64([1]), f32([1]), "tensor(double)"),
        (f32([1]), f32(1), "should be tensor(float) of shape []"),
        (np.int64([2**53 + 1]), np.int64([2**53]), "9007199254740993"),
        (np.array([1], int4), np.array([2], int4), "should be 2"),
        (np.array([1], float8_e4m3fn), np.array([1.125], float8_e4m3fn), "1.125"),
        (np.array([1], bfloat16), np.array([1.05], bfloat16), "differs"),
        (np.array("a", object), np.array("b", object), "'b'"),
        ([f32(1)], [f32(1), f32(2)], "a sequence of 2"),
        ([[f32(1)]], [[f32(2)]], "output[0][0]"),
        (None, f32(1), "empty optional"),
        ({"a": 1.0}, {"b": 1.0}, "keys"),
        ({"a": 1.0}, {"a": 2.0}, "output['a']"),
    ],
)
def test_a_miss_is_described(actual, expected, words):
    assert words in difference(actual, expected)
    with pytest.raises(AssertionError):
        assert_matches(actual, expected)


def test_rounding_nan_and_infinity_match():
    assert difference(f32([1.0005, np.nan, np.inf]), f32([1, np.nan, np.inf])) is None
    assert difference([None, {1: 0.5}], [None, {1: 0.5}]) is None
