"""Small layers in float64, as scikit-learn exports them, on the steps of the classical models.

Larger products are left to NumPy, whose BLAS repays the cost of calling it.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from ort_bridge import Node, Verdict
from ort_provider_cpu.lowerings.classical import report_scores
from ort_provider_cpu.lowerings.support_vectors import linear_layer
from ort_provider_cpu.plan import Plan, lowering

_DOUBLE = np.dtype(np.float64)
_MOST_WEIGHTS = 1 << 14
"""So that they stay in the L2 cache, from which every few rows read them all."""


def _rows(node: Node) -> Any:
    """The weights, with a row for each column of the result."""
    weights: Any = node.constant(1)
    return weights if node.attributes.get("transB") else weights.T


def _is_small_layer(node: Node) -> Verdict:
    x, weights, bias = node.input(0), node.constant(1), node.constant(2)
    if x is None or x.rank != 2 or weights is None or weights.ndim != 2:
        return "it is not a matrix times a constant one"
    if node.input(2) and (
        bias is None or bias.shape not in [(len(_rows(node)),), (1, len(_rows(node)))]
    ):
        return "its bias is not a constant row"
    if [node.attributes.get(name, 1) for name in ("alpha", "beta")] != [
        1,
        1,
    ] or node.attributes.get("transA"):
        return "it scales or transposes its input"
    return 0 < weights.size <= _MOST_WEIGHTS or "its weights are empty or large"


@lowering("MatMul", types={0: [_DOUBLE], 1: [_DOUBLE]}, where=_is_small_layer)
@lowering("Gemm", since=7, types=dict.fromkeys(range(3), (_DOUBLE,)), where=_is_small_layer)
def small_layer(plan: Plan, node: Node, **_: float) -> None:
    rows, bias = _rows(node), node.constant(2)
    linear_layer(plan, node, rows, np.zeros(len(rows)) if bias is None else bias.ravel())


def _is_along_rows(node: Node) -> Verdict:
    x = node.input(0)
    width = x.shape[1] if x and x.shape and x.rank == 2 else None
    is_wide = isinstance(width, int) and width > 0
    return (is_wide and node.attributes.get("axis", 1) in (1, -1)) or "it is not along known rows"


@lowering("Softmax", types=[_DOUBLE], where=_is_along_rows)
def softmax(plan: Plan, node: Node, *, axis: int = -1) -> None:
    x: Any = node.input(0)
    report_scores(plan, node, x, "SOFTMAX", _DOUBLE)
