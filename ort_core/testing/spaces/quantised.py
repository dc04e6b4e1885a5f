"""Operators on quantised tensors. Scales are powers of two, so that each result is exact."""

from __future__ import annotations

import math
from collections.abc import Sequence

import ml_dtypes
import numpy as np

from ort_bridge.dtypes import CODES, HALVES, Array
from ort_core.testing.spaces.draw import Draw, Role, space
from ort_core.testing.spaces.products import product_shapes
from ort_core.testing.spaces.values import is_integer, limits
from ort_core.testing.spaces.windows import convolution_shapes


def _scale(d: Draw, shape: Sequence[int], exponent: int = -3) -> Array:
    return d.add(2.0 ** (exponent + d.generator().integers(-1, 2, shape)), Role.PARAMETER)


def _zero_point(d: Draw, index: int, shape: Sequence[int], name: str) -> None:
    dtype = d.dtype(index)
    if not is_integer(dtype) or dtype == np.int32:  # ONNX allows these no offset
        d.add(np.zeros(shape), Role.PARAMETER)
        return
    low, high = limits(dtype)
    spread = (high - low) // 8 + 1 if d.pick(f"{name} is offset", name != "w", True, False) else 0
    offsets = d.generator().integers(-spread, spread + 1, shape)
    d.add(((low + high + 1) // 2 + offsets).clip(low, high), Role.PARAMETER)


@space("DequantizeLinear QuantizeLinear")
def linear(d: Draw) -> None:
    shape = d.shape(least=1, product=5000)
    kinds = ["axis"] * 2 * d.has("axis") + ["blocks"] * d.has("block_size")
    kind = d.pick("scale for each", "tensor", "tensor", *kinds)
    axis = d.axis(len(shape), usual=1, default=1) if kind != "tensor" else 0
    scales = [shape[axis]] if kind == "axis" else []
    if kind == "blocks":
        block = d.option("block_size", 32, 2, 5)
        scales = [*shape[:axis], math.ceil(shape[axis] / block), *shape[axis + 1 :]]
    quantises = d.operator == "QuantizeLinear"
    d.values("wide ties ties" if quantises else "wide wide extreme")
    # ONNX divides in the scale's type, its reference in the wider. These data fit both.
    narrow = d.dtype(1) if quantises and d.dtype(1) in HALVES else None
    d.data(shape, lambda x: np.asarray(x, narrow), factors=1 if d.dtype().itemsize < 4 else 2)
    # At a scale of 1 or 2, halves are ties. At the smallest, most values saturate.
    _scale(d, scales, 1 if is_integer(d.dtype(1)) else d.pick("exponent", -3, 0, 0, -6))
    stored = d.dtype(2)
    if d.pick("zero point", True, True, False) or (
        quantises and stored != np.uint8 and not d.has("output_dtype")
    ):
        _zero_point(d, 2, scales, "x")
    elif quantises and stored != np.uint8:
        d.give("output_dtype", CODES[stored])
    if not quantises and d.dtype(1) == ml_dtypes.float8_e8m0fnu:
        d.give("output_dtype", CODES[np.dtype(np.float32)])


def _operand(d: Draw, shape: Sequence[int], role: Role, index: int) -> None:
    dtype = d.dtype(index)
    low, high = limits(dtype) if is_integer(dtype) else (-4, 4)
    d.add(d.generator().integers(low, high + 1, shape), role)


def _shapes(d: Draw) -> tuple[list[int], list[int], int, list[int]]:
    """Of both operands; the length of the sums; the shape of the second's zero point."""
    if "Conv" in d.operator:
        first, second, _ = convolution_shapes(d)
        terms, channels = math.prod(second[1:]), second[:1]
    else:
        first, second, terms = product_shapes(d)
        channels = second[1:] if len(second) == 2 else []
    return first, second, terms, channels if d.flag("for each channel") else []


@space("ConvInteger MatMulInteger")
def integer_product(d: Draw) -> None:
    first, second, _, channels = _shapes(d)
    _operand(d, first, Role.DATA, 0)
    _operand(d, second, Role.WEIGHT, 1)
    _zero_point(d, 2, [], "x") if d.pick("x has a zero point", True, True, False) else d.skip()
    if d.pick("w has a zero point", True, True, False):
        _zero_point(d, 3, channels, "w")


@space("QLinearConv QLinearMatMul")
def requantised_product(d: Draw) -> None:
    first, second, terms, channels = _shapes(d)
    _operand(d, first, Role.DATA, 0)
    _scale(d, [], -4)
    _zero_point(d, 2, [], "x")
    _operand(d, second, Role.WEIGHT, 3)
    _scale(d, channels, -6)
    _zero_point(d, 5, channels, "w")
    # The sums spread over about 5,000 times the root of their length, and a few should saturate.
    narrow = sum(not is_integer(d.dtype(index)) for index in (0, 3))
    _scale(d, [], round(math.log(max(terms, 1), 4)) - 3 - 5 * narrow)
    _zero_point(d, 7, [], "y")
    if d.has("B") and d.pick("bias", True, False):
        d.add(d.generator().integers(-40_000, 40_000, second[0]), Role.WEIGHT)


@space("DynamicQuantizeLinear")
def dynamic(d: Draw) -> None:
    """The range is 255 sixteenths, so that the scale is exact."""
    shape = d.shape(least=1)
    shape[-1] += math.prod(shape) == 1
    low = d.pick("lowest step", -100, 0, -255, -1)
    steps = d.generator().integers(4 * low + 4, 4 * (low + 255), shape) / 4
    # The range takes in zero, even where the data do not.
    steps.flat[:2] = low or 1, low + 255 or -1
    d.add(steps / 16)
    d.outputs = 3
