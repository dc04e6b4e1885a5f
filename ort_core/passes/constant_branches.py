"""Replaces an If whose condition is constant by the branch that it takes. Always valid."""

from __future__ import annotations

from ort_bridge.graph import Graph, Node


def taken_branch(node: Node) -> Graph | None:
    if node.op_type != "If" or node.domain:
        return None
    condition = node.constant(0)
    if condition is None or condition.size != 1 or condition.dtype != bool:
        return None
    branch: Graph = node.attributes["then_branch" if condition.item() else "else_branch"]
    # One that does not fit is left for inference to report.
    return branch if not branch.inputs and len(branch.outputs) == len(node.outputs) else None
