"""Reductions, searches and running sums."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from ort_bridge import Node
from ort_provider_cpu.lowerings.common import ORDERED, input_or
from ort_provider_cpu.plan import Plan, lowering

_KINDS = ("Sum", "Mean", "LogSum", "L1", "SumSquare", "L2", "Max", "Min", "Prod")
"""Numbered as in native/isa/steps/reduce.c."""
_OF_INTEGERS = ("Sum", "Max", "Min", "Prod")


def reduce(
    plan: Plan,
    node: Node,
    *,
    axes: Sequence[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> None:
    plan.step(
        "reduce",
        [node.input(0), input_or(node, 1, axes)],
        node.outputs,
        kind=_KINDS.index(node.op_type.removeprefix("Reduce")),
        keep_dims=keepdims,
        empty_means_none=noop_with_empty_axes,
    )


for _kind in _KINDS:
    lowering(f"Reduce{_kind}", types=ORDERED if _kind in _OF_INTEGERS else [np.float32])(reduce)


@lowering("ArgMax", types=ORDERED)
@lowering("ArgMin", types=ORDERED)
def search(
    plan: Plan, node: Node, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0
) -> None:
    params = {"smallest": node.op_type == "ArgMin", "keep_dims": keepdims}
    plan.step("arg_best", node.inputs, node.outputs, axis=axis, last=select_last_index, **params)


@lowering("TopK", types=ORDERED)
def top_k(
    plan: Plan,
    node: Node,
    *,
    k: int | None = None,
    axis: int = -1,
    largest: int = 1,
    sorted: int = 1,
) -> None:
    inputs, outputs = [node.input(0), input_or(node, 1, k)], [node.output(0), node.output(1)]
    plan.step("top_k", inputs, outputs, axis=axis, smallest=not largest)


@lowering("CumSum", types=ORDERED)
def running_sum(plan: Plan, node: Node, *, exclusive: int = 0, reverse: int = 0) -> None:
    plan.step("cum_sum", node.inputs, node.outputs, exclusive=exclusive, reverse=reverse)
