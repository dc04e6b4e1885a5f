"""Scaled dot-product attention, spelled out with two MatMuls around a Softmax."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ort_bridge.graph import Node, Value
from ort_bridge.patterns.common import (
    FLOATS,
    Index,
    other_input,
    permutation,
    rank_of,
    scalar,
    scaling,
)

ATTENTION_ANCHORS = ("Softmax",)
_RANKS = (2, 3, 4)


class Operand(NamedTuple):
    """`Transpose(value, perm)`."""

    value: Value
    perm: tuple[int, ...]


@dataclass(frozen=True)
class Attention:
    """`Transpose(Softmax(Where(condition, query @ key * scale, fill) + mask) @ value, perm)`.

    The three operands have one rank, from 2 to 4, and the masks have no more. Nothing else is known
    of their shapes: everything broadcasts as in the original nodes, a mask against the scores too.
    """

    query: Operand
    key: Operand
    """As MatMul takes it, with the positions last."""
    value: Operand
    scale: float
    condition: Value | None
    keeps_where: bool
    """The state of `condition` in which a score is kept, and not replaced by `fill`."""
    fill: float
    mask: Value | None
    zero_nan: bool
    """Whether NaN weights become 0, as they do in torch for a row that is wholly masked."""
    perm: tuple[int, ...]
    last: Node


class _Scores(NamedTuple):
    product: Node
    scale: float
    condition: Value | None = None
    keeps_where: bool = True
    fill: float = 0.0
    mask: Value | None = None


def match_attention(graph: Index, softmax: Node) -> Attention | None:
    """Valid if the Softmax is over the last axis, and nothing else reads the scores or weights."""
    scores = _masked_scores(graph, softmax.input(0))
    weights, zero_nan = _weights(graph, softmax.output(0))
    last = graph.sole_reader(weights, "MatMul")
    if scores is None or last is None or last.input(0) is not weights:
        return None
    query, query_scale = _operand(graph, scores.product.input(0), scalable=True)
    key, key_scale = _operand(graph, scores.product.input(1), scalable=True)
    value, _ = _operand(graph, last.input(1), scalable=False)
    if query is None or key is None or value is None or query.value.dtype not in FLOATS:
        return None
    rank = len(query.perm)
    if rank not in _RANKS or {len(key.perm), len(value.perm)} != {rank}:
        return None
    if softmax.attributes.get("axis", -1 if softmax.opset >= 13 else 1) not in (-1, rank - 1):
        return None
    masks = [item for item in (scores.mask, scores.condition) if item is not None]
    if any(item.rank is None or item.rank > rank for item in masks):
        return None
    perm = tuple(range(rank))
    transpose = graph.sole_reader(last.output(0), "Transpose")
    found = permutation(transpose) if transpose else None
    if transpose and found and len(found) == rank and found[-1] == rank - 1:
        last, perm = transpose, found
    scale = scores.scale * query_scale * key_scale
    masking = (scores.condition, scores.keeps_where, scores.fill, scores.mask)
    return Attention(query, key, value, scale, *masking, zero_nan, perm, last)


def _private_producer(graph: Index, value: Value | None, *op_types: str) -> Node | None:
    return graph.producer(value, *op_types) if graph.sole_reader(value) else None


def _masked_scores(graph: Index, value: Value | None) -> _Scores | None:
    add = _private_producer(graph, value, "Add")
    if add is None:
        return _selected_scores(graph, value)
    for term in add.inputs:
        if scores := _selected_scores(graph, term):
            return scores._replace(mask=other_input(add, term))
    return None


def _selected_scores(graph: Index, value: Value | None) -> _Scores | None:
    where = _private_producer(graph, value, "Where")
    if where is None:
        return _scaled_scores(graph, value)
    for kept, replaced in ((1, 2), (2, 1)):
        source = where.input(kept)
        scores = _scaled_scores(graph, source)
        fill = scalar(where.input(replaced), rank_of(source))
        if scores is not None and fill is not None:
            return scores._replace(condition=where.input(0), keeps_where=kept == 1, fill=fill)
    return None


def _scaled_scores(graph: Index, value: Value | None) -> _Scores | None:
    source, scale = scaling(_private_producer(graph, value)) or (value, 1.0)
    product = _private_producer(graph, source, "MatMul")
    return _Scores(product, scale) if product else None


def _weights(graph: Index, value: Value | None) -> tuple[Value | None, bool]:
    """Looks past `Where(IsNaN(value), 0, value)`."""
    readers = graph.readers(value)
    for where in readers if len(readers) == 2 and value not in graph.outputs else ():
        test = _private_producer(graph, where.input(0), "IsNaN")
        is_where = (where.op_type, where.domain) == ("Where", "") and where.input(2) is value
        if is_where and test in readers and scalar(where.input(1), rank_of(value)) == 0:
            return where.output(0), True
    return value, False


def _operand(graph: Index, value: Value | None, *, scalable: bool) -> tuple[Operand | None, float]:
    """Looks back through transposes and at most one scaling."""
    perm: tuple[int, ...] | None = None
    scale = 1.0
    while value is not None:
        node = graph.producer(value)
        if scalable and (scaled := scaling(node)):
            (value, scale), scalable = scaled, False
            continue
        inner = _transposition(graph, node) if node else None
        if inner is None or (perm is not None and len(perm) != len(inner.perm)):
            break
        value, perm = inner.value, tuple(inner.perm[i] for i in perm or range(len(inner.perm)))
    if value is None or (perm is None and value.rank is None):
        return None, scale
    return Operand(value, perm or tuple(range(value.rank or 0))), scale


def _transposition(graph: Index, node: Node) -> Operand | None:
    """Of a Transpose, or of one of the last two axes that is done between two Reshapes."""
    source = node.input(0)
    if node.domain or source is None:
        return None
    if node.op_type == "Transpose":
        perm = permutation(node)
        return None if perm is None else Operand(source, perm)
    swap = graph.producer(source, "Transpose") if node.op_type == "Reshape" else None
    flatten = graph.producer(swap.input(0), "Reshape") if swap else None
    if swap is None or flatten is None or permutation(swap) != (0, 2, 1):
        return None
    original, flat, result = flatten.input(0), flatten.output(0), node.output(0)
    if not (original and original.shape and flat and flat.shape and result and result.shape):
        return None
    shape, rank = original.shape, len(original.shape)
    if rank < 2 or None in shape or flat.shape[1:] != shape[-2:]:
        return None
    is_swap = result.shape == (*shape[:-2], shape[-1], shape[-2])
    return Operand(original, (*range(rank - 2), rank - 1, rank - 2)) if is_swap else None
