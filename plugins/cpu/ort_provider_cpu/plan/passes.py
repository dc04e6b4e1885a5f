"""What a fusion pass is.

    @fusion(Stage.PATTERNS)
    def fuse_swish(graph: Rewriter) -> None:
        for node in graph.find("Mul"):
            ...
            graph.replace([node], [Node("Swish", [x], node.outputs, domain=DOMAIN)])

A node of `DOMAIN` needs a lowering. No pass runs at optimisation level 0.
"""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import TypeAlias

from ort_bridge import Graph, rewriter
from ort_provider_cpu.plan.builder import Target

DOMAIN = "ort.cpu"
"""Of the nodes that only fusions make. A model that uses it is refused."""

Pass: TypeAlias = Callable[["Rewriter"], None]
passes: list[tuple[int, Pass]] = []


class Stage(enum.IntEnum):
    """When a pass runs. Add a small number to order passes within a stage."""

    PATTERNS = 100
    """Operators that exporters spell out: LayerNorm, GELU, attention."""
    EPILOGUES = 200
    """What follows a product or a convolution."""
    LAYOUT = 300
    CHAINS = 400
    """The element-wise operators and data movement that are left."""


def fusion(stage: int) -> Callable[[Pass], Pass]:
    """Register the decorated pass."""

    def register(function: Pass) -> Pass:
        passes.append((stage, function))
        return function

    return register


class Rewriter(rewriter.Rewriter):
    """The partition that a pass changes, and what it is being planned for."""

    def __init__(self, graph: Graph, target: Target) -> None:
        super().__init__(graph)
        self.target = target
