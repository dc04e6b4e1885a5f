"""Shortens Cast(Cast(x)) to Cast(x) where the result is identical for every x.

That needs the middle type to hold every value of the first, and the last cast to treat a value
the same whichever of those two types it comes in. CastLike becomes Cast when its type is known.
"""

from __future__ import annotations

import numpy as np

from ort_bridge import dtypes
from ort_bridge.dtypes import DType
from ort_bridge.graph import Node
from ort_core.passes.sweep import Sweep

_WIDER = {
    "bool": "int8 uint8",
    "int8": "int16 float16 bfloat16",
    "uint8": "int16 uint16 float16 bfloat16",
    "int16": "int32 float32",
    "uint16": "int32 uint32 float32",
    "int32": "int64 float64",
    "uint32": "int64 uint64 float64",
    "int64": "",
    "uint64": "",
    "float16": "float32",
    "bfloat16": "float32",
    "float32": "float64",
    "float64": "",
}


def _holders(name: str) -> set[DType]:
    return {np.dtype(name)}.union(*map(_holders, _WIDER[name].split()))


HOLDERS: dict[DType | None, set[DType]] = {np.dtype(name): _holders(name) for name in _WIDER}
"""For each type, those that hold all its values. Casts of any other type are left alone."""


def can_skip(first: DType | None, middle: DType | None, last: DType | None) -> bool:
    """Whether casting from `first` to `last` gives what going through `middle` does."""
    if middle not in HOLDERS.get(first, ()) or last not in HOLDERS:
        return False
    if last in HOLDERS[first] or last == np.bool_:
        return True  # nothing is rounded or out of range
    if last in dtypes.INTEGERS:
        # Integers wrap around; what a float does out of range is undefined, and varies with it.
        return middle in dtypes.INTEGERS
    # A cast to a 16-bit float may round to float32 on the way, which must then change nothing.
    return last in dtypes.FLOATS or np.dtype(np.float32) in HOLDERS[first]


def shorten_casts(node: Node, sweep: Sweep) -> bool:
    if node.domain or node.op_type not in ("Cast", "CastLike") or node.opset < 6:
        return False
    middle, last = node.reads()[0], node.writes()[0].dtype
    if last is None:
        return False
    node.op_type, node.inputs, node.attributes["to"] = "Cast", [middle], dtypes.CODES[last]
    while (earlier := sweep.producers.get(middle)) and earlier.qualified_type == "Cast":
        first = earlier.reads()[0]
        if not can_skip(first.dtype, middle.dtype, last):
            break
        node.inputs, middle = [first], first
    return False
