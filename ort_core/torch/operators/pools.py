"""Pools with a window, and their gradients."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ort_bridge.graph import Value
from ort_core.torch.builder import INT64, Builder, Size
from ort_core.torch.operators.common import FLOAT
from ort_core.torch.operators.images import (
    first,
    fixed,
    is_last,
    last,
    require_floats,
    stored_last,
)
from ort_core.torch.translation import Translation, translation

Sizes = Sequence[Size]


def _window(count: int, kernel: Sizes, strides: Sizes, pads: Sizes, gaps: Sizes) -> dict[str, Any]:
    return {
        "kernel_shape": fixed(kernel, count),
        "strides": fixed(strides or kernel, count),
        "pads": fixed(pads, count) * 2,
        "dilations": fixed(gaps, count),
    }


def _for_each_rank(pattern: str) -> Callable[[Translation], Translation]:
    """The function gets the number of pooled axes, and tensors that have a batch."""

    def register(function: Translation) -> Translation:
        for count in 2, 3:
            translation(pattern.format(count))(functools.partial(_batched, function, count))
        return function

    return register


def _batched(function: Translation, count: int, b: Builder, x: Value, *arguments: Any) -> Any:
    require_floats(b, x)
    if len(b.shape(x)) == count + 2:
        return function(b, count, x, *arguments)
    given = [b.reshape(a, (1, *b.shape(a))) if isinstance(a, Value) else a for a in (x, *arguments)]
    made = function(b, count, *given)
    if isinstance(made, Value):
        return b("Squeeze", made, axes=[0])
    return [value and b("Squeeze", value, axes=[0]) for value in made]


def _standard(b: Builder, op_type: str, x: Value, **attributes: Any) -> Value:
    y = b(op_type, x, **attributes)
    return stored_last(b, y, len(b.shape(x))) if is_last(b, x) else y


@_for_each_rank("aten.max_pool{}d_with_indices.default")
def max_pool(
    b: Builder,
    count: int,
    x: Value,
    kernel: Sizes,
    strides: Sizes,
    pads: Sizes,
    gaps: Sizes,
    ceil: bool,
) -> list[Value | None]:
    window = _window(count, kernel, strides, pads, gaps) | {"ceil_mode": int(ceil)}
    if not b.results[1]:
        return [_standard(b, "MaxPool", x, **window), None]
    made = b.fused("MaxPoolWithPixels", [last(b, x)], [FLOAT, INT64], **window)
    return [first(b, value, count + 2) for value in made]


@_for_each_rank("aten.max_pool{}d_with_indices_backward.default")
def max_pool_backward(b: Builder, count: int, dy: Value, x: Value, *others: Any) -> Value:
    inputs = last(b, dy), last(b, others[-1]), b.sizes(b.shape(x)[2:])
    return first(b, b.fused("MaxPoolGrad", inputs, [FLOAT])[0], count + 2)


def _counts(
    b: Builder, window: dict[str, Any], sizes: Sizes, steps: Sizes, pads_count: bool
) -> Value:
    """How many elements each window averages, as [*steps, 1]."""
    total = b.constant(1)
    for axis, (size, count) in enumerate(zip(sizes, steps, strict=True)):
        kernel, stride, pad = (window[key][axis] for key in ("kernel_shape", "strides", "pads"))
        bounds = (-pad, count * stride - pad, stride)
        starts = b("Range", *(b.cast(bound, INT64) for bound in bounds))
        ends = b(
            "Min", b("Add", starts, b.constant(kernel)), b.cast(size + pad * pads_count, INT64)
        )
        lengths = b("Sub", ends, starts if pads_count else b("Max", starts, b.constant(0)))
        total = b("Mul", total, b("Reshape", lengths, shape=[-1] + [1] * (len(sizes) - axis)))
    return b.cast(total, FLOAT)


@_for_each_rank("aten.avg_pool{}d.default")
def average_pool(
    b: Builder,
    count: int,
    x: Value,
    kernel: Sizes,
    strides: Sizes,
    pads: Sizes,
    ceil: bool,
    pads_count: bool,
    divisor: Size | None,
) -> Value:
    window = _window(count, kernel, strides, pads, [1])
    settings = {"ceil_mode": int(ceil), "count_include_pad": int(pads_count)}
    y = _standard(b, "AveragePool", x, **window, **settings)
    if divisor is None:
        return y
    counts = _counts(b, window, b.shape(x)[2:], b.result.shape[-count:], pads_count)
    factors = b("Div", counts, b.cast(divisor, FLOAT))
    return first(b, b("Mul", b.transpose(y, [0, *range(2, count + 2), 1]), factors), count + 2)


@_for_each_rank("aten.avg_pool{}d_backward.default")
def average_pool_backward(
    b: Builder,
    count: int,
    dy: Value,
    x: Value,
    kernel: Sizes,
    strides: Sizes,
    pads: Sizes,
    ceil: bool,
    pads_count: bool,
    divisor: Size | None,
) -> Value:
    """A transposed convolution of each channel with a box."""
    window, shape, gradient = _window(count, kernel, strides, pads, [1]), b.shape(x), last(b, dy)
    if divisor is None and not ceil and (pads_count or not any(window["pads"])):
        divisor = math.prod(window["kernel_shape"])
    elif divisor is None:
        counts = _counts(b, window, shape[2:], b.shape(dy)[2:], pads_count)
        gradient, divisor = b("Div", gradient, counts), 1
    channels, divisor = fixed([shape[1], divisor])
    box = b.constant(np.full((channels, 1, *window["kernel_shape"]), 1 / divisor), FLOAT)
    inputs = gradient, box, b.sizes(shape[2:])
    (dx,) = b.fused("ChannelsLastConvTranspose", inputs, [FLOAT], group=channels, **window)
    return first(b, dx, count + 2)
