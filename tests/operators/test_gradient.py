"""Gradient nodes, against central differences of ONNX's reference evaluator."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import ort_core as ort
from ort_core.errors import Unsupported
from tests.support.one_node import floats

FEEDS = {"a": floats(2, 3, dtype=np.float64), "b": floats(3, dtype=np.float64)}
GRADIENT = 'ai.onnx.preview.training.Gradient<xs=["a", "b"], y="{}">(a, b)'


def model(body, outputs):
    imports = '<ir_version: 8, opset_import: ["": 13, "ai.onnx.preview.training": 1]>'
    return onnx.parser.parse_model(
        f"{imports} g (double[2, 3] a, double[3] b) => ({outputs})"
        f"<double two = {{2}}, int64[1] last = {{-1}}> {{ {body} }}"
    )


def central_differences(function, name):
    slopes = np.zeros_like(FEEDS[name])
    for index in np.ndindex(slopes.shape):
        step = np.zeros_like(slopes)
        step[index] = 1e-6
        high, low = (function(FEEDS | {name: FEEDS[name] + s}).sum() for s in (step, -step))
        slopes[index] = (high - low) / 2e-6
    return slopes


@pytest.mark.parametrize(
    "body",
    [
        "c = Add(a, b) d = Mul(c, a) e = Sub(d, b) y = Div(e, b)",
        "c = Exp(a) d = Sum(c, c, two) e = Log(d) f = Sqrt(e) h = Neg(f) y = Pow(h, two)",
        "c = Relu(a) d = Sigmoid(c) e = Tanh(b) y = Mul(d, e)",
        "c = Unsqueeze(b, last) d = MatMul(a, c) e = Transpose(d) f = MatMul(e, a) y = Tanh(f)",
        "c = Gemm<transA=1, alpha=0.5, beta=2.0>(a, a, b) d = Gemm<transB=1>(a, c) y = Tanh(d)",
        "c = ReduceMean<axes=[0], keepdims=0>(a) d = Mul(c, b) e = ReduceSum(d) y = Tanh(e)",
        "s = Shape(a) c = Expand(b, s) d = Mul(c, a) e = ReduceSum<keepdims=0>(d, last) y = Exp(e)",
        "c = Unsqueeze(a, last) d = Transpose<perm=[1, 2, 0]>(c) e = Exp(d) y = Reshape(e, last)",
    ],
)
def test_gradient_of_the_sum(body):
    forward = ReferenceEvaluator(model(body, "y"))
    session = ort.InferenceSession(model(f"{body} da, db = {GRADIENT.format('y')}", "da, db"))
    for name, slopes in zip(FEEDS, session.run(None, FEEDS), strict=True):
        expected = central_differences(lambda feeds: forward.run(None, feeds)[0], name)
        np.testing.assert_allclose(slopes, expected, rtol=1e-5, atol=1e-7, strict=True)


def test_second_derivative():
    body = f"""c = Mul(a, a) y = Mul(c, b)
        da, db = {GRADIENT.format("y")} daa, dab = {GRADIENT.format("da")}"""
    daa, dab = ort.InferenceSession(model(body, "daa, dab")).run(None, FEEDS)
    np.testing.assert_allclose(daa, np.tile(2 * FEEDS["b"], (2, 1)))
    np.testing.assert_allclose(dab, 2 * FEEDS["a"].sum(0))


def test_an_operator_without_a_rule_is_named():
    with pytest.raises(Unsupported, match=r"cannot differentiate.*Atan"):
        ort.InferenceSession(model(f"y = Atan(a) da, db = {GRADIENT.format('y')}", "da, db"))
