"""What a plan promises whatever its steps: memory, errors, profiles and NumPy kernels."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from ort_core.errors import InvalidArgument, InvalidGraph, Unsupported
from tests.support import models
from tests.support.native_steps import assert_same, native_session, open_session, python_steps
from tests.support.text_models import parse

F32 = np.float32


@pytest.mark.parametrize("level", [0, 99])
def test_work_in_place_never_changes_an_input_a_constant_or_a_value_still_in_use(level):
    text = """
    g (float[2, 2] x, int64[1] flat) => (float[4] a, float[4] b, float[2, 2] c, float[4] d) {
        view = Reshape(x, flat)
        a = Neg(view)
        fixed = Reshape(w, flat)
        b = Neg(fixed)
        c = Abs(x)
        shared = Reshape(c, flat)
        d = Neg(shared)
    }"""
    session = native_session(parse(text, w=np.ones((2, 2), F32)), level=level)
    x = F32([[1, 2], [3, 4]])
    for _ in range(2):
        outputs = session.run(None, {"x": x, "flat": np.array([4])})
        negated = [-1, -2, -3, -4]
        assert [y.tolist() for y in outputs] == [negated, [-1] * 4, [[1, 2], [3, 4]], negated]
    assert x.tolist() == [[1, 2], [3, 4]]


def test_a_numpy_kernel_runs_between_native_steps():
    text = "g (float[] x) => (float[] y) { a = Abs(x) [volume] d = Det(a) y = Neg(d) }"
    with python_steps() as found:
        session = open_session(parse(text))
    assert found == ["Det"]
    with pytest.raises(
        InvalidArgument, match=r": node 'volume' \(Det\): |^node 'volume' \(Det\): "
    ):
        session.run(None, {"x": F32([1, 2])})
    assert session.run(None, {"x": F32([[-2, 0], [0, 3]])})[0] == pytest.approx(-6)


def test_a_bad_attribute_is_refused_when_the_session_is_made():
    text = 'g (float[2] x, int64[2] p) => (float[] y) { [border] y = Pad<mode = "mirror">(x, p) }'
    with pytest.raises(InvalidGraph, match=r"node 'border' \(Pad\).*'mirror'"):
        open_session(parse(text))


def test_a_model_cannot_name_the_private_operators():
    model = parse("g (float[2] x) => (float[2] y) { y = ort.cpu.Chain(x) }", imports={"ort.cpu": 1})
    with pytest.raises(Unsupported, match="reserved"):
        open_session(model)


def test_a_profile_has_a_row_for_each_node_of_a_fused_step(tmp_path):
    text = "g (float[4] x) => (float[4] y) { [a] p = Abs(x) [b] q = Sqrt(p) [c] y = Neg(q) }"
    prefix = str(tmp_path / "profile")
    session = native_session(parse(text), enable_profiling=True, profile_file_prefix=prefix)
    session.run(None, {"x": np.ones(4, F32)})
    rows = json.loads(Path(session.end_profiling()).read_text())
    found = [row["args"]["op_name"] for row in rows if row["cat"] == "Node"]
    assert sorted(filter(None, found)) == ["Abs", "Neg", "Sqrt"]


def test_threads_share_one_plan_while_shapes_change():
    text = "g (float[] x) => (float[] y) { t = Transpose(x) s = Mul(t, t) y = ReduceSum(s, first) }"
    session = native_session(parse(text, first=np.array([0])))

    def check(size):
        x = np.full((size % 7 + 1, size * 50), size, F32)
        expected = np.square(x.T, dtype=float).sum(0, keepdims=True).astype(F32)
        assert_same(session.run(None, {"x": x})[0], expected, 1e-6)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(check, range(200)))


@pytest.mark.full
@pytest.mark.parametrize(
    "name",
    [
        *("minilm", "minilm_int8", "resnet50", "distilgpt2", "whisper_encoder"),
        *("ocr_det", "ocr_rec", "ocr_cls", "silero_vad", "piper"),
    ],
)
def test_a_real_model_touches_no_python_during_a_run(name):
    path = models.get(name).path
    with python_steps() as found:
        open_session(path)
    assert found == []
