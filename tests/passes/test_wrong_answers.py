"""Graphs on which other runtimes gave wrong answers, and more of the same kinds.

Each is run with the optimiser off and on, with its operands as inputs and as constants.
"""

import math

import numpy as np
import pytest

from ort_bridge import dtypes
from tests.support.text_models import parse, run

F32, F64 = np.float32, np.float64
INF, NAN = math.inf, math.nan


def numbers(*shape, dtype=F32):
    return np.random.default_rng(shape).standard_normal(shape).astype(dtype)


@pytest.fixture(
    params=[(0, "fed"), (99, "fed"), (99, "weights"), (99, "constant")],
    ids=lambda p: f"{p[1]}-{p[0]}",
)
def compute(request):
    """Runs a graph's body on named arrays, and returns `y`. The first array is the data."""
    level, mode = request.param

    def compute(body, opset=21, outputs="y", **arrays):
        names = list(arrays)[: {"fed": None, "weights": 1, "constant": 0}[mode]]
        feeds = {name: np.asarray(arrays.pop(name)) for name in names}
        inputs = ", ".join(
            f"{dtypes.ONNX_NAMES[x.dtype]}{list(x.shape) or ''} {name}" for name, x in feeds.items()
        )
        results = run(
            parse(f"g ({inputs}) => ({outputs}) {{ {body} }}", opset, **arrays), feeds, level
        )
        return results[0] if len(results) == 1 else results

    return compute


def assert_close(actual, expected, rtol=1e-5, atol=1e-6):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol, atol)


@pytest.mark.parametrize(
    ("x", "types", "expected"),
    [
        pytest.param(F64([0.1]), "float double", [0.10000000149011612], id="onnxruntime-17565"),
        pytest.param(F32([1 / 3]), "bfloat16 float", [0.333984375], id="onnxruntime-9915"),
        pytest.param(F32([1e-12, 123456.7]), "float16 float", [0, INF], id="onnxruntime-8787"),
        pytest.param(F32([1.7, -1.7]), "int32 float", [1, -1], id="onnxruntime-4039"),
        pytest.param(np.int64([-1, 0, 256]), "bool int32", [1, 0, 1], id="tvm-13048"),
        pytest.param(np.int32([-1]), "uint32 int64", [4294967295], id="sign"),
        pytest.param(F32([0.5, 1.5]), "int64 bool", [False, True], id="fraction"),
        pytest.param(np.int64([2**24 + 1]), "float int64", [2**24], id="precision"),
        pytest.param(np.int32([200]), "int8 int32", [-56], id="width"),
    ],
)
def test_a_cast_that_loses_something_is_kept(compute, x, types, expected):
    codes = {name: dtypes.CODES[dtype] for dtype, name in dtypes.ONNX_NAMES.items()}
    middle, last = (codes[name] for name in types.split())
    y = compute(f"m = Cast<to = {middle}>(x)  y = Cast<to = {last}>(m)", x=x)
    assert (y.dtype, y.tolist()) == (dtypes.BY_CODE[last], expected)


def test_a_models_own_rounding_between_half_precision_operators_is_kept(compute):
    body = "h = Cast<to = 10>(x)  n = Abs(h)  s = Sqrt(n)  y = Cast<to = 1>(s)"
    assert compute(body, x=F32([1e-12, 123456.7, 4])).tolist() == [0, INF, 2]


@pytest.mark.parametrize("dtype", [F32, F64])
@pytest.mark.parametrize("perm", [[0, 1], [1, 0]], ids=["onnxruntime-32228", "onnxruntime-28136"])
def test_a_transpose_before_a_product_follows_its_permutation(compute, perm, dtype):
    a, b, c = numbers(3, 3, dtype=dtype), numbers(3, 4, dtype=dtype), numbers(4, dtype=dtype)
    y = compute(f"t = Transpose<perm = {perm}>(a)  p = MatMul(t, b)  y = Add(p, c)", a=a, b=b, c=c)
    assert y.dtype == dtype
    assert_close(y, a.transpose(perm) @ b + c, atol=10 * np.finfo(dtype).eps)


@pytest.mark.parametrize("perm", [[1, 0, 2], [2, 1, 0], [0, 2, 1]], ids=str)
def test_a_transpose_of_batch_axes_is_not_one_of_the_matrix(compute, perm):
    a, b = numbers(3, 3, 3), numbers(3, 3)
    y = compute(f"t = Transpose<perm = {perm}>(a)  y = MatMul(t, b)", a=a, b=b)
    assert_close(y, a.transpose(perm) @ b)


@pytest.mark.parametrize("shape", [(4, 1), (1,), (2, 1, 4), (4, 4)], ids=str)
def test_what_is_added_to_a_product_need_not_be_a_bias(compute, shape):
    a, b, c = numbers(4, 3), numbers(3, 4), numbers(*shape)
    assert_close(compute("p = MatMul(a, b)  y = Sub(c, p)", a=a, b=b, c=c), c - a @ b)
    assert_close(compute("p = MatMul(a, b)  y = Add(c, p)", a=a, b=b, c=c), c + a @ b)


@pytest.mark.parametrize(
    ("body", "shape", "axis"), [("p = MatMul(x, w)", (4, 4), 0), ("p = Conv(x, w)", (4,) * 4, 1)]
)
def test_a_bias_at_opset_6_lies_along_the_axis_that_is_named(compute, body, shape, axis):
    x, w = np.zeros(shape, F32), np.zeros((4, 4, 1, 1)[: len(shape)], F32)
    y = compute(
        f"{body}  y = Add<broadcast = 1, axis = {axis}>(p, b)", 6, x=x, w=w, b=F32(range(4))
    )
    assert y.tolist() == np.indices(shape)[axis].tolist()


def test_adding_and_subtracting_a_large_number_rounds(compute):
    body = "p = MatMul(x, w)  a = Add(p, magic)  y = Sub(a, magic)"
    y = compute(body, x=F32([[1]]), w=F32([[0.4, 1.6, -2.7]]), magic=F32(1.5 * 2**23))
    assert y.tolist() == [[0, 2, -3]]


@pytest.mark.parametrize("fill", [-INF, NAN])
def test_attention_weights_of_zero_still_meet_a_nan_value(compute, fill):
    body = """s = MatMul(q, k)  m = Add(s, mask)  p = Softmax(m)  nan = IsNaN(p)
        zero = Constant<value_float = 0.0>()  w = Where(nan, zero, p)  y = MatMul(w, v)"""
    mask, v = F32([[0, -INF], [fill, fill]]), F32([[1, 2], [3, NAN]])
    y = compute(body, q=numbers(2, 4), k=numbers(4, 2), mask=mask, v=v)
    assert_close(y, [[1, NAN], [0, NAN]])


def test_a_product_over_nothing_is_its_bias(compute):
    y = compute("p = MatMul(a, b)  y = Add(p, c)", a=numbers(2, 0), b=numbers(0, 2), c=F32([1, 2]))
    assert y.tolist() == [[1, 2], [1, 2]]


def test_a_second_reader_sees_the_value_before_the_activation(compute):
    x, w = numbers(1, 2, 3, 3), numbers(4, 2, 1, 1)
    y, c = compute("c = Conv(x, w)  r = Relu(c)  y = Add(r, c)", outputs="y, c", x=x, w=w)
    expected = np.einsum("nchw,mc->nmhw", x, w[..., 0, 0])
    assert_close(c, expected)
    assert_close(y, expected.clip(0) + expected)


def test_a_shift_before_a_padded_convolution_does_not_reach_the_padding(compute):
    x, w = np.zeros((1, 1, 3), F32), np.ones((1, 1, 3), F32)
    y = compute("s = Add(x, one)  y = Conv<pads = [1, 1]>(s, w)", x=x, w=w, one=F32(1))
    assert y.tolist() == [[[2, 3, 2]]]


def test_zeros_padded_before_a_max_pool_count(compute):  # onnxruntime-24737
    body = "p = Pad(x, pads)  y = MaxPool<kernel_shape = [2, 2]>(p)"
    y = compute(body, x=np.full((1, 1, 2, 2), -1, F32), pads=[0, 0, 1, 1] * 2)
    assert y.tolist() == [[[[0, 0, 0], [0, -1, 0], [0, 0, 0]]]]


def test_zeros_padded_before_an_average_pool_count(compute):
    body = "p = Pad(x, pads)  y = AveragePool<kernel_shape = [2]>(p)"
    assert compute(body, x=F32([[[4, 4]]]), pads=[0, 0, 1] * 2).tolist() == [[[2, 4, 2]]]


@pytest.mark.parametrize("dtype", [F64, F32, np.float16, np.int32])
@pytest.mark.parametrize(("low", "high"), [(-1, 1), (-3, -2), (2, 1)])
def test_relu_then_clip_in_any_type(compute, dtype, low, high):  # onnxruntime-11836
    x = np.array([-4, -1, 0, 1, 5], dtype)
    y = compute("r = Relu(x)  y = Clip(r, low, high)", x=x, low=dtype(low), high=dtype(high))
    assert y.dtype == dtype
    assert y.tolist() == [min(max(n, 0, low), high) for n in x.tolist()]


def test_a_reshape_may_feed_the_target_of_another(compute):  # onnxruntime-32105
    x = numbers(6)
    y = compute("t = Reshape(shape, flat)  y = Reshape(x, t)", x=x, shape=[[2], [3]], flat=[-1])
    assert y.tolist() == x.reshape(2, 3).tolist()


def test_a_zero_in_a_second_reshape_refers_to_the_first(compute):
    y = compute("a = Reshape(x, s)  y = Reshape(a, t)", x=numbers(2, 6), s=[3, 4], t=[0, -1])
    assert y.shape == (3, 4)


def spelled_out_norm(keepdims=1, axis=-1):
    mean = f"ReduceMean<axes = [{axis}], keepdims = {keepdims}>"
    return f"""two = Constant<value_float = 2.0>()  epsilon = Constant<value_float = 1e-5>()
        m = {mean}(x)  d = Sub(x, m)  p = Pow(d, two)  v = {mean}(p)
        e = Add(v, epsilon)  s = Sqrt(e)  n = Div(d, s)  g = Mul(n, scale)  y = Add(g, bias)"""


@pytest.mark.parametrize(
    ("shape", "scale", "keepdims", "axis"),
    [
        pytest.param((4, 4), (4,), 0, -1, id="onnxruntime-30513"),
        pytest.param((4,), (4,), 1, -1, id="onnxruntime-31147"),
        pytest.param((4, 4), (4,), 1, 0, id="first-axis"),
        pytest.param((4, 4), (4, 1), 1, -1, id="scale-by-row"),
        pytest.param((4,), (2, 4), 1, -1, id="scale-widens"),
        pytest.param((0, 4), (4,), 1, -1, id="empty"),
    ],
)
def test_a_spelled_out_layer_norm_follows_plain_broadcasting(compute, shape, scale, keepdims, axis):
    x, scale, bias = numbers(*shape), numbers(*scale) + 2, numbers(4)
    d = x - x.mean(axis, keepdims=bool(keepdims))
    expected = d / np.sqrt((d * d).mean(axis, keepdims=bool(keepdims)) + 1e-5) * scale + bias
    y = compute(spelled_out_norm(keepdims, axis), 17, x=x, scale=scale, bias=bias)
    assert_close(y, expected)


@pytest.mark.parametrize("body", [spelled_out_norm(), "y = LayerNormalization(x, scale, bias)"])
def test_a_layer_norm_does_not_cancel_around_a_large_mean(compute, body):
    signs = np.tile(F32([1, -1]), 32)
    y = compute(body, 17, x=signs + 10_000, scale=np.ones(64, F32), bias=np.zeros(64, F32))
    assert_close(y, signs, 1e-4)


@pytest.mark.parametrize("op_type", ["ReduceMax", "ReduceMin", "ReduceSum", "ReduceLogSumExp"])
def test_a_reduction_keeps_nan_wherever_it_is(compute, op_type):  # onnxruntime-10514
    assert np.isnan(compute(f"y = {op_type}(x)", x=F32([NAN, NAN, NAN, 42])))
    x = np.where(np.eye(37, dtype=bool), F32(NAN), F32(42))
    for axis in (0, 1):
        assert np.isnan(compute(f"y = {op_type}(x, axes)", x=x, axes=[axis])).all()


@pytest.mark.parametrize("node", ["Relu(x)", "Max(x, one)", "Min(one, x)", "Clip(x, one, one)"])
def test_an_activation_keeps_nan_alone_and_fused(compute, node):
    a, w = np.full((1, 1), NAN, F32), np.ones((1, 19), F32)
    assert np.isnan(compute(f"y = {node}", x=a * w, one=F32(1))).all()
    assert np.isnan(compute(f"x = MatMul(a, w)  y = {node}", a=a, w=w, one=F32(1))).all()


def test_a_product_with_zero_keeps_nan(compute):
    assert np.isnan(compute("y = Mul(x, zero)", x=F32([NAN, INF]), zero=F32(0))).all()


def test_adding_zero_clears_the_sign_of_zero(compute):
    body = "a = Add(x, zero)  y = Reciprocal(a)"
    assert compute(body, x=F32([-0.0]), zero=F32(0)).tolist() == [INF]


def test_a_long_sum_does_not_drift(compute):  # onnxruntime-28450
    body = "x = ConstantOfShape<value = float[1] {0.1}>(shape)  y = ReduceSum<keepdims = 0>(x)"
    assert_close(compute(body, shape=[20_000_000]), 2e6)


@pytest.mark.parametrize(
    ("node", "shape", "expected"),
    [
        ("ReduceSum<axes = [0]>", (1_000_000, 2), 1e5),
        ("ReduceMean<axes = [0]>", (1_000_000, 2), 0.1),
        ("ReduceSumSquare<axes = [1]>", (2, 1_000_000), 1e4),
        ("GlobalAveragePool", (1, 2, 1000, 1000), 0.1),
        ("Softmax", (2, 1_000_000), 1e-6),
    ],
)
def test_no_long_reduction_drifts(compute, node, shape, expected):
    y = compute(f"y = {node}(x)", 12, x=np.full(shape, 0.1, F32))
    np.testing.assert_allclose([y.min(), y.max()], expected, 2e-5)


def test_a_half_precision_mean_does_not_overflow(compute):
    assert compute("y = ReduceMean(x)", x=np.full(5000, 300, np.float16)).tolist() == [300]


def test_exponentials_in_a_reduction_do_not_overflow(compute):  # openvino-35648
    x = F32([[200, -10, 1], [-200, -300, -INF]])
    assert compute("y = ReduceLogSumExp(x, axes)", x=x, axes=[1]).tolist() == [[200], [-200]]
    assert_close(compute("y = Softmax(x)", x=x), [[1, 0, 0], [1, 0, 0]])
    assert_close(compute("y = LogSoftmax(x)", x=x), [[0, -210, -199], [0, -100, -INF]])


@pytest.mark.parametrize("op_type", ["Min", "Max", "Sum", "Mean"])
def test_variadic_operators_broadcast(compute, op_type):  # tvm-18592
    a, b = numbers(30), numbers(1)
    expected = getattr(np, op_type.lower())(np.broadcast_arrays(a, b), axis=0)
    assert_close(compute(f"y = {op_type}(a, b)", a=a, b=b), expected)


def sigmoid(x):
    return math.exp(min(x, 0)) / (1 + math.exp(-abs(x)))


def gelu_tanh(x):
    return x * sigmoid(math.sqrt(8 / math.pi) * (x + 0.044715 * x**3))


TAILS = {
    "Sigmoid(x)": sigmoid,
    "Tanh(x)": math.tanh,
    "Erf(x)": math.erf,
    "Exp(x)": lambda x: math.exp(x) if x < 88.7 else INF,
    "Softplus(x)": lambda x: max(x, 0) + math.log1p(math.exp(-abs(x))),
    "Elu(x)": lambda x: x if x > 0 else math.expm1(x),
    "Gelu(x)": lambda x: x / 2 * math.erfc(-x / math.sqrt(2)),
    'Gelu<approximate = "tanh">(x)': gelu_tanh,
}


@pytest.mark.parametrize("node", TAILS)
def test_an_approximation_is_right_in_its_tails(compute, node):
    magnitudes = [1e-30, 1e-8, 1e-3, 0.5, 4, 6, 9, 20, 80, 90, 200, 1e4, 1e20, 3e38]
    x = F32([sign * n for n in magnitudes for sign in (1, -1)])
    # GELU is defined with 1 + erf, in which float32 has nothing left below this.
    atol = np.where(x < -0.4, 1e-6, 0) if "Gelu" in node else 1e-37
    y, expected = compute(f"y = {node}", x=x), F32([TAILS[node](n) for n in x.tolist()])
    assert np.isclose(y, expected, 1e-5, atol).all(), np.stack([x, y, expected], 1)
