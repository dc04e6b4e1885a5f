"""LSTM and GRU, with constant weights and the default activations."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ort_bridge import Node, Verdict
from ort_bridge.dtypes import Array
from ort_provider_cpu.dense.packing import pack_matrix
from ort_provider_cpu.lowerings.common import number_of
from ort_provider_cpu.operators.common import check_shape
from ort_provider_cpu.plan import Plan, lowering

_GATES = {"GRU": 3, "LSTM": 4}
_TYPES = dict.fromkeys(range(4), (np.float32,))
_ACTIVATIONS = {"GRU": ["sigmoid", "tanh"], "LSTM": ["sigmoid", "tanh", "tanh"]}


def _is_native(node: Node) -> Verdict:
    weights = [node.constant(index) for index in (1, 2)]
    if any(w is None or w.ndim != 3 or not w.size for w in weights) or (
        node.input(3) and node.constant(3) is None
    ):
        return "its weights are not constant"
    usual = _ACTIVATIONS[node.op_type]
    named = [name.lower() for name in node.attributes.get("activations", ())]
    both = node.attributes.get("direction") == "bidirectional"
    if named not in ([], usual * (1 + both)):
        return "its activations are not the default ones"
    if node.input(7) or node.attributes.get("input_forget") or node.attributes.get("layout"):
        return "it has peepholes, coupled gates or the batch first"
    return True


def _pack(plan: Plan, matrices: Array) -> Array:
    packed = [pack_matrix(plan, matrix, transposed=True).ravel() for matrix in matrices]
    # Joined natively, so that the result is aligned as its parts are.
    return plan.evaluate("concat", packed)[0]


@lowering("GRU", since=7, types=_TYPES, where=_is_native)
@lowering("LSTM", since=7, types=_TYPES, where=_is_native)
def recurrent(
    plan: Plan,
    node: Node,
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    activations: Sequence[str] = (),
    linear_before_reset: int = 0,
    input_forget: int = 0,
    layout: int = 0,
) -> None:
    w: Any = node.constant(1)
    r: Any = node.constant(2)
    way = number_of("direction", direction, ("forward", "reverse", "bidirectional"))
    directions, gates = max(way, 1), _GATES[node.op_type]
    size = r.shape[2] if hidden_size is None else hidden_size
    check_shape("W", w, [directions, gates * size, w.shape[2]])
    check_shape("R", r, [directions, gates * size, size])
    both = node.constant(3)
    both = np.zeros((directions, 2 * gates * size), np.float32) if both is None else both
    check_shape("B", both, [directions, 2 * gates * size])

    bias, hidden_bias = np.split(both.copy(), 2, axis=1)
    params: dict[str, Any] = {}
    if node.op_type == "GRU":
        r, r_new = np.split(r, [2 * size], axis=1)
        params = {"recall_new": _pack(plan, r_new), "bias_new": hidden_bias[:, 2 * size :].copy()}
        hidden_bias[:, 2 * size :] = 0
    plan.step(
        "recurrent",
        [node.input(0), *map(node.input, (4, 5, 6))],
        [node.output(0), node.output(1), node.output(2)],
        gates=gates,
        size=size,
        input_size=w.shape[2],
        directions=directions,
        reverse=direction == "reverse",
        linear_before_reset=linear_before_reset,
        weights=_pack(plan, w),
        recall=_pack(plan, r),
        bias=bias + hidden_bias,
        **params,
    )
