"""Resize and Upsample. Every mode is separable, so the axes are resampled one at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ort_bridge.dtypes import FLOATS, INTEGERS, Array
from ort_provider_cpu.operators.common import (
    Ints,
    along,
    check_choice,
    check_shape,
    check_size,
    on_axis,
    to_axes,
    to_ints,
)
from ort_provider_cpu.operators.registry import kernel

_ROUNDINGS: dict[str, Any] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


def linear_weight(distance: Array) -> Array:
    return np.asarray(np.maximum(1 - np.abs(distance), 0))


def cubic_weight(distance: Array, a: float = -0.75) -> Array:
    """Keys' cubic convolution kernel."""
    d = np.minimum(np.abs(distance), 2)
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (d - 1) * (d - 2) ** 2)


@dataclass(frozen=True)
class _Axis:
    index: int
    old: int
    new: int
    scale: float
    start: float
    end: float

    def sources(self, transformation: str, dtype: type[np.floating[Any]]) -> Any:
        """Where in the input each output element lies."""
        x = np.arange(self.new, dtype=dtype)
        last = self.old - 1
        match transformation:
            case "asymmetric":
                return x / self.scale
            case "tf_half_pixel_for_nn":
                return (x + 0.5) / self.scale
            case "pytorch_half_pixel" | "align_corners" if self.new == 1:
                return x
            case "half_pixel" | "pytorch_half_pixel":
                return (x + 0.5) / self.scale - 0.5
            case "half_pixel_symmetric":
                offset = (self.old - self.new / self.scale) / 2
                return offset + (x + 0.5) / self.scale - 0.5
            case "align_corners":
                return x * last / (self.new - 1)
            case "tf_crop_and_resize" if self.new == 1:
                return x + (self.start + self.end) / 2 * last
            case "tf_crop_and_resize":
                return self.start * last + x * (self.end - self.start) * last / (self.new - 1)
        raise ValueError(f"coordinate_transformation_mode {transformation!r} is not defined")


def _targets(
    old: Ints, scales: Array | None, sizes: Array | None, policy: str
) -> tuple[list[int], list[float]]:
    """The new size and the scale of each axis."""
    check_choice("keep_aspect_ratio_policy", policy, ("stretch", "not_larger", "not_smaller"))
    if scales is not None and scales.size and (sizes is None or not sizes.size):
        check_shape("scales", scales, [len(old)])
        if not ((scales > 0) & np.isfinite(scales)).all():
            raise ValueError(f"scales must be positive, but are {scales.tolist()}")
        # In float32, 10 * 0.7 is the 7 that was meant.
        products = np.array(old, np.float32) * scales.astype(np.float32)
        new = [n if s == 1 else int(p) for n, s, p in zip(old, scales, products, strict=True)]
        return new, scales.tolist()
    if sizes is None or (scales is not None and scales.size):
        raise ValueError("exactly one of scales and sizes must be given")
    check_shape("sizes", sizes, [len(old)])
    new = to_ints(sizes)
    ratios = [after / before if before else 1.0 for after, before in zip(new, old, strict=True)]
    if policy == "stretch":
        return new, ratios
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [math.floor(ratio * size + 0.5) for size in old], [ratio] * len(old)


def _interpolate(x: Array, axis: int, places: Array, weights: Array) -> Array:
    """Each output is the weighted sum of the inputs at one row of `places`."""
    weights = weights.astype(x.real.dtype)
    total = x.take(places[:, 0], axis, mode="clip") * along(weights[:, 0], axis, x.ndim)
    for tap in range(1, places.shape[1]):
        total += x.take(places[:, tap], axis, mode="clip") * along(weights[:, tap], axis, x.ndim)
    return np.asarray(total)


@kernel("Resize", since=11)
def resize(
    x: Array,
    roi: Array | None = None,
    scales: Array | None = None,
    sizes: Array | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Ints = (),
    keep_aspect_ratio_policy: str = "stretch",
) -> Array:
    check_choice("mode", mode, ("nearest", "linear", "cubic"))
    check_choice("nearest_mode", nearest_mode, _ROUNDINGS)
    axes = to_axes(axes or range(x.ndim), x.ndim)
    old = [x.shape[axis] for axis in axes]
    new, ratios = _targets(old, scales, sizes, keep_aspect_ratio_policy)
    cropping = coordinate_transformation_mode == "tf_crop_and_resize"
    if not cropping or roi is None or not roi.size:
        roi = np.repeat([0.0, 1.0], len(axes))
    check_shape("roi", roi, [2 * len(axes)])
    plans = list(map(_Axis, axes, old, new, ratios, *roi.astype(float).reshape(2, -1).tolist()))
    changed = dict(zip(axes, new, strict=True))
    shape = check_size((changed.get(axis, size) for axis, size in enumerate(x.shape)), x.dtype)
    if 0 in shape:
        return np.empty(shape, x.dtype)

    y = x
    if mode != "nearest" and x.dtype not in FLOATS and x.dtype.kind != "c":
        y = x.astype(np.float32 if x.itemsize <= 2 else np.float64)
    outside = []
    # Shrinking first keeps every intermediate result small.
    for axis in sorted(plans, key=lambda plan: (plan.scale >= 1, -plan.index)):
        if (axis.new, axis.scale, axis.start, axis.end) == (axis.old, 1, 0, 1):
            continue
        # Which neighbour is nearest turns on rounding, and other runtimes round in float32.
        precision = np.float32 if mode == "nearest" else np.float64
        sources = axis.sources(coordinate_transformation_mode, precision)
        if cropping:
            outside.append(on_axis(axis.index, (sources < 0) | (sources > axis.old - 1)))
        sources = np.clip(sources, -axis.old - 2, 2 * axis.old + 2)
        if mode == "nearest":
            y = y.take(_ROUNDINGS[nearest_mode](sources).astype(np.intp), axis.index, mode="clip")
            continue
        squeeze = min(axis.scale, 1) if antialias else 1
        radius = math.ceil((1 if mode == "linear" else 2) / squeeze)
        places = np.floor(sources).astype(np.intp)[:, None] + np.arange(1 - radius, 1 + radius)
        distance = (places - sources[:, None]) * squeeze
        weights = (
            linear_weight(distance) if mode == "linear" else cubic_weight(distance, cubic_coeff_a)
        )
        if exclude_outside:
            weights *= (places >= 0) & (places < axis.old)
        y = _interpolate(y, axis.index, places, weights / weights.sum(1, keepdims=True))
    for region in outside:
        y[region] = extrapolation_value
    return narrow(y, x.dtype)


def narrow(y: Array, dtype: np.dtype[Any]) -> Array:
    """Interpolated values, back in the input's type."""
    if dtype in INTEGERS and y.dtype != dtype:
        y = np.clip(np.rint(y), np.iinfo(dtype).min, np.iinfo(dtype).max)
    return y.astype(dtype, copy=False)


@kernel("Resize", since=10, until=10)
@kernel("Upsample", since=7)
def upsample(
    x: Array,
    scales_input: Array | None = None,
    *,
    scales: Sequence[float] = (),
    mode: str = "nearest",
) -> Array:
    """These versions leave the geometry unstated; this is the one that onnxruntime gave them."""
    factors = np.array(scales, np.float32) if scales_input is None else scales_input
    check_shape("scales", factors, [x.ndim])
    options: Any = {
        "mode": "linear" if mode == "bilinear" else mode,
        "coordinate_transformation_mode": "asymmetric",
    }
    if mode == "nearest" and (factors < 1).any():
        x = resize(x, None, np.minimum(factors, 1), nearest_mode="ceil", **options)
        factors = np.maximum(factors, 1)
    return resize(x, None, factors, nearest_mode="floor", **options)
