"""The geometry of a window that slides over a tensor of shape [batch, channels, *spatial]."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ort_bridge.dtypes import Array
from ort_provider_cpu.operators.common import (
    Ints,
    ceil_div,
    check_choice,
    check_size,
    on_axis,
    subscript,
)
from ort_provider_cpu.operators.slicing import pad

AUTO_PADS = ("NOTSET", "", "VALID", "SAME_UPPER", "SAME_LOWER")


def per_axis(name: str, values: Ints | None, count: int, least: int) -> list[int]:
    """An attribute with `count` values, each `least` by default and never below it."""
    if not values:
        return [least] * count
    if len(values) != count or min(values) < least:
        raise ValueError(f"{name} must hold {count} values of at least {least}, but is {values}")
    return list(values)


def split_padding(total: int, auto_pad: str) -> tuple[int, int]:
    """Padding before and after. An odd element goes after only for SAME_UPPER."""
    half = total // 2
    return (half, total - half) if auto_pad == "SAME_UPPER" else (total - half, half)


@dataclass(frozen=True)
class Slide:
    """How the window moves along one axis."""

    size: int
    taps: int
    stride: int
    dilation: int
    before: int
    after: int
    steps: int

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def reach(self) -> int:
        """How much of the padded axis the windows cover."""
        return max(self.steps - 1, 0) * self.stride + self.span

    def tap(self, index: int) -> slice:
        """Where in the padded axis one tap falls, at each step."""
        first = index * self.dilation
        return slice(first, first + self.steps * self.stride, self.stride)

    def positions(self) -> Array:
        """[steps, taps] coordinates in the axis before it was padded."""
        check_size([self.steps, self.taps], np.int64)
        starts = np.arange(self.steps) * self.stride - self.before
        return starts[:, None] + np.arange(self.taps) * self.dilation


class Window:
    """A kernel's placement on an input, from the attributes that Conv and the pools share."""

    def __init__(
        self,
        spatial: Ints,
        kernel_shape: Ints,
        *,
        auto_pad: str = "NOTSET",
        pads: Ints | None = None,
        strides: Ints | None = None,
        dilations: Ints | None = None,
        ceil_mode: int = 0,
        pooling: bool = False,
    ) -> None:
        """A pool's window may be larger than its padded input, as in onnxruntime."""
        rank = len(spatial)
        if not rank or len(kernel_shape) != rank:
            raise ValueError(
                f"a kernel of shape {list(kernel_shape)} does not suit an input "
                f"whose dimensions after batch and channels are {list(spatial)}"
            )
        check_choice("auto_pad", auto_pad, AUTO_PADS)
        self.kernel = per_axis("kernel_shape", kernel_shape, rank, 1)
        pads = per_axis("pads", None if auto_pad == "VALID" else pads, 2 * rank, 0)
        strides = per_axis("strides", strides, rank, 1)
        dilations = per_axis("dilations", dilations, rank, 1)
        self.slides: list[Slide] = []
        for axis, size in enumerate(spatial):
            taps, stride, dilation = self.kernel[axis], strides[axis], dilations[axis]
            span = (taps - 1) * dilation + 1
            before, after = pads[axis], pads[axis + rank]
            if auto_pad.startswith("SAME"):
                steps = ceil_div(size, stride)
                needed = max((steps - 1) * stride + span - size, 0)
                before, after = split_padding(needed, auto_pad)
            elif ceil_mode:  # but no window starts in the padding at the end
                steps = ceil_div(size + before + after - span, stride) + 1
                steps -= (steps - 1) * stride >= size + before
            else:
                room = size + before + after - span
                steps = (ceil_div(room, stride) if pooling and room < 0 else room // stride) + 1
            if steps < (1 if size and not pooling else 0):
                raise ValueError(
                    f"a window of {span} does not fit a dimension of {size}, "
                    f"padded by {before} and {after}"
                )
            self.slides.append(Slide(size, taps, stride, dilation, before, after, steps))
        self.output = [slide.steps for slide in self.slides]

    def pad(self, x: Array, fill: Any = 0) -> Array:
        """Just the part of the padded input that the windows cover."""
        before = [slide.before for slide in self.slides]
        after = [slide.reach - slide.size - slide.before for slide in self.slides]
        if not any(before + after):
            return x
        return pad(x, before + after, np.array(fill, x.dtype), range(2, x.ndim))

    def view(self, x: Array, fill: Any = 0) -> Array:
        """Every window, as a view of shape [batch, channels, *output, *kernel]."""
        spans = tuple(slide.span for slide in self.slides)
        axes: Any = tuple(range(2, x.ndim))
        windows = sliding_window_view(self.pad(x, fill), spans, axes)
        steps = [slide.tap(0) for slide in self.slides]
        taps = [slice(None, None, slide.dilation) for slide in self.slides]
        return windows[subscript(..., *steps, *taps)]

    def reduce(self, ufunc: np.ufunc, x: Array, fill: Any) -> Array:
        """Combine each window's elements, one axis at a time."""
        x = self.pad(x, fill)
        for axis, slide in enumerate(self.slides, start=2):
            if slide.taps > slide.steps:
                windows = sliding_window_view(x, slide.span, axis)[on_axis(axis, slide.tap(0))]
                x = ufunc.reduce(windows[..., :: slide.dilation], -1)
            else:  # NumPy is slow to reduce a short axis, and quick to combine whole slices
                total = x[on_axis(axis, slide.tap(0))].copy()
                for index in range(1, slide.taps):
                    ufunc(total, x[on_axis(axis, slide.tap(index))], out=total)
                x = total
        return x

    def overlap_add(self, columns: Array) -> Array:
        """The adjoint of `view`: sum [batch, channels, *kernel, *output] into an input's shape."""
        extents = [max(slide.reach, slide.before + slide.size) for slide in self.slides]
        padded = np.zeros(check_size([*columns.shape[:2], *extents], columns.dtype), columns.dtype)
        for tap, places in self._taps() if math.prod(columns.shape) else ():
            padded[subscript(..., *places)] += columns[subscript(slice(None), slice(None), *tap)]
        return padded[subscript(..., *[slice(s.before, s.before + s.size) for s in self.slides])]

    def _taps(self) -> Iterator[tuple[tuple[int, ...], list[slice]]]:
        for tap in product(*map(range, self.kernel)):
            yield tap, [slide.tap(index) for slide, index in zip(self.slides, tap, strict=True)]
