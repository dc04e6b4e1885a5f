"""Einsum as matrix products of two operands at a time.

NumPy's own order allows no partial result larger than an input, and loops over every label at once
where it needs one. That can cost a thousand times as much.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ort_bridge._einsum import Labels, order_of
from ort_bridge.dtypes import FLOATS, Array
from ort_provider_cpu.reference.common import check_size


def _simplified(x: Array, labels: Labels, needed: Labels) -> Array:
    """With its diagonals taken, and summed over the labels that are its alone."""
    x = x.squeeze()
    if labels == needed:
        return x
    wide = np.float64 if x.dtype in FLOATS else x.dtype  # a plain sum must not drift
    numbers = [[labels.index(label) for label in term] for term in (labels, needed)]
    return np.asarray(np.einsum(x, numbers[0], numbers[1], dtype=wide), x.dtype)


def contract(equation: str, inputs: Sequence[Array]) -> Array:
    """No input may be empty."""
    order = order_of(equation, tuple(x.shape for x in inputs))
    simplified = map(_simplified, inputs, order.inputs, order.needed)
    operands = dict(enumerate(zip(simplified, order.needed, strict=True)))

    def arranged(x: Array, labels: Labels, *groups: Sequence[str]) -> Array:
        """With one axis for each group of labels."""
        perm = [labels.index(label) for group in groups for label in group if label in labels]
        return x.transpose(perm).reshape(
            [math.prod(map(order.sizes.__getitem__, g)) for g in groups]
        )

    for number, product in enumerate(order.products, len(inputs)):
        (a, of_a), (b, of_b) = operands.pop(product.left), operands.pop(product.right)
        batch, rows, summed, columns = product.roles(of_a, of_b)
        labels = (*batch, *rows, *columns)
        shape = check_size([order.sizes[label] for label in labels], a.dtype)
        a, b = arranged(a, of_a, batch, rows, summed), arranged(b, of_b, batch, summed, columns)
        operands[number] = (multiply(a, b) if summed else a * b).reshape(shape), labels
    ((result, labels),) = operands.values()
    return arranged(result, labels, *([label] for label in order.output))


def multiply(a: Array, b: Array) -> Array:
    """`a @ b`. BLAS has no product of integers, but its float64 one is exact for most."""
    if a.dtype.kind in "iu" and a.dtype == b.dtype and min(a.size, b.size) > 1024:
        largest = [max(int(x.max()), -int(x.min())) for x in (a, b)]
        if math.prod(largest) * a.shape[-1] < 2**53:
            exact = np.asarray(a.astype(np.float64) @ b.astype(np.float64))
            return exact.astype(np.int64).astype(a.dtype, copy=False)
    return np.asarray(a @ b)
