"""Pieces for the host's passes: casts, shape arithmetic, duplicates and control flow."""

import numpy as np

from ort_bridge import dtypes
from tests.support.random_graphs.builder import code
from tests.support.random_graphs.oracle import ERRORS, Body
from tests.support.random_graphs.patterns import ANY, activation, elementwise, movement, reduce

CAST_TYPES = [*map(np.dtype, "?bBhHiIlLeffd"), dtypes.BFLOAT16]


def casts(b):
    x = b.source(*ANY, dtype=b.pick(b.dtype, *CAST_TYPES[:-1]))
    for _ in range(b.pick(2, 2, 3, 4)):
        x = b.op("Cast", x, to=code(b.pick(*CAST_TYPES[: None if b.opset >= 13 else -1])))
    return b.op("Cast", x, to=code(b.dtype)) if b.chance(0.3) else x


def shape_arithmetic(b):
    x = b.source(2, 3, 4)
    like = b.usually(x, b.input(x.shape), b.op("Transpose", x)) if b.chance() else x

    def size(axis):
        shape = b.op("Shape", like)
        if b.chance(0.2):
            shape = b.op("Cast", b.op("Cast", shape, to=code(np.int32)), to=code(np.int64))
        if b.chance():
            return b.op("Unsqueeze", b.op("Gather", shape, b.constant(axis), axis=0), b.ints(0))
        if b.opset >= 15 and b.chance():
            return b.op("Shape", like, start=axis, end=axis + 1)
        return b.op("Slice", shape, b.ints(axis), b.ints(axis + 1), b.ints(0), b.ints(1))

    sizes = [size(axis) if b.chance(0.8) else b.ints(n) for axis, n in enumerate(like.shape)]
    form = b.pick("reshape", "reshape", "expand", "range", "slice", "number")
    if form == "reshape":
        if b.chance():
            at = b.random.randrange(len(sizes) - 1)
            sizes[at : at + 2] = [b.op("Mul", *sizes[at : at + 2])]
        if b.chance(0.3):
            sizes[-1:] = [b.op("Div", sizes[-1], b.ints(2)), b.ints(2)]
        if b.chance(0.3):
            sizes[b.random.randrange(len(sizes))] = b.ints(b.usually(-1, 0))
        target = b.op("Concat", *b.pick(sizes, sizes, sizes[::-1]), axis=0)
        target = b.op("Reshape", target, b.ints(-1)) if b.chance(0.2) else target
        y = b.op("Reshape", x, target, **({"allowzero": b.pick(0, 1)} if b.opset >= 14 else {}))
    elif form == "expand":
        target = b.op("Concat", b.ints(b.pick(-1, 2)), *sizes, axis=0)
        ones = b.op("ConstantOfShape", b.op("Shape", target), value=np.ones(1, np.int64))
        target = b.op("Where", b.op("Equal", target, b.op("Neg", ones)), ones, target)
        y = b.op("Expand", b.operand(x), target)
    else:
        n = b.op(b.pick("Add", "Sub", "Mul", "Div"), b.pick(*sizes), b.pick(*sizes, b.ints(2)))
        n = b.op("Div", b.op("Sub", n, b.ints(3)), b.ints(2)) if b.chance(0.3) else n
        if form == "slice":
            y = b.op("Slice", x, b.ints(0), b.pick(n, sizes[0]), b.ints(0), b.ints(1))
        elif form == "range":
            y = b.op(
                "Range", b.constant(b.pick(0, 1)), b.op("Squeeze", n), b.constant(b.pick(1, 2))
            )
        else:
            y = b.op(b.pick("Equal", "Add"), n, b.pick(*sizes, b.ints(0)))
    b.outputs.append(b.op("Shape", y))
    return y


def duplicates(b):
    x = b.source(1, 2, 3)
    y, alpha = b.operand(x), b.pick(0.1, 0.2)
    first = b.op("LeakyRelu", b.op("Sub", x, y), alpha=alpha)
    again = b.constant(y.array) if y.name in b.constants else y
    second = b.op("LeakyRelu", b.either_way("Sub", x, again), alpha=b.usually(alpha, 0.3))
    return b.op("Concat", first, second, axis=0)


def _inside(b, x):
    return b.op("Identity", b.pick(elementwise, activation, movement, reduce, branch)(b, x))


def branch(b, x=None):
    x = x or b.source(1, 2, 3)
    length = b.op("Gather", b.op("Shape", x), b.constant(0), axis=0)
    same = b.op("Equal", length, b.constant(b.pick(1, 2, x.shape[0]))) if x.rank else None
    condition = b.pick(b.input((), bool), b.constant(b.chance()), same, same)
    bodies, error = {}, 0.0
    for name in ("then_branch", "else_branch"):
        with b.body() as steps:
            y = _inside(b, x)
        bodies[name], error = Body([], steps, [y.name]), max(error, y.error)
    return b.control("If", [condition], error, **bodies)


def loop(b):
    x = b.source(1, 2, 3)
    error = max(x.error, ERRORS[x.dtype])
    with b.body() as steps:
        inputs = [b.parameter(0), b.parameter(True), b.parameter(x.array, error)]
        y = _inside(b, inputs[2])
        y = b.op("Add", y, x) if b.chance(0.3) else y
        outputs = [b.op("Identity", inputs[1]).name, y.name]
    body = Body([tensor.name for tensor in inputs], steps, outputs)
    return b.control("Loop", [b.constant(b.pick(0, 1, 2, 3)), None, x], error, body=body)


PATTERNS = [branch, casts, duplicates, loop, shape_arithmetic, shape_arithmetic]
