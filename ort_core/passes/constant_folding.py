"""Runs the nodes whose inputs are all constant, once, and keeps their results.

Valid for repeatable operators. An overridable initializer is an input, so it is never constant.
The size of a result must be known beforehand, and may exceed that of the inputs only so far.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from ort_bridge.graph import Graph, Kind, Node, Value, ValueType
from ort_core.passes.duplicates import is_repeatable
from ort_core.passes.inference.sizes import static
from ort_core.passes.sweep import Sweep

Evaluate: TypeAlias = Callable[[Graph], Sequence[Any] | None]

# In elements: how much larger than its inputs one node's results may be, and all nodes' together.
NODE_GROWTH = 1 << 22
MODEL_GROWTH = 1 << 26
# Their sizes depend on the data, but are at most a few times the input's.
_SELECTIONS = {"Compress", "NonZero", "Unique"}


class ConstantFolder:
    def __init__(self, evaluate: Evaluate) -> None:
        self._evaluate = evaluate
        self._allowance = MODEL_GROWTH

    def __call__(self, node: Node, sweep: Sweep) -> bool:
        if any(value is not None and value.constant is None for value in node.inputs):
            return False
        # Quantised weights stay small, and providers find them by this operator.
        if not is_repeatable(node) or node.op_type == "DequantizeLinear":
            return False
        inputs, outputs = node.reads(), node.writes()
        if any(value.type.kind is not Kind.TENSOR for value in outputs):
            return False
        growth = 0 if node.op_type in _SELECTIONS else _elements(outputs) - _elements(set(inputs))
        if growth > min(NODE_GROWTH, self._allowance):
            return False
        results = self._evaluate(Graph([node], [], outputs, node.name))
        if results is None:  # it may be in a branch that never runs; if not, the run reports it
            return False
        self._allowance -= int(max(0, _elements_of(results) - _elements(set(inputs))))
        for value, result in zip(outputs, results, strict=True):
            make_constant(value, result)
        return True


def make_constant(value: Value, contents: Any) -> None:
    """Turn a node's output into a constant, under all its readers."""
    array = np.asarray(contents, order="C")
    array.flags.writeable = False
    value.type, value.constant = ValueType.tensor(array.dtype, array.shape), array


def _elements(values: Sequence[Value] | set[Value]) -> float:
    shapes = [static(value.shape) for value in values]
    return sum(math.inf if shape is None else math.prod(shape) for shape in shapes)


def _elements_of(results: Sequence[Any]) -> int:
    return sum(np.size(result) for result in results)
