"""Einsum, as matrix products of two operands at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TypeAlias

from ort_bridge._einsum import Labels, order_of
from ort_provider_cuda.algorithms import chains, products
from ort_provider_cuda.operators.reductions import total
from ort_provider_cuda.operators.registry import REALS, operator
from ort_provider_cuda.plan.sizes import now
from ort_provider_cuda.plan.steps import GpuPlan
from ort_provider_cuda.plan.tensors import Tensor

_Operand: TypeAlias = tuple[Tensor, Labels]


@operator("Einsum", types=REALS)
def einsum(plan: GpuPlan, *inputs: Tensor, equation: str) -> Tensor:
    chains.check_same_type(*inputs)
    # The order that suits this run's sizes is right for any. An empty axis counts as a long one.
    shapes = tuple(tuple(now(size) or 2 for size in x.shape) for x in inputs)
    order = order_of(equation.replace(" ", ""), shapes)
    sizes: dict[str, int] = {}

    def simplified(x: Tensor, labels: Labels, needed: Labels) -> _Operand:
        """With its diagonals taken, and summed over the labels that are its alone."""
        x = x.split([size for size in x.shape if size != 1])
        strides = dict.fromkeys(labels, 0)
        for label, size, stride in zip(labels, x.shape, x.strides, strict=True):
            if sizes.setdefault(label, size) != size:
                raise ValueError(f"shapes {[[*x.shape] for x in inputs]} do not fit {equation!r}")
            strides[label] += stride
        x = x._replace(shape=tuple(map(sizes.__getitem__, strides)), strides=(*strides.values(),))
        if own := [axis for axis, label in enumerate(strides) if label not in needed]:
            x = chains.cast(plan, total(plan, x, own), x.dtype)
        return x.split([sizes[label] for label in needed]), needed

    def arranged(x: Tensor, labels: Labels, *groups: Sequence[str]) -> Tensor:
        """With one axis for each group of labels."""
        perm = [labels.index(label) for group in groups for label in group if label in labels]
        shape = [math.prod(sizes.get(label, 1) for label in group) for group in groups]
        return chains.reshape(plan, x.permuted(perm), shape)

    operands = dict(enumerate(map(simplified, inputs, order.inputs, order.needed)))
    for number, product in enumerate(order.products, len(inputs)):
        (a, of_a), (b, of_b) = operands.pop(product.left), operands.pop(product.right)
        batch, rows, summed, columns = product.roles(of_a, of_b)
        a, b = arranged(a, of_a, batch, rows, summed), arranged(b, of_b, batch, summed, columns)
        y = products.matmul(plan, a, b) if summed else chains.apply(plan, "{0} * {1}", a, b)
        labels = (*batch, *rows, *columns)
        operands[number] = y.split([sizes[label] for label in labels]), labels
    ((result, labels),) = operands.values()
    return arranged(result, labels, *([label] for label in order.output))
