"""What several lowerings need."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from ort_bridge import Node, Value
from ort_provider_cpu.operators.common import check_choice

ORDERED = (np.float32, np.int32, np.int64)
"""The types that the native searches, sums and reductions take."""


def constant(contents: Any, dtype: npt.DTypeLike = np.int64) -> Value:
    return Value.of("", np.array(contents, dtype))


def input_or(node: Node, index: int, attribute: int | Sequence[int] | None) -> Value | None:
    """An input that early opsets gave as an attribute."""
    return node.input(index) or (None if attribute is None else constant(attribute))


def number_of(name: str, text: str, choices: Sequence[str]) -> int:
    """The number by which C knows the value of an attribute."""
    check_choice(name, text, choices)
    return choices.index(text)
