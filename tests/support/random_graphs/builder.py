"""Builds a graph while the oracle runs it, so that each new node can be made to fit."""

import contextlib
import functools
import random
from typing import NamedTuple

import numpy as np
import onnx
from onnx import helper, numpy_helper

from tests.support.random_graphs import oracle
from tests.support.random_graphs.oracle import ERRORS, Body, Invalid, Step, require

# Operators whose result jumps: they get only operands that every runtime computes exactly.
JUMPS = {"Floor", "Equal", "Less", "QuantizeLinear", "DynamicQuantizeLinear"}
# Before these opsets, the second input was an attribute.
ATTRIBUTE_UNTIL = {
    "ReduceMean": ("axes", 18),
    "ReduceMax": ("axes", 18),
    "ReduceMin": ("axes", 18),
    "ReduceSum": ("axes", 13),
    "Squeeze": ("axes", 13),
    "Unsqueeze": ("axes", 13),
    "Split": ("split", 13),
}
DOMAINS = {"MatMulNBits": "com.microsoft"}
SIZES = [1, 2, 2, 3, 3, 4, 4, 5, 8, 17]


class Tensor(NamedTuple):
    name: str
    array: np.ndarray
    error: float
    """Of the least precise operator that it came through; 0 if it is exact."""

    shape = property(lambda self: self.array.shape)
    rank = property(lambda self: self.array.ndim)
    dtype = property(lambda self: self.array.dtype)


def code(dtype):
    return helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


@functools.cache
def accepts(op_type, opset, dtypes):
    """Whether ONNX defines the operator for these types of inputs."""
    if not onnx.defs.has(op_type, opset):
        return op_type in DOMAINS and dtypes[0] == np.float32
    formal, bound = onnx.defs.get_schema(op_type, opset).inputs, {}
    for index, dtype in enumerate(dtypes):
        parameter = formal[min(index, len(formal) - 1)]
        if dtype is not None:
            name = f"tensor({onnx.TensorProto.DataType.Name(code(dtype)).lower()})"
            if name not in parameter.types or bound.setdefault(parameter.type_str, name) != name:
                return False
    return True


class Builder:
    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.opset = self.pick(11, 13, 14, 17, 18, 20, 21)
        self.dtype = np.dtype(self.pick(*[np.float32] * 10, np.float64, np.float16))
        self.miss_rate = self.pick(0, 0.03, 0.08, 0.2)
        self.dynamic = {size for size in SIZES if self.chance(0.12)}
        self.has_nan = self.chance(0.05)
        self.values, self.steps, self.tensors = {}, [], []
        self.inputs, self.constants, self.outputs = {}, {}, []
        self.overridable = set()

    def pick(self, *choices):
        return self.random.choice(choices)

    def chance(self, probability=0.5):
        return self.random.random() < probability

    def miss(self):
        """Whether to stray from the pattern here."""
        return self.chance(self.miss_rate)

    def usually(self, right, *wrong):
        return self.pick(*wrong) if self.miss() else right

    def shape(self, *ranks):
        return [self.pick(*SIZES) for _ in range(self.pick(*ranks))]

    def numbers(self, shape, dtype=None):
        dtype = self.dtype if dtype is None else np.dtype(dtype)
        if dtype in ERRORS:
            return np.asarray(self.rng.standard_normal(shape)).astype(dtype)
        if dtype.kind == "b":
            return np.asarray(self.rng.random(shape) < 0.7)
        return np.asarray(self.rng.integers(-120, 120, shape)).astype(dtype)

    def _add(self, array, error=0.0):
        tensor = Tensor(f"v{len(self.values)}", np.asarray(array), error)
        self.values[tensor.name] = tensor.array
        return tensor

    def input(self, shape, dtype=None):
        """Equal sizes get one name, so that they usually change together."""
        array = self.numbers(shape, dtype)
        if array.dtype in ERRORS and array.size:
            array *= self.pick(1, 1, 1, 4, 10)  # so that the tails of activations count too
            if self.has_nan and self.chance(0.4):
                array.flat[self.random.randrange(array.size)] = np.nan
        tensor = self._add(array)
        declared = [f"d{size}" if size in self.dynamic else size for size in array.shape]
        self.inputs[tensor.name] = None if self.chance(0.02) else declared
        return tensor

    def constant(self, array, dtype=None):
        tensor = self._add(np.array(array, dtype))
        self.constants[tensor.name] = tensor.array
        if self.chance(self.miss_rate / 4):
            self.overridable.add(tensor.name)
        return tensor

    def weights(self, shape, dtype=None):
        return self.constant(self.numbers(shape, dtype))

    def ints(self, *items):
        return self.constant(items, np.int64)

    def scalar(self, number, like):
        """Now and then slightly off, or of a rank that widens the result."""
        number = self.usually(number, number * 1.01, -number, number + 1)
        shape = self.usually((), (1,), (1,) * (like.rank + 1), like.shape[-1:])
        return self.constant(np.full(shape, number), like.dtype)

    def operand(self, like, shape=None):
        """Something to combine with `like`: of this shape, or else of any that broadcasts."""
        if shape is None or self.miss():
            shape = [size if self.chance(0.7) else 1 for size in like.shape]
            shape = [self.usually(n, 3) if n == 1 else n for n in shape[self.pick(0, 0, 1, 2, 9) :]]
            shape = self.usually(shape, [1, *shape], [2, *like.shape])
            return self.pick(self.input, self.weights)(shape, like.dtype)
        return self.usually(self.weights, self.input)(shape, like.dtype)

    def source(self, *ranks, dtype=None):
        """An earlier result of one of these ranks, or else a new input."""
        dtype = self.dtype if dtype is None else dtype
        found = [t for t in self.tensors[-3:] if t.rank in ranks and t.dtype == dtype]
        if found and found[-1].array.size and self.chance(0.8):
            return self.pick(found[-1], found[-1], *found)
        return (self.weights if self.chance(0.04) else self.input)(self.shape(*ranks), dtype)

    def op(self, op_type, *inputs, outputs=1, **attributes):
        dtypes = tuple(tensor and tensor.dtype for tensor in inputs)
        moved = self.opset < ATTRIBUTE_UNTIL.get(op_type, ("", 0))[1]
        require(accepts(op_type, self.opset, dtypes[:1] if moved else dtypes))
        error = max(tensor.error for tensor in inputs if tensor)
        require(not (error and op_type in JUMPS))
        for name, item in attributes.items():
            if isinstance(item, float):
                attributes[name] = float(np.float32(item))
        if op_type.endswith("Softmax"):
            attributes["flatten"] = self.opset < 13
        if moved and inputs[1:]:
            self.overridable.discard(inputs[1].name)
        names = [self._add(0).name for _ in range(outputs)]
        step = Step(
            op_type, [tensor.name if tensor else "" for tensor in inputs], names, attributes
        )
        oracle.run([step], self.values)
        results = [self._result(op_type, name, error) for name in names]
        self.steps.append(step)
        self.tensors += results
        if self.chance(self.miss_rate / 2):  # a second reader, which a fusion must not starve
            self.outputs.append(results[0] if self.chance() else self.op("Identity", results[0]))
        return results[0] if outputs == 1 else results

    def _result(self, op_type, name, error):
        array = self.values[name]
        if op_type in ("Shape", "Size", "IsNaN"):
            error = 0.0
        elif array.dtype not in ERRORS:
            require(not error)
        elif op_type in oracle.INEXACT or op_type == "DequantizeLinear" or error:
            error = max(error, ERRORS[array.dtype])
        return Tensor(name, array, error)

    def either_way(self, op_type, a, b):
        """For Add and Mul in any order; for others, the wrong one now and then."""
        swap = self.chance() if op_type in ("Add", "Mul") else self.miss()
        return self.op(op_type, b, a) if swap else self.op(op_type, a, b)

    @contextlib.contextmanager
    def body(self):
        """The steps made inside go to the list that this yields, and are not seen afterwards."""
        outer = self.steps, self.tensors, self.outputs
        self.steps, self.tensors, self.outputs = [], list(self.tensors), []
        try:
            yield self.steps
        finally:
            self.steps, self.tensors, self.outputs = outer

    def control(self, op_type, inputs, error, **bodies):
        step = Step(op_type, [t.name if t else "" for t in inputs], [self._add(0).name], bodies)
        oracle.run([step], self.values)
        self.steps.append(step)
        self.tensors.append(Tensor(step.outputs[0], self.values[step.outputs[0]], error))
        return self.tensors[-1]

    def parameter(self, array, error=0.0):
        """An input of a body."""
        return self._add(array, error)

    def attempt(self, pattern):
        """What a pattern made before it failed stays, as dead nodes or as sources."""
        with contextlib.suppress(Invalid):
            return pattern(self)

    def model(self):
        graph = self._graph(Body([], self.steps, list(dict.fromkeys(t.name for t in self.outputs))))
        for name, shape in self.inputs.items():
            graph.input.append(self._port(name, shape))
        for name, array in self.constants.items():
            tensor = numpy_helper.from_array(array, name)
            if name in self.overridable:
                graph.input.append(self._port(name, array.shape))
            if name in self.overridable or self.chance(0.8):
                graph.initializer.append(tensor)
            else:
                graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid("com.microsoft", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _port(self, name, shape=None):
        return helper.make_tensor_value_info(name, code(self.values[name].dtype), shape)

    def _graph(self, body):
        inputs = [self._port(name, None if i == 2 else ()) for i, name in enumerate(body.inputs)]
        nodes = [self._node(step) for step in body.steps]
        return helper.make_graph(nodes, "g", inputs, [self._port(name) for name in body.outputs])

    def _node(self, step):
        inputs, attributes = list(step.inputs), {}
        attribute, until = ATTRIBUTE_UNTIL.get(step.op_type, ("", 0))
        if self.opset < until and inputs[1:]:
            attributes[attribute] = self.values[inputs.pop()].tolist()
        for name, item in step.attributes.items():
            if isinstance(item, Body):
                attributes[name] = self._graph(item)
            elif isinstance(item, np.ndarray):
                attributes[name] = numpy_helper.from_array(item)
            elif name != "flatten":
                attributes[name] = item
        return helper.make_node(
            step.op_type, inputs, step.outputs, domain=DOMAINS.get(step.op_type), **attributes
        )

    def other_feeds(self):
        """New numbers, and new sizes for the dynamic dimensions, 0 and 1 among them."""
        sizes = {f"d{size}": self.pick(0, 1, 1, 2, 3, 6, 9) for size in sorted(self.dynamic)}
        feeds = {}
        for name, declared in self.inputs.items():
            old = self.values[name]
            shape = [
                self.usually(sizes[size], 1) if size in sizes else size
                for size in (old.shape if declared is None else declared)
            ]
            feeds[name] = self.numbers(shape, old.dtype)
        for name in sorted(self.overridable):
            if self.values[name].dtype in ERRORS and self.values[name].size > 4:
                feeds[name] = self.values[name] * 2
        return feeds
