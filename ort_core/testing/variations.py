"""Cases generated from one that a provider has passed, with the inputs that kernels get wrong.

A variation need not be valid ONNX: the kit drops those that the CPU provider refuses.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TypeAlias

import numpy as np
import onnx
from onnx import numpy_helper

from ort_bridge import dtypes
from ort_bridge.dtypes import Array, DType
from ort_bridge.onnx_export import find_schema
from ort_core.testing.cases import Case, Demand, Sample, describe, make_constant

Feeds: TypeAlias = dict[str, Array]

RANDOM = ("Bernoulli", "Dropout", "Multinomial", "Random")
# ONNX does not say what these give for NaN and infinity, or it hangs on the order of their sums.
_OPEN_FOR_NONFINITE = (
    *("Arg", "TopK", "Hardmax", "Unique", "NonMax", "MaxPool", "GlobalMaxPool", "MaxRoiPool"),
    *("Cast", "BitCast", "Quantize", "DynamicQuantize", "Range", "OneHot", "Sign", "Det", "DFT"),
    *("STFT", "Resize", "Upsample", "GridSample", "RoiAlign", "AffineGrid", "Conv", "DeformConv"),
    *("Attention", "LinearAttention", "LSTM", "GRU", "RNN", "ThresholdedRelu", "Shrink"),
    "ai.onnx.",
)
# New indices may repeat, and then the order of the writes is open.
_OPEN_FOR_NEW_INDICES = ("Scatter", "MaxUnpool", "TensorScatter")
# Nor does it say what the mean of nothing is.
_OPEN_FOR_EMPTY = ("ReduceMean", "GlobalAveragePool", "LayerNormalization")
# Primes, so that no tile or vector divides them. The last is enough to start a kernel's threads.
_RAGGED = ((0, 7), (-1, 37), (-2, 19), (-1, 1031))
_MOST_ELEMENTS = 200_000
_BROADCASTS = (
    ((2, 1, 5), (3, 1)),
    ((), (4, 3)),
    ((4, 3), ()),
    ((5,), (2, 3, 5)),
    ((2, 3, 19), (3, 1)),
    ((1, 0, 3), (2, 1, 1)),
)
_PRODUCTS = (
    ((2, 1, 3, 5), (4, 5, 2)),
    ((5,), (2, 5, 3)),
    ((2, 3, 5), (5,)),
    ((3, 0), (0, 2)),
    ((67, 131), (131, 37)),
)
_TYPES = [np.dtype(name) for name in ("float32", "float64", "float16", "int32", "int64", "uint8")]
_SPECIAL = (np.nan, np.inf, -np.inf, 0.0, -0.0)
_SPECIAL_IN_ANY_ORDER = (np.nan, 0.0, -0.0)


def is_seed(case: Case) -> bool:
    """Whether `Variations` can start from this case."""
    feeds = case.samples[0].feeds.values()
    return (
        bool(feeds)
        and not case.ending
        and case.samples[0].demand is Demand.VALUES
        and not case.operator.startswith(RANDOM)
        and all(isinstance(item, np.ndarray) and 0 < item.size < _MOST_ELEMENTS for item in feeds)
        and len(nodes := onnx.ModelProto.FromString(case.model).graph.node) == 1
        and not any(item.HasField("g") for item in nodes[0].attribute)
        # The NumPy kernels would give the expected values, and here they depart from ONNX.
        and not {"ceil_mode", "count_include_pad"} <= {a.name for a in nodes[0].attribute if a.i}
    )


def _may_sum_before_multiplying(node: onnx.NodeProto) -> bool:
    """An Einsum may give inf * (a + b) or inf * a + inf * b, of which only one may be NaN."""
    if node.op_type != "Einsum" or len(node.input) < 2:
        return False
    terms, arrow, output = node.attribute[0].s.decode().partition("->")
    first, second, *others = map(set, terms.split(","))
    return bool(others or (arrow and (first ^ second) - {*output, " "}))


class Variations:
    def __init__(self, seed: Case) -> None:
        self._seed = seed
        self._random = np.random.default_rng(0)
        self._model = model = onnx.ModelProto.FromString(seed.model)
        self._node = node = model.graph.node[0]
        weights = {item.name: numpy_helper.to_array(item) for item in model.graph.initializer}
        given = {**seed.samples[0].feeds, **weights}
        self._feeds: Feeds = {name: given[name] for name in node.input if name}
        self._first = next(iter(self._feeds))
        opset = next((item.version for item in model.opset_import if item.domain == node.domain), 1)
        self._schema = find_schema(node.op_type, node.domain, opset)
        self._broadcasts = bool(self._schema and "multidirectional" in (self._schema.doc or ""))
        # Axes, shapes and scalars say what to do; the other inputs are what it is done to.
        self._data = [
            name
            for name, item in self._feeds.items()
            if name == self._first
            or self._broadcasts
            or item.ndim > (1 if item.dtype == np.int64 else 0)
        ]
        self._constants = [n for n in self._feeds if n in weights or n not in self._data]
        self._valid: dict[str, Feeds] = {}

    def static(self, other_types: bool) -> Iterator[Case]:
        """Cases whose models fix every size."""
        open_values = self._seed.operator.startswith(_OPEN_FOR_NEW_INDICES)
        for label, feeds in (*self._resized(), *self._broadcast()):
            if self._is_merely_tolerated(feeds):
                continue
            if label == "empty" and self._seed.operator in _OPEN_FOR_EMPTY:
                yield self._case(label, [(feeds, Demand.SHAPES)])
            elif max(item.size for item in feeds.values()) <= _MOST_ELEMENTS:
                case = self._case(label, [(feeds, _demand(open_values))])
                self._valid[case.name] = feeds
                yield case
        if self._feeds[self._first].dtype in dtypes.FLOATS | dtypes.HALVES:
            open_values = self._seed.operator.startswith(_OPEN_FOR_NONFINITE)
            yield self._case("nan_and_infinity", [(self._nonfinite(), _demand(open_values))])
        if other_types:
            for dtype, feeds in self._retyped():
                yield self._case(dtypes.ONNX_NAMES[dtype], [(feeds, Demand.VALUES)])
            yield from self._chained()

    def dynamic(self, passed: Sequence[str]) -> Iterator[Case]:
        """Cases whose sizes change from run to run, made of the `static` ones that have passed."""
        demand = _demand(self._seed.operator.startswith(_OPEN_FOR_NEW_INDICES))
        fitting = [
            (feeds, demand)
            for feeds in (self._feeds, *(self._valid[n] for n in passed if n in self._valid))
            if all(
                item is self._feeds[name]
                if name in self._constants
                else item.ndim == self._feeds[name].ndim
                for name, item in feeds.items()
            )
        ]
        yield self._case("changing_shapes", fitting, dynamic=True)
        fed = [n for n in self._data if n not in self._constants and self._feeds[n].ndim]
        if len(fed) > 1 and (self._broadcasts or self._node.op_type == "MatMul"):
            shapes = {n: (2 + i,) * self._feeds[n].ndim for i, n in enumerate(fed)}
            runs = [(self._reshaped(shapes), Demand.ERROR), (self._feeds, Demand.VALUES)]
            yield self._case("mismatched_shapes", runs, dynamic=True)

    def _is_merely_tolerated(self, feeds: Feeds) -> bool:
        """Whether ONNX forbids these inputs, though the CPU provider runs them."""
        operator, (x, *others) = self._seed.operator, feeds.values()
        attributes = {item.name: item for item in self._node.attribute}
        if operator == "Compress" and x.ndim and others:
            axis = attributes.get("axis")
            length = x.size if axis is None else x.shape[axis.i]
            return others[0].ndim != 1 or len(others[0]) > length
        has_axes = "axes" in attributes or any(item.size for item in others)
        return not x.ndim and (
            operator in ("Compress", "LpNormalization")
            or (operator.startswith("Reduce") and has_axes)
        )

    def _case(
        self,
        label: str,
        runs: Sequence[tuple[Feeds, Demand]],
        dynamic: bool = False,
        nodes: Sequence[onnx.NodeProto] = (),
    ) -> Case:
        first = runs[0][0]
        nodes = nodes or [self._node]
        inputs = [describe(name, item, dynamic) for name, item in first.items()]
        outputs = [onnx.ValueInfoProto(name=name) for n in nodes for name in n.output if name]
        model = onnx.ModelProto(
            ir_version=self._model.ir_version,
            opset_import=self._model.opset_import,
            graph=onnx.GraphProto(name=label, node=nodes, input=inputs, output=outputs),
        )
        fed = make_constant(model, first, self._constants)
        return Case(
            f"{self._seed.name}/{label}",
            self._seed.operator,
            model.SerializeToString(),
            [Sample({name: feeds[name] for name in fed}, None, demand) for feeds, demand in runs],
            optimize=len(nodes) > 1,
            concurrent=dynamic,
            generated=True,
        )

    def _reshaped(self, shapes: Mapping[str, Sequence[int]]) -> Feeds:
        """New elements are drawn from the old, and so stay within the operator's domain."""
        feeds = dict(self._feeds)
        for name, shape in shapes.items():
            if feeds[name].size and tuple(shape) != feeds[name].shape:
                picks = self._random.integers(feeds[name].size, size=shape)
                feeds[name] = np.asarray(feeds[name].ravel()[picks], feeds[name].dtype)
        return feeds

    def _resized(self) -> Iterator[tuple[str, Feeds]]:
        shape = self._feeds[self._first].shape
        for axis, size in ((0, 0), *_RAGGED):
            if -len(shape) <= axis < len(shape):
                # Equal sizes are usually equal for a reason, so they change together. A 1 is not.
                old = shape[axis]
                shapes = {
                    name: [size if dim == old > 1 else dim for dim in self._feeds[name].shape]
                    for name in self._data
                }
                shapes[self._first][axis] = size
                if max(map(np.prod, shapes.values())) <= _MOST_ELEMENTS:
                    yield (f"size_{size}" if size else "empty"), self._reshaped(shapes)
        if shape:
            yield "rank_0", self._reshaped(dict.fromkeys(self._data, ()))

    def _broadcast(self) -> Iterator[tuple[str, Feeds]]:
        if len(self._data) > 1 and (self._broadcasts or self._node.op_type == "MatMul"):
            for pair in _BROADCASTS if self._broadcasts else _PRODUCTS:
                label = "_with_".join("x".join(map(str, shape)) or "scalar" for shape in pair)
                shapes = {name: pair[index % 2] for index, name in enumerate(self._data)}
                yield f"broadcast_{label}", self._reshaped(shapes)

    def _nonfinite(self) -> Feeds:
        feeds = dict(self._feeds)
        special = _SPECIAL_IN_ANY_ORDER if _may_sum_before_multiplying(self._node) else _SPECIAL
        for name in self._data if self._broadcasts else [self._first]:
            if feeds[name].dtype == feeds[self._first].dtype:
                feeds[name] = array = feeds[name].copy()
                places = self._random.permutation(array.size)[: len(special)]
                array.flat[places] = special[: len(places)]
        return feeds

    def _retyped(self) -> Iterator[tuple[DType, Feeds]]:
        original = self._feeds[self._first].dtype
        if self._schema is None or original not in dtypes.FLOATS:
            return
        formal = [item.type_str for item in self._schema.inputs]
        alike = [
            name
            for index, name in enumerate(self._node.input)
            if name and formal[min(index, len(formal) - 1)] == formal[0]
        ]
        for dtype in (*_TYPES, dtypes.BFLOAT16):
            if dtype != original and f"tensor({dtypes.ONNX_NAMES[dtype]})" in (
                self._schema.inputs[0].types
            ):
                yield dtype, self._feeds | {n: retype(self._feeds[n], dtype) for n in alike}

    def _chained(self) -> Iterator[Case]:
        """A value that is both an output and read again, which a kernel must not write over."""
        expected = self._seed.samples[0].expected
        first = self._feeds[self._first]
        if expected and len(self._node.output) == 1 and isinstance(expected[0], np.ndarray):
            same = (expected[0].dtype, expected[0].shape) == (first.dtype, first.shape)
            if same and not self._seed.operator.startswith(_OPEN_FOR_NONFINITE):
                second = onnx.NodeProto()
                second.CopyFrom(self._node)
                second.name, second.input[0] = "second", self._node.output[0]
                second.output[0] += "_again"
                runs = [(self._feeds, Demand.VALUES)]
                yield self._case("chained", runs, nodes=[self._node, second])


def _demand(open_values: bool) -> Demand:
    return Demand.SHAPES if open_values else Demand.VALUES


def retype(array: Array, dtype: DType) -> Array:
    if dtype.kind in "iu":  # small and never 0, so that nothing overflows or divides by zero
        size = np.clip(np.ceil(np.abs(np.nan_to_num(array))), 1, 3)
        array = np.where((array < 0) & (dtype.kind == "i"), -size, size)
    with np.errstate(all="ignore"):
        return np.asarray(array).astype(dtype)
