"""What `run` takes and returns, and what it says when it cannot."""

import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ort_core as ort
from ort_core.errors import Cancelled, InvalidArgument, Unsupported
from tests.support.text_models import parse

MODEL = parse("""g (float[N, 3] x, int64[] k) => (float[N, 3] y, int64[] j)
    { [double] y = Add(x, x) [negate] j = Neg(k) }""")
X, K = np.ones((2, 3), np.float32), np.array(4)


@pytest.fixture(scope="module")
def session():
    return ort.InferenceSession(MODEL, providers=["cpu"])


@pytest.mark.parametrize(
    ("feed", "message"),
    [
        (
            {"x": X},
            r"input 'k' \(tensor\(int64\)\) is missing. Expected \['x', 'k'\], given \['x'\]",
        ),
        ({"x": X, "k": K, "z": K}, "the model has no input 'z'"),
        ({"x": X, "K": K}, "'k' .* is missing; the model has no input 'K'"),
        ({"x": X.astype(float), "k": K}, r"input 'x' has type float64; expected tensor\(float\)"),
        ({"x": X[0], "k": K}, r"input 'x' has shape \[3\]; expected \[N, 3\]: rank 1 instead of 2"),
        ({"x": X.T, "k": K}, "input 'x' .* dimension 1 is 2 instead of 3"),
        ({"x": None, "k": K}, "input 'x' is NoneType"),
        ({"x": [[1, 2, 3], [4]], "k": K}, "input 'x' cannot be read as an array"),
        ({"x": X, "k": [1.5]}, "input 'k' has 1.5 at .0.; expected int64"),
        ([X, K], "the inputs are list; expected a dict"),
        (None, "the inputs are NoneType"),
    ],
)
def test_a_wrong_missing_or_extra_input_is_named(session, feed, message):
    session.run(None, {"x": X, "k": K})
    with pytest.raises(InvalidArgument, match=message):
        session.run(None, feed)


def test_outputs_come_in_the_order_asked_for(session):
    j, y = session.run(["j", "y"], {"x": X, "k": K})
    assert (j.shape, j.item(), y.tolist()) == ((), -4, (2 * X).tolist())
    with pytest.raises(InvalidArgument, match=r"\['z'\]; the model has \['y', 'j'\]"):
        session.run(["z"], {"x": X, "k": K})


def test_inputs_may_be_laid_out_in_any_way(session):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    misaligned = np.frombuffer(b"\0" + x.tobytes(), np.float32, offset=1).reshape(2, 3)
    for form in (
        x.tolist(),
        np.asfortranarray(x),
        x.astype(">f4"),
        misaligned,
        x.repeat(2, 1)[:, ::2],
    ):
        assert session.run(["y"], {"x": form, "k": 1})[0].tolist() == (2 * x).tolist()


@pytest.mark.parametrize("size", [2, 100_000])
@pytest.mark.parametrize("level", [0, 99])
def test_outputs_are_the_callers_own_and_outlive_the_session(size, level):
    model = parse(f"""g (float[N] x) => (float[N] same, float[N] a, float[N] b, float[M] c)
        <int64[1] n = {{{size}}}>
        {{ same = Identity(x) a = Neg(x) b = Identity(a) c = ConstantOfShape(n) }}""")
    options = ort.SessionOptions()
    options.graph_optimization_level = level
    session = ort.InferenceSession(model, options, ["cpu"])
    x = np.ones(size, np.float32)
    for output in session.run(None, {"x": x}):
        output += 5
    outputs = session.run(None, {"x": x})
    del session
    outputs[1] *= 3
    assert [set(output.tolist()) for output in outputs] == [{1}, {-3}, {-1}, {0}]


def test_an_unknown_operator_is_named_with_each_providers_reason():
    model = parse("g (float[2] x) => (float[2] y) { [odd] y = acme.Frob(x) }", imports={"acme": 2})
    with pytest.raises(Unsupported, match=r"(?s)'odd' \(acme.Frob\), opset 2.*CPU.*: no kernel"):
        ort.InferenceSession(model, providers=["cpu"])


def test_many_threads_share_a_session(session):
    def work(rows):
        x = np.full((rows * 500, 3), rows, np.float32)
        return all((session.run(["y"], {"x": x, "k": K})[0] == 2 * rows).all() for _ in range(20))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(24)))


def test_a_growing_input_does_not_leave_a_block_of_each_size_behind():
    session = ort.InferenceSession(MODEL, providers=["cpu"])
    for rows in range(1000, 100_000, 1000):
        session.run(None, {"x": np.ones((rows, 3), np.float32), "k": K})
    assert session._runtime.usage().cached_bytes < 3 * rows * 3 * 4


def test_terminate_stops_runs_until_it_is_cleared(session):
    options = ort.RunOptions()
    options.terminate = True
    with pytest.raises(Cancelled, match="terminate"):
        session.run(None, {"x": X, "k": K}, options)
    options.terminate = False
    assert len(session.run(None, {"x": X, "k": K}, options)) == 2


def test_the_profile_has_a_row_for_each_node(tmp_path):
    options = ort.SessionOptions()
    options.enable_profiling = True
    options.profile_file_prefix = str(tmp_path / "profile")
    session = ort.InferenceSession(MODEL, options, ["cpu"])
    session.run(None, {"x": X, "k": K})
    with open(session.end_profiling()) as file:
        events = json.load(file)
    (run,) = (event for event in events if event["name"] == "model_run")
    nodes = [event for event in events if event["cat"] == "Node"]
    assert {(e["name"], e["args"]["op_name"], e["args"]["provider"]) for e in nodes} == {
        ("double_kernel_time", "Add", "CPUExecutionProvider"),
        ("negate_kernel_time", "Neg", "CPUExecutionProvider"),
    }
    assert all(run["ts"] <= event["ts"] <= run["ts"] + run["dur"] for event in nodes)
    assert session.end_profiling() == ""
