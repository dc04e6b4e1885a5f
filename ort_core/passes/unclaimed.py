"""Rewrites the nodes that no provider claimed into ones that some provider may."""

from __future__ import annotations

from collections.abc import Sequence

from ort_bridge.graph import Graph, Node
from ort_core.passes.function_bodies import expand
from ort_core.passes.half_precision import widen


def rescue(graph: Graph, unclaimed: Sequence[Node]) -> bool:
    """Rewrite some of these nodes of `graph`, in place. True means that it is worth a new offer."""
    if widen(graph, set(unclaimed)):
        return True
    bodies = {node: body for node in unclaimed if (body := expand(node)) is not None}
    graph.nodes = [inner for node in graph.nodes for inner in bodies.get(node, [node])]
    return bool(bodies)
