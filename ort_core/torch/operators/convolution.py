"""Convolution and its gradients."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ort_bridge.graph import Value
from ort_core.torch.builder import Builder, Declined, Size
from ort_core.torch.operators.common import FLOAT
from ort_core.torch.operators.images import (
    are_constant,
    first,
    fixed,
    last,
    require_floats,
    stored_last,
)
from ort_core.torch.translation import translation

_THIN = 8
"""So few channels are better taken a row of the window at a time, as the standard Conv does."""


class _Layer:
    """Its inputs and outputs are those of a plain convolution, which a transposed one swaps."""

    def __init__(
        self,
        b: Builder,
        w: Value,
        strides: Sequence[Size],
        pads: Sequence[Size],
        dilations: Sequence[Size],
        transposed: bool,
        extra: Sequence[Size],
        groups: Size,
    ) -> None:
        self.b, self.w, self.rank = b, w, len(b.shape(w))
        count = self.rank - 2
        if transposed and count == 3:
            raise Declined("transposed over volumes, it rounds further than PyTorch's tests allow")
        self.window: dict[str, Any] = {
            "kernel_shape": fixed(b.shape(w)[2:]),
            "strides": fixed(strides, count),
            "dilations": fixed(dilations, count),
            "pads": fixed(pads, count) * 2,
            "group": fixed([groups])[0],
        }
        self.extra = fixed(extra, count)
        if any(more >= step for more, step in zip(self.extra, self.window["strides"], strict=True)):
            raise Declined("its output_padding is not less than its stride")

    def forward(self, x: Value, bias: Value | None = None) -> Value:
        b, channels = self.b, self.b.shape(self.w)[1]
        is_thin = self.window["group"] == 1 and isinstance(channels, int) and channels <= _THIN
        if is_thin or are_constant(b, self.w, bias):
            return stored_last(b, b("Conv", x, self.w, bias, **self.window), self.rank)
        return first(b, self._fused("ChannelsLastConv", last(b, x), self.w, bias), self.rank)

    def backward(self, y: Value, shape: Sequence[Size], bias: Value | None = None) -> Value:
        b = self.b
        inputs = last(b, y), self.w, b.sizes(shape[2:]), bias
        return first(b, self._fused("ChannelsLastConvTranspose", *inputs), self.rank)

    def weight_gradient(self, x: Value, y: Value) -> Value:
        return self._fused("ConvWeightGrad", last(self.b, x), last(self.b, y))

    def _fused(self, op_type: str, *inputs: Value | None) -> Value:
        result: Value = self.b.fused(op_type, inputs, [FLOAT], **self.window)[0]
        return result


@translation("aten.convolution.default")
def convolution(
    b: Builder,
    x: Value,
    w: Value,
    bias: Value | None,
    strides: Sequence[Size],
    pads: Sequence[Size],
    dilations: Sequence[Size],
    transposed: bool,
    extra: Sequence[Size],
    groups: Size,
) -> Value:
    require_floats(b, x, w, bias)
    layer = _Layer(b, w, strides, pads, dilations, transposed, extra if transposed else [0], groups)
    if not transposed:
        return layer.forward(x, bias)
    if not are_constant(b, w, bias):
        return layer.backward(x, b.result.shape, bias)
    y = b("ConvTranspose", x, w, bias, output_padding=layer.extra, **layer.window)
    return stored_last(b, y, layer.rank)


@translation("aten.convolution_backward.default")
def convolution_backward(
    b: Builder,
    dy: Value,
    x: Value,
    w: Value,
    bias_sizes: Any,
    strides: Sequence[Size],
    pads: Sequence[Size],
    dilations: Sequence[Size],
    transposed: bool,
    extra: Sequence[Size],
    groups: Size,
    output_mask: Any,
) -> list[Value | None]:
    require_floats(b, dy, x, w)
    layer = _Layer(b, w, strides, pads, dilations, transposed, extra if transposed else [0], groups)
    # The input's gradient comes last, so that it can take the memory which the input leaves.
    dbias = b("ReduceSum", last(b, dy), axes=[*range(layer.rank - 1)], keepdims=0)
    dw = layer.weight_gradient(dy, x) if transposed else layer.weight_gradient(x, dy)
    return [layer.forward(dy) if transposed else layer.backward(dy, b.shape(x)), dw, dbias]
