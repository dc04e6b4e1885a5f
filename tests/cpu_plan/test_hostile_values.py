"""Steps given shapes and numbers at random: each run gives NumPy's answer or a typed error."""

import numpy as np
import pytest

from ort_core.errors import InvalidArgument, OutOfMemory
from tests.support.native_steps import Operator, assert_same, random_shape, sample

NUMBERS = [0, 0, 0, 1, 1, 1, 2, 2, 3, -1, -1, -2, 7, 2**46, -(2**46), 2**63 - 1, -(2**63)]
# A letter for each input: x is data, i integers, s scales, and - is left out.
CASES = [
    *[(name, "xi", {}) for name in ("Reshape", "Squeeze", "Unsqueeze", "Expand", "Tile", "Trilu")],
    *[(name, "xi", {}) for name in ("Gather", "GatherElements", "GatherND", "CumSum", "ReduceMax")],
    *[("Pad", "xi-i", {"mode": mode}) for mode in ("constant", "reflect", "wrap")],
    *[("Pad", "xi", {"mode": mode}) for mode in ("constant", "edge")],
    *[("Resize", "x--i", {"mode": mode, "antialias": 1}) for mode in ("nearest", "cubic")],
    ("Resize", "x--i", {"mode": "linear", "keep_aspect_ratio_policy": "not_larger"}),
    ("Resize", "x-s", {"mode": "linear", "antialias": 1}),
    ("GatherND", "xi", {"batch_dims": 1}),
    ("ScatterND", "xix", {}),
    ("ScatterElements", "xix", {"reduction": "max"}),
    ("Slice", "xiiii", {}),
    ("Split", "xi", {"outputs": 2}),
    ("TopK", "xi", {"outputs": 2}),
    ("Concat", "xxx", {"axis": -1}),
    ("Range", "iii", {}),
    ("ConstantOfShape", "i", {}),
    ("DepthToSpace", "x", {"blocksize": 2**31}),
    ("SpaceToDepth", "x", {"blocksize": 2}),
    ("NonMaxSuppression", "xxi", {}),
]


def draw(rng, letter, length):
    if letter == "x":
        shape = random_shape(rng, (0, 1, 1, 2, 2, 3, 4), (0, 1, 1, 2, 2, 4))
        is_vast = 0 in shape and rng.random() < 0.2
        return np.empty((2**46, 0), np.float32) if is_vast else sample(rng, shape)
    shape = (length,) if rng.random() < 0.7 else random_shape(rng, sizes=(0, 1, 2))
    if letter == "s":
        return rng.choice(np.float32([1, 1, 2, 0.5, 0.26, 0, 1e-30, 1e30, np.nan]), shape)
    return None if letter == "-" else np.asarray(rng.choice(NUMBERS, shape))


@pytest.mark.parametrize(("op_type", "letters", "attributes"), CASES)
def test_a_step_answers_or_refuses(op_type, letters, attributes):
    rng, operator = np.random.default_rng(0), Operator(op_type, **attributes)
    for _ in range(300):
        length = rng.choice([0, 1, 1, 1, 2, 2, 4])
        inputs = [draw(rng, letter, length) for letter in letters]
        try:
            outputs = operator.run(*inputs)
        except (InvalidArgument, OutOfMemory) as error:
            assert f"'tested' ({op_type})" in str(error)
            continue
        if not outputs[0].size:
            continue  # NumPy would need memory for the indices of a vast, empty tensor
        try:
            expected = operator.expected(*inputs)
        except InvalidArgument:
            continue  # a step may accept a list that has spare axes
        for actual, wanted in zip(outputs, expected, strict=True):
            assert_same(actual, wanted, 1e-5)
