"""Dynamic quantisation: DynamicQuantizeLinear, and MatMulInteger by a constant."""

from __future__ import annotations

import numpy as np

from ort_bridge.graph import Node, Value
from ort_bridge.patterns.common import other_input
from ort_provider_cpu.dense.common import FLOAT, is_float, required
from ort_provider_cpu.dense.epilogue import Abilities, Epilogue, absorb
from ort_provider_cpu.plan import DOMAIN, Plan, Rewriter, Stage, fusion, lowering

_BYTES = frozenset(map(np.dtype, (np.int8, np.uint8)))


@lowering("DynamicQuantizeLinear", types=[FLOAT])
def dynamic_quantize(plan: Plan, node: Node) -> None:
    plan.step("dynamic_quantize", node.inputs, [node.output(index) for index in range(3)])


def _columns(node: Node) -> int | None:
    """Of a MatMulInteger with one zero point for A, and a constant matrix for B."""
    a, b, a_zero, b_zero = node.input(0), node.constant(1), node.input(2), node.input(3)
    if a is None or b is None or b.ndim != 2 or not b.size or not {a.dtype, b.dtype} <= _BYTES:
        return None
    if a_zero is not None and (a_zero.shape not in ((), (1,)) or a_zero.dtype != a.dtype):
        return None
    if b_zero is not None and (b_zero.constant is None or b_zero.dtype != b.dtype):
        return None
    return int(b.shape[1]) if b_zero is None or b_zero.shape in ((), (1,), b.shape[1:]) else None


@lowering("MatMulInteger", where=lambda node: _columns(node) is not None)
@lowering("ScaledProduct", domain=DOMAIN)
def integer_product(plan: Plan, node: Node, *, epilogue: Epilogue | None = None) -> None:
    """The fused node has two more inputs: the scales and a residual."""
    b, epilogue = node.constant(1), epilogue or Epilogue()
    assert b is not None
    key = ("pack_int8", node.input(1), node.input(3))
    if key not in plan.shared:
        plan.shared[key] = plan.evaluate("pack_int8", [b, node.constant(3)], 5)
    quads, offsets, extents, column_sums, zero_points = plan.shared[key]
    plan.step(
        "int8_matmul",
        [node.input(index) for index in (0, 2, 4, 5)],
        node.outputs,
        quads=quads,
        offsets=offsets,
        extents=extents,
        column_sums=column_sums,
        zero_points=zero_points if zero_points.any() else None,
        bias=epilogue.biases(b.shape[1]),
        depth=b.shape[0],
        columns=b.shape[1],
        **epilogue.params(),
    )


def _is_per_column(scales: Value | None, columns: int) -> bool:
    return scales is not None and is_float(scales) and scales.shape in ((), (1,), (columns,))


@fusion(Stage.EPILOGUES)
def fuse_integer_products(graph: Rewriter) -> None:
    """Take in the Cast to float32, the Mul by the scales, and the epilogue."""
    for node in graph.find("MatMulInteger"):
        columns = _columns(node)
        cast = graph.sole_reader(node.output(0), "Cast")
        product = graph.sole_reader(cast.output(0), "Mul") if cast else None
        if columns is None or cast is None or product is None or not is_float(cast.output(0)):
            continue
        scales = other_input(product, cast.output(0))
        if not _is_per_column(scales, columns):
            continue
        can = Abilities(required(node.input(0)).rank or 1, -1, columns, scale=False)
        epilogue, residual, nodes = absorb(graph, product, can, Epilogue())
        inputs = [*map(node.input, range(4)), scales, residual]
        fused = Node("ScaledProduct", inputs, nodes[-1].outputs, {"epilogue": epilogue}, DOMAIN)
        graph.replace([node, cast, *nodes], [fused])
