"""Adaptive pools and interpolation, which multiply each axis by a band matrix."""

from __future__ import annotations

from collections.abc import Sequence

from ort_bridge.graph import Value
from ort_core.torch.builder import INT64, Builder, Declined, Size
from ort_core.torch.operators.common import FLOAT
from ort_core.torch.operators.images import fixed, require_floats
from ort_core.torch.tensors import inverse
from ort_core.torch.translation import translation

_LARGEST_MATRIX = 1 << 22


@translation("ort.band_product.default")
def band_product(b: Builder, x: Value, matrix: Value, axis: int) -> Value:
    order, shape = b.stored(x), [*b.shape(x)]
    shape[axis] = b.shape(matrix)[0]
    (y,) = b.fused("BandProduct", [b.transpose(x, order), matrix], [FLOAT], axis=order.index(axis))
    return b.transpose(b.sized(y, [shape[place] for place in order]), inverse(order))


def _averages(b: Builder, size: Size, count: int) -> Value:
    """[count, size]. Row i takes the elements that overlap part i of so many equal ones."""
    if isinstance(size, int) and size * count > _LARGEST_MATRIX:
        raise Declined("it pools a very long axis")
    length = b.cast(size, INT64)
    elements = b("Range", b.constant(0), b.cast(size * count, INT64), b.constant(count))
    gaps = b("Sub", elements, b("Mul", b.constant([[i] for i in range(count)]), length))
    inside = b.cast(
        b("And", b("Greater", gaps, b.constant(-count)), b("Less", gaps, length)), FLOAT
    )
    return b.sized(b("Div", inside, b("ReduceSum", inside, axes=[1])), (count, size))


@translation("aten._adaptive_avg_pool2d.default", "aten._adaptive_avg_pool3d.default")
def adaptive_pool(b: Builder, x: Value, sizes: Sequence[Size]) -> Value:
    require_floats(b, x)
    shape = b.shape(x)
    for axis, count in enumerate(fixed(sizes), len(shape) - len(sizes)):
        if count == 0:
            raise Declined("its result is empty")
        if count != shape[axis]:
            x = band_product(b, x, _averages(b, shape[axis], count), axis)
    return x


@translation(
    "aten._adaptive_avg_pool2d_backward.default", "aten._adaptive_avg_pool3d_backward.default"
)
def adaptive_pool_backward(b: Builder, dy: Value, x: Value) -> Value:
    require_floats(b, dy, x)
    for axis, size in reversed([*enumerate(b.shape(x))]):
        if (count := b.shape(dy)[axis]) != size:
            matrix = b.transpose(_averages(b, size, *fixed([count])), [1, 0])
            dy = band_product(b, dy, matrix, axis)
    return dy
