"""Removes the nodes that no output depends on. Valid since ONNX operators have no side effects."""

from __future__ import annotations

from ort_bridge.graph import Graph, Value


def remove_dead_nodes(graph: Graph, live: set[Value | None] | None = None) -> None:
    live = set() if live is None else live
    live.update(graph.outputs)
    kept = []
    for node in reversed(graph.nodes):
        if not live.isdisjoint(node.writes()):
            kept.append(node)
            live.update(node.inputs)
            for body in node.bodies():
                remove_dead_nodes(body, live)
    graph.nodes = kept[::-1]
