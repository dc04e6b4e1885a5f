"""Removes nodes that return their first input, bit for bit, whatever it holds."""

from __future__ import annotations

import numpy as np

from ort_bridge import dtypes
from ort_bridge.graph import Node, Value
from ort_core.passes.sweep import Sweep

_ONE_OPERAND = {"Concat", "Identity", "Max", "Mean", "Min", "Sum"}
# These keep the order of the elements, so they do nothing if they keep the shape.
_ORDERED = {"Expand", "Flatten", "Reshape", "Squeeze", "Tile"}
_NEUTRAL = {"Add": 0, "Sub": 0, "Mul": 1, "Div": 1}


def remove_identity(node: Node, sweep: Sweep) -> bool:
    data, result = node.input(0), node.output(0)
    if node.domain or node.opset < 7 or not data or not result:
        return False
    if not _returns_input(node, data, result):
        return False
    sweep.replace(result, data)
    return len(node.writes()) == 1  # a Dropout stays for as long as its mask is read


def _returns_input(node: Node, data: Value, result: Value) -> bool:
    op_type = node.op_type
    if op_type in _ONE_OPERAND:
        return len(node.inputs) == 1
    if op_type == "Dropout":
        training = node.constant(2)
        return node.input(2) is None or (training is not None and not training.any())
    if op_type == "Cast":  # a cast between equal 8-bit floats still saturates infinities
        return (
            data.dtype is not None and data.dtype == result.dtype and "float8" not in str(data.type)
        )
    if data.shape is None or None in data.shape or data.shape != result.shape:
        return False
    if op_type == "Transpose":
        axes = list(range(len(data.shape)))
        return bool(node.attributes.get("perm", axes[::-1]) == axes)
    if op_type == "Slice":
        steps = node.constant(4)
        return node.input(4) is None or (steps is not None and bool((steps == 1).all()))
    if op_type == "Pad":
        pads = node.attributes.get("pads", node.constant(1))
        return pads is not None and not np.any(pads)
    if op_type in _NEUTRAL:
        operand = node.constant(1)
        if operand is None or operand.size != 1 or operand.item() != _NEUTRAL[op_type]:
            return False
        # Among floats, adding a zero may change the sign of a zero.
        return _NEUTRAL[op_type] == 1 or data.dtype in dtypes.INTEGERS
    return op_type in _ORDERED
