"""Operators that make a tensor from a description of it."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence

import numpy as np

from ort_bridge import Node, Value, Verdict
from ort_bridge.dtypes import CODES, FLOATS, Array
from ort_provider_cpu.lowerings.common import constant
from ort_provider_cpu.plan import Plan, lowering
from ort_provider_cpu.plan.library import FIXED_WIDTH

_ZERO = np.zeros((), np.float32)
_LARGEST = float(np.finfo(np.float32).max)


def _fills_fixed_width(node: Node) -> Verdict:
    value = node.attributes.get("value", _ZERO)
    return value.dtype in FIXED_WIDTH or "the value is not of a whole number of bytes"


@lowering("ConstantOfShape", where=_fills_fixed_width)
def constant_of_shape(plan: Plan, node: Node, *, value: Array = _ZERO) -> None:
    plan.step("constant_of_shape", [node.input(0), Value.of("", value)], node.outputs)


@lowering("Range", types=[np.int32, np.int64])
def integer_range(plan: Plan, node: Node, *, stash_type: int = 1) -> None:
    plan.step("integer_range", node.inputs, node.outputs)


@lowering("Range", types=FLOATS)
def real_range(plan: Plan, node: Node, *, stash_type: int = 1) -> None:
    plan.step("real_range", node.inputs, node.outputs)


def _draws_float32(node: Node) -> Verdict:
    like = node.input(0)
    default = CODES.get(like.dtype) if like and like.dtype else None if like else 1
    return node.attributes.get("dtype", default) == 1 or "the result is not float32"


@lowering("RandomNormal", where=_draws_float32)
@lowering("RandomNormalLike", where=_draws_float32)
@lowering("RandomUniform", where=_draws_float32)
@lowering("RandomUniformLike", where=_draws_float32)
def random(
    plan: Plan,
    node: Node,
    *,
    shape: Sequence[int] = (),
    dtype: int = 1,
    seed: float | None = None,
    mean: float = 0.0,
    scale: float = 1.0,
    low: float = 0.0,
    high: float = 1.0,
) -> None:
    sizes = Value("") if node.inputs else constant(shape)
    if node.inputs:
        plan.step("shape", node.inputs, [sizes], end=2**31)
    normal = "Normal" in node.op_type
    key = os.urandom(8) if seed is None else struct.pack("d", seed)
    plan.step(
        "random",
        [sizes],
        node.outputs,
        seed=int.from_bytes(key, "little", signed=True),
        seeded=seed is not None,
        drawn=np.zeros(1, np.int64),
        normal=normal,
        offset=mean if normal else low,
        scale=scale if normal else min(max(high - low, -_LARGEST), _LARGEST),
    )
