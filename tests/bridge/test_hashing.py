import mmh3
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ort_bridge
from ort_bridge import Graph, Node, Value, ValueType, fingerprint


@settings(max_examples=400, derandomize=True, database=None, deadline=None)
@given(st.binary(max_size=200), st.integers(0, 2**32 - 1), st.integers(0, 7))
def test_murmurhash3_equals_the_mmh3_package(data, seed, misalignment):
    view = memoryview(bytes(misalignment) + data)[misalignment:]
    assert ort_bridge.murmurhash3_x86_32(view, seed) == mmh3.hash(data, seed, signed=False)
    assert ort_bridge.murmurhash3_x86_128(view, seed) == mmh3.mmh3_x86_128_digest(data, seed)
    assert ort_bridge.murmurhash3_x64_128(view, seed) == mmh3.mmh3_x64_128_digest(data, seed)


@pytest.mark.parametrize("size", [*range(34), 1_000_003])
def test_every_tail_length(size):
    data = np.random.default_rng(size).bytes(size)
    assert ort_bridge.murmurhash3_x86_32(data) == mmh3.hash(data, signed=False)
    assert ort_bridge.murmurhash3_x86_128(data) == mmh3.mmh3_x86_128_digest(data)
    assert ort_bridge.murmurhash3_x64_128(data) == mmh3.mmh3_x64_128_digest(data)


def gemm(name="a", last=0.0, alpha=1.0, rows="n", op="Gemm", opset=13, swap=False, dtype="f4"):
    weights = np.zeros((300, 300), dtype)
    weights[-1, -1] = last
    x = Value(name + "x", ValueType.tensor(weights.dtype, (rows, 300)))
    y = Value(name + "y")
    inputs = [x, Value.of(name + "w", weights)][:: -1 if swap else 1]
    return Graph([Node(op, inputs, [y], {"alpha": alpha}, "", opset, name)], [x], [y], name)


def test_the_fingerprint_ignores_names():
    assert fingerprint(gemm()) == fingerprint(gemm(name="b", rows="batch"))


def test_the_fingerprint_covers_everything_else():
    changes = {
        "last": 1e-9,
        "alpha": 2.0,
        "rows": 4,
        "op": "X",
        "opset": 9,
        "swap": 1,
        "dtype": "i4",
    }
    prints = {fingerprint(gemm(**{key: value})) for key, value in changes.items()}
    assert len(prints | {fingerprint(gemm())}) == len(changes) + 1
