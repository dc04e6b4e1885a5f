"""Batch and group normalisation, and their gradients."""

from __future__ import annotations

from typing import Any

import numpy as np

from ort_bridge.graph import Value
from ort_core.torch.builder import Builder, Size
from ort_core.torch.operators.common import FLOAT
from ort_core.torch.operators.images import (
    are_constant,
    first,
    fixed,
    is_last,
    last,
    require_floats,
    stored_last,
    wanted,
)
from ort_core.torch.translation import translation

Results = list[Any]


def _normalize(b: Builder, x: Value, *others: Value | None, **attributes: Any) -> Results:
    require_floats(b, x, *others)
    dtypes = [FLOAT, *wanted(b, [FLOAT] * 5)[1:]]
    y, *rest = b.fused("ChannelNormalization", [last(b, x), *others], dtypes, **attributes)
    if not attributes.get("training", 1):  # PyTorch may then save no statistics
        for index, result in enumerate(b.results[1:3]):
            rest[index] = b.constant([], FLOAT) if result and result.shape == (0,) else rest[index]
    return [first(b, y, len(b.shape(x))), *rest]


def _gradients(
    b: Builder, dy: Value, x: Value, *others: Value | None, **attributes: Any
) -> Results:
    require_floats(b, dy, x, *others[2:])
    inputs = [last(b, dy), last(b, x), *others]
    dx, *rest = b.fused("ChannelNormalizationGrad", inputs, wanted(b, [FLOAT] * 3), **attributes)
    return [dx and first(b, dx, len(b.shape(x))), *rest]


@translation("aten._native_batch_norm_legit_functional.default")
def batch_norm(
    b: Builder,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean: Value | None,
    variance: Value | None,
    training: bool,
    momentum: float,
    epsilon: float,
) -> Results:
    settings = {"epsilon": float(epsilon), "momentum": float(momentum), "training": int(training)}
    return _normalize(b, x, scale, bias, mean, variance, **settings)


@translation("aten._native_batch_norm_legit.no_stats")
def batch_norm_alone(
    b: Builder, x: Value, scale: Value | None, bias: Value | None, *settings: Any
) -> Results:
    return batch_norm(b, x, scale, bias, None, None, *settings)


@translation("aten._native_batch_norm_legit_no_training.default")
def batch_norm_in_evaluation(
    b: Builder,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    mean: Value,
    variance: Value,
    momentum: float,
    epsilon: float,
) -> Results:
    if any(b.results[1:]) or not are_constant(b, scale, bias, mean, variance):
        return batch_norm(b, x, scale, bias, mean, variance, False, momentum, epsilon)
    require_floats(b, x, scale, bias, mean, variance)
    scale = scale or b.constant(np.ones_like(mean.constant), FLOAT)
    bias = bias or b.constant(np.zeros_like(mean.constant), FLOAT)
    y = b("BatchNormalization", x, scale, bias, mean, variance, epsilon=float(epsilon))
    return [stored_last(b, y, len(b.shape(x))) if is_last(b, x) else y, None, None]


@translation("aten.native_batch_norm_backward.default")
def batch_norm_backward(
    b: Builder,
    dy: Value,
    x: Value,
    scale: Value | None,
    running_mean: Value | None,
    running_variance: Value | None,
    mean: Value | None,
    inverse: Value | None,
    training: bool,
    epsilon: float,
    output_mask: Any,
) -> Results:
    if not training:
        require_floats(b, running_mean, running_variance)
        deviation = b("Sqrt", b("Add", running_variance, b.cast(epsilon, FLOAT)))
        mean, inverse = running_mean, b("Reciprocal", deviation)
    return _gradients(b, dy, x, mean, inverse, scale, training=int(training))


@translation("aten.native_group_norm.default")
def group_norm(
    b: Builder,
    x: Value,
    scale: Value | None,
    bias: Value | None,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: Size,
    epsilon: float,
) -> Results:
    return _normalize(b, x, scale, bias, groups=fixed([groups])[0], epsilon=float(epsilon))


@translation("aten.native_group_norm_backward.default")
def group_norm_backward(
    b: Builder,
    dy: Value,
    x: Value,
    mean: Value,
    inverse: Value,
    scale: Value | None,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: Size,
    output_mask: Any,
) -> Results:
    return _gradients(b, dy, x, mean, inverse, scale, groups=fixed([groups])[0])
