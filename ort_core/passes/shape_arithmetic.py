"""Removes the computation of shapes, using what inference knows of small integer tensors.

One whose elements are all known is a constant. One with the same symbols as an earlier one is that
one, which frees later tensors from their Shape nodes. A Reshape's target becomes constant if 0 and
-1 can stand for its symbols at every size, zero included.
"""

from __future__ import annotations

import numpy as np

from ort_bridge.graph import Dim, Node, Value
from ort_core.passes.constant_folding import make_constant
from ort_core.passes.sweep import Sweep


def remove_shape_arithmetic(node: Node, sweep: Sweep) -> bool:
    if node.domain or len(node.outputs) != 1 or (result := node.outputs[0]) is None:
        return False
    contents = sweep.inference.contents.get(result)
    if contents is not None and None not in (items := tuple(contents.flat)):
        if not any(isinstance(item, str) for item in items):
            make_constant(result, contents.astype(result.dtype))
            return True
        (earlier,) = sweep.available.setdefault((result.type, items), [result])
        if earlier is not result:
            sweep.replace(result, earlier)
            return True
    if node.op_type == "Reshape" and node.input(1) and node.constant(1) is None:
        _fix_target(node, sweep.inference.integers(node.inputs[1]), sweep)
    return False


def _fix_target(node: Node, target: list[Dim] | None, sweep: Sweep) -> None:
    if target is None or (node.attributes.get("allowzero") and 0 in target):
        return
    shape = node.reads()[0].shape or ()
    fixed = [
        0 if isinstance(size, str) and shape[axis : axis + 1] == (size,) else size
        for axis, size in enumerate(target)
    ]
    unknown = [axis for axis, size in enumerate(fixed) if not isinstance(size, int)]
    if unknown:
        # -1 is ambiguous beside a size of zero, so all the others must be known to be positive.
        if sum(isinstance(size, int) and size > 0 for size in fixed) != len(fixed) - 1:
            return
        fixed[unknown[0]] = -1
    constant = Value(f"{node.name}/shape")
    make_constant(constant, np.array(fixed, np.int64))
    node.inputs[1] = sweep.current(constant)
    node.attributes.pop("allowzero", None)
