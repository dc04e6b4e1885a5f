"""A chain of casts gives the same result, shortened or not, on its types' boundary values."""

import itertools
import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import onnx
import pytest

from ort_bridge import dtypes
from ort_core.passes.cast_chains import HOLDERS
from tests.support.text_models import operators, optimised, parse, run

PLAIN = sorted({np.dtype(bool)} | dtypes.INTEGERS | dtypes.FLOATS | dtypes.HALVES, key=str)
CASTABLE = [
    dtype
    for dtype, name in dtypes.ONNX_NAMES.items()
    if f"tensor({name})" in onnx.defs.get_schema("Cast").inputs[0].types and name != "string"
]


def is_float(dtype):
    return "float" in dtype.name


def boundary_values(dtype):
    """Around each power of two at which some type ends, and halfway between neighbours."""
    powers = [0, 1, 2, 3, 4, 7, 8, 9, 11, 12, 15, 16, 24, 25, 31, 32, 53, 54, 63, 64]
    whole = [sign * (2**n + step) for n in powers for step in (-1, 0, 1) for sign in (1, -1)]
    # Rounding these to float32 first puts them on a tie of a 16-bit float.
    whole += [2**30 + 2**22 + 1, 2**60 + 2**36 + 1, 65504, 65519, 65520]
    if dtype == np.bool_:
        return np.array([False, True])
    if not is_float(dtype):
        limits = ml_dtypes.iinfo(dtype)
        return np.array([n for n in whole if limits.min <= n <= limits.max], dtype)
    fractions = [-0.0, 0.1, 0.5, 1 / 3, 1.7, -1.7, 1 + 2**-11 + 2**-30, 1 + 2**-8 + 2**-30]
    extremes = [1e-8, 1e-12, 1e-40, 1e-300, 3.4e38, 1e300, math.inf, -math.inf, math.nan]
    with np.errstate(all="ignore"):
        return np.array([*map(float, whole), *fractions, *extremes]).astype(dtype)


def exact(array):
    return [Fraction(n) if math.isfinite(n) else str(n) for n in map(as_number, array)]


def as_number(item):
    return float(item) if is_float(item.dtype) else int(item)


def chains(first, types):
    """One model with each cast of its input, and each cast of those."""
    casts = [f"m{i} = Cast<to = {dtypes.CODES[dtype]}>(x)" for i, dtype in enumerate(types)]
    pairs = list(itertools.product(range(len(types)), repeat=2))
    casts += [f"y{i}_{j} = Cast<to = {dtypes.CODES[types[j]]}>(m{i})" for i, j in pairs]
    outputs = ", ".join(f"y{i}_{j}" for i, j in pairs)
    text = f"g ({dtypes.ONNX_NAMES[first]}[n] x) => ({outputs}) {{ {'  '.join(casts)} }}"
    return parse(text, onnx.defs.onnx_opset_version(), onnx.IR_VERSION)


def text_of(array):
    """Tells the zeros apart, and no NaN from another."""
    return str(array.astype(float).tolist() if is_float(array.dtype) else array.tolist())


def check_unchanged(first, types):
    model, feeds = chains(first, types), {"x": boundary_values(first)}
    plain, shortened = run(model, feeds, 0), run(model, feeds, 99)
    for pair, a, b in zip(itertools.product(types, repeat=2), plain, shortened, strict=True):
        assert (a.dtype, text_of(a)) == (b.dtype, text_of(b)), pair
    return shortened


def test_the_table_says_which_types_hold_which():
    for first, second in itertools.product(PLAIN, repeat=2):
        values = boundary_values(first)
        with np.errstate(all="ignore"):
            holds = exact(values.astype(second)) == exact(values)
        assert (second in HOLDERS[first]) == holds, (first, second)


def convert(values, dtype):
    """NumPy's cast, but rounding once: ml_dtypes reaches bfloat16 by way of float32."""
    if dtype != dtypes.BFLOAT16:
        return values.astype(dtype)
    rounded = []
    for number in map(as_number, values):
        if math.isfinite(number) and number:
            step = Fraction(2) ** max(math.frexp(number)[1] - 8, -133)
            number = math.copysign(round(Fraction(number) / step) * step, number)
        rounded.append(number)
    return np.array(rounded, float).astype(dtype)


def defined(values, target):
    """ONNX leaves open what a float becomes in an integer type that is too small for it."""
    if not is_float(values.dtype) or target.kind not in "iu":
        return np.ones(len(values), bool)
    limits = np.iinfo(target)
    return np.array([limits.min <= float(n) <= limits.max for n in values])


@pytest.mark.parametrize("first", PLAIN, ids=str)
def test_every_triple_of_plain_types_gives_what_numpy_does(first):
    values, results = boundary_values(first), check_unchanged(first, PLAIN)
    for (middle, last), actual in zip(itertools.product(PLAIN, repeat=2), results, strict=True):
        with np.errstate(all="ignore"):
            between = convert(values, middle)
            expected = convert(between, last)
        keep = defined(values, middle) & defined(between, last)
        assert text_of(actual[keep]) == text_of(expected[keep]), (middle, last)


@pytest.mark.full
@pytest.mark.parametrize("first", CASTABLE, ids=str)
def test_no_triple_of_any_types_is_changed(first):
    check_unchanged(first, CASTABLE)


@pytest.mark.parametrize(
    ("names", "count"),
    [
        ("float16 float float16", 0),
        ("int8 int16 int32 int64 float", 1),
        ("bool int64 float", 1),
        ("int32 int64 int8", 1),
        ("double float double", 2),
        ("int32 uint32 int64", 2),
        ("float int32 bool", 2),
        ("int32 double int8", 2),
        ("float string float", 2),
        ("float8e5m2 float8e5m2", 1),
    ],
)
def test_a_chain_is_as_short_as_is_safe(names, count):
    first, *others = names.split()
    codes = [getattr(onnx.TensorProto, name.upper()) for name in others]
    casts = "  ".join(f"v{i + 1} = Cast<to = {code}>(v{i})" for i, code in enumerate(codes))
    graph = optimised(parse(f"g ({first}[n] v0) => (v{len(codes)}) {{ {casts} }}"))
    assert operators(graph) == ["Cast"] * count
