"""The operators. Each is a function that adds steps to a plan, or only makes a view."""

from ort_provider_cuda.operators import (
    attention,
    convolution,
    elementwise,
    indexing,
    movement,
    normalization,
    reductions,
    resize,
)
from ort_provider_cuda.operators.registry import DOMAIN, Lowering, bind, host_inputs, verdict

__all__ = [
    "DOMAIN",
    "Lowering",
    "attention",
    "bind",
    "convolution",
    "elementwise",
    "host_inputs",
    "indexing",
    "movement",
    "normalization",
    "reductions",
    "resize",
    "verdict",
]
