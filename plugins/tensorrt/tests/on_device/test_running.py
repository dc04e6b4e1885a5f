"""On a GPU, or on the double."""

import gc
import os

import numpy as np
import onnx
import pytest

import ort_core as ort
from ort_core.errors import Fail, InvalidArgument, OutOfMemory
from ort_core.providers.cache import ArtifactCache
from ort_core.testing import assert_conforms
from plugins.tensorrt.tests import double
from tests.support import models
from tests.support.compilers import (
    CompilerSuite,
    X,
    assert_matches_samples,
    builds,  # noqa: F401
    open_session,
    placement,
    run_scaled_relu,
    scaled_relu,
)
from tests.support.text_models import parse

pytestmark = pytest.mark.full
double_only = pytest.mark.skipif(not double.is_active(), reason="needs the double")
TENSORRT, CUDA, CPU = (f"{name}ExecutionProvider" for name in ("Tensorrt", "CUDA", "CPU"))
EXACT = {"use_tf32": False}
SOME_OPERATORS = "Concat Conv Gelu Reshape TopK lifecycle"
SUPPRESSION = """g (float[1, 3, 4] boxes, float[1, 1, 3] scores) => (int64[?, 3] y)
    <int64[1] most = {3}, float[1] overlap = {0.5}, float[1] least = {0.5}>
    { y = NonMaxSuppression(boxes, scores, most, overlap, least) }"""
BOXES = np.float32([[[0, 0, 1, 1], [0, 2, 1, 3], [0, 4, 1, 5]]])


class TestTensorrt(CompilerSuite):
    provider = "tensorrt"
    build_option = {"trt_builder_optimization_level": 2}  # noqa: RUF012
    run_time_options = {"gpu_mem_limit": 1 << 30, "trt_op_types_to_exclude": "Erf"}  # noqa: RUF012
    without_cache = {"trt_engine_cache_enable": False}  # noqa: RUF012
    exact_options = EXACT

    @pytest.mark.filterwarnings("error::ort_core.errors.ProviderWarning")
    def test_a_precompiled_engine_covers_its_profile_and_no_more(self, builds):  # noqa: F811
        weight = np.arange(300, dtype=np.float32).reshape(3, 100) / 4
        model = parse("g (float[n, 3] x) => (float[n, 100] y) { y = MatMul(x, w) }", 18, w=weight)
        ranges = {"min": "x:2x3", "opt": "x:2x3", "max": "x:4x3"}
        options = {f"trt_profile_{end}_shapes": sizes for end, sizes in ranges.items()}
        data = self.precompiled(model, trt_fp16_enable=True, **options)
        assert builds() == 1
        session = self.open(data, trt_fp16_enable=True)
        for rows in (2, 4):
            x = np.resize(X, (rows, 3))
            np.testing.assert_array_equal(session.run(None, {"x": x})[0], x @ weight)
        with pytest.raises(Fail, match="holds no artifact"):
            session.run(None, {"x": np.resize(X, (5, 3))})
        assert builds() == 0

    def test_what_is_left_to_cuda_is_not_precompiled(self):
        options = ort.SessionOptions(intra_op_num_threads=1)
        options.add_provider("tensorrt", {"trt_op_types_to_exclude": "Relu"})
        options.add_provider("cuda", {})
        data = ort.ModelCompiler(options, parse(scaled_relu(), 18)).compile_to_bytes()
        session = open_session(data, "tensorrt", "cuda")
        where = {op_type: provider for op_type, (provider, _) in placement(session).items()}
        assert where == {"Relu": CUDA, "com.microsoft.EPContext": TENSORRT}
        np.testing.assert_array_equal(session.run(None, {"x": X})[0], np.maximum(X, 0) * 2)

    def check_artifact(self, model):
        if double.is_active():
            import tensorrt_rtx

            size_of_real_engine, _ = tensorrt_rtx.plans[-1]
            assert size_of_real_engine > 0.9 * os.path.getsize(model.path)


@pytest.fixture
def rtx():
    import tensorrt_rtx

    gc.collect()
    yield tensorrt_rtx
    tensorrt_rtx.faults.clear()


def profile(least, best, greatest):
    ends = zip(("min", "opt", "max"), (least, best, greatest), strict=True)
    return {f"trt_profile_{end}_shapes": text for end, text in ends}


def run_rows(session, counts):
    for rows in counts:
        x = np.resize(X, (rows, 3))
        np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.maximum(x, 0) * 2)


def test_it_conforms_on_common_operators():
    assert_conforms("tensorrt", EXACT, operators=SOME_OPERATORS.split(), timeout=600, effort=0.05)


@pytest.mark.long
def test_it_conforms_on_every_operator():
    assert_conforms("tensorrt", EXACT, timeout=600, effort=0.2)


@pytest.mark.long
@pytest.mark.parametrize("name", ["distilgpt2", "whisper_encoder", "ocr_det", "ocr_rec"])
def test_other_real_models_match(name):
    model = models.get(name)
    assert_matches_samples(open_session(model.path, ("tensorrt", EXACT), fallback=True), model)


def test_nodes_are_declined_with_the_parsers_reason_and_their_neighbours_kept():
    session = open_session(
        """g (float[2, 2] x, uint8[2] u) => (float y, uint8[2] v)
            { a = Relu(x) b = Det(a) y = Neg(b) v = Add(u, u) }""",
        "tensorrt",
        fallback=True,
    )
    where = placement(session)
    assert where["Relu"][0] == where["Neg"][0] == TENSORRT
    assert where["Det"] == (CPU, "TensorRT's parser: Det is not supported")
    assert where["Add"][0] == CPU and "UInt8" in where["Add"][1]
    y, v = session.run(None, {"x": np.float32([[2, -1], [0, 3]]), "u": np.uint8([1, 2])})
    assert (y, v.tolist()) == (-6, [2, 4])


@pytest.mark.parametrize("half", [False, True])
def test_a_quantised_scalar_constant_is_built_into_the_engine(half):
    model = """g (float[n] x) => (float[n] y, float w) <int8 q = {7}, float s = {0.5}, int8 z = {0}>
        { w = DequantizeLinear(q, s, z) v = DequantizeLinear(q, s) a = Add(x, w) y = Mul(a, v) }"""
    session = open_session(model, ("tensorrt", {"trt_fp16_enable": half}))
    assert placement(session)["DequantizeLinear"][0] == TENSORRT
    for size in 1, 5:  # two builds
        y, w = session.run(None, {"x": np.full(size, 0.5, np.float32)})
        assert (y.tolist(), w.tolist()) == ([14] * size, 3.5)


def test_a_cache_that_a_node_makes_is_updated_by_another_provider():
    model = parse(
        """g (float[1, 1, 3, 1] x, float[1, 1, 1, 1] new) => (float[1, 1, 3, 1] y)
            { cache = Neg(x) y = TensorScatter(cache, new) }""",
        opset=24,
    )
    session = open_session(model, "tensorrt", fallback=True)
    assert placement(session)["TensorScatter"][0] == CPU
    feeds = {"x": np.ones((1, 1, 3, 1), np.float32), "new": np.float32([[[[5]]]])}
    assert session.run(None, feeds)[0].ravel().tolist() == [5, -1, -1]


CACHE, NEW = np.ones((1, 1, 3, 8), np.float32), np.full((1, 1, 1, 8), 5, np.float32)
UPDATE = """g (float[1, 1, 3, 8] cache, float[1, 1, 1, 8] new, int64[1] at)
    => (float[1, 1, 3, 8] y) {{ {} }}"""


@pytest.mark.parametrize("in_place", [False, True])
def test_a_cache_is_overwritten_only_if_the_output_is_bound_to_it(in_place):
    model = parse(UPDATE.format("y = TensorScatter(cache, new, at)"), 24)
    session, cache = (
        open_session(model, "tensorrt"),
        ort.OrtValue.ortvalue_from_numpy(CACHE, "cuda"),
    )
    binding = session.io_binding()
    binding.bind_ortvalue_input("cache", cache)
    binding.bind_cpu_input("new", NEW)
    binding.bind_cpu_input("at", np.array([1]))
    binding.bind_ortvalue_output("y", cache) if in_place else binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0][0, 0, :, 0].tolist() == [1, 5, 1]
    assert cache.numpy()[0, 0, :, 0].tolist() == [1, 5 if in_place else 1, 1]


def test_a_cache_that_is_no_output_is_updated_by_another_provider():
    model = parse(UPDATE.format("t = TensorScatter(cache, new, at)  y = Neg(t)"), 24)
    session = open_session(model, "tensorrt", fallback=True)
    assert placement(session)["TensorScatter"][0] == CPU
    (y,) = session.run(None, {"cache": CACHE, "new": NEW, "at": np.array([1])})
    assert y[0, 0, :, 0].tolist() == [-1, -5, -1]


def test_small_groups_and_excluded_operators_are_left_to_others():
    model = "g (float[2] x) => (float[2] y) { a = Relu(x) b = Erf(a) c = Neg(b) y = Exp(c) }"
    options = {"trt_op_types_to_exclude": "Erf", "trt_min_subgraph_size": 2}
    where = placement(open_session(model, ("tensorrt", options), fallback=True))
    assert [where[op][0] for op in ("Relu", "Erf", "Neg", "Exp")] == [CPU, CPU, TENSORRT, TENSORRT]
    assert "trt_min_subgraph_size" in where["Relu"][1]


@pytest.mark.parametrize("counts", [range(1, 101), range(100, 0, -1)])
def test_a_profile_widens_in_few_steps_and_the_next_session_starts_there(counts, builds):  # noqa: F811
    run_rows(open_session(scaled_relu("n"), "tensorrt"), counts)
    assert 2 <= builds() <= 8
    run_rows(open_session(scaled_relu("n"), "tensorrt"), [37, 1, 100])
    assert builds() == 0


def test_a_given_profile_is_built_with_the_session_for_every_partition(builds):  # noqa: F811
    options = profile("x:1x3", "x:4x3", "x:16x3") | {"trt_op_types_to_exclude": "Relu"}
    session = open_session(scaled_relu("n"), ("tensorrt", options), fallback=True)
    assert builds() == 1
    run_rows(session, [1, 16, 5])
    assert builds() == 0
    run_rows(session, [17, 1])
    assert builds() == 1


@pytest.mark.parametrize(
    ("shapes", "complaint"),
    [
        (("x:1x3", "", "x:4x3"), "must each give 'x'"),
        (("x:1,3",) * 3, "expected a form like"),
        (("x:2x3", "x:1x3", "x:4x3"), "not between"),
        (("z:1x3",) * 3, "the model's inputs: 'x'"),
        (("x:1x4",) * 3, "the model declares"),
    ],
)
def test_a_bad_profile_is_explained(shapes, complaint):
    with pytest.raises(InvalidArgument, match=complaint):
        open_session(scaled_relu("n"), ("tensorrt", profile(*shapes)))


def test_a_failed_build_gives_the_loggers_reason_and_is_not_repeated(builds):  # noqa: F811
    session = open_session(
        "g (float[a] p, float[b] q) => (float[?] y) { y = Add(p, q) }", "tensorrt"
    )
    for _ in range(2):
        with pytest.raises(Fail, match=r"(?s)could not build.*Error Code"):
            session.run(None, {"p": X[0], "q": X[0, :2]})
    assert builds() == 1


@double_only
def test_a_node_that_parses_but_cannot_be_built_is_declined_with_the_builders_reason():
    where = placement(open_session(SUPPRESSION, "tensorrt", fallback=True))["NonMaxSuppression"]
    assert where[0] == CPU and "has no runners that implement it" in where[1]


@pytest.mark.parametrize(("layout", "reason"), [(1, "ignores layout"), (0, "both its outputs")])
def test_recurrent_layers_that_tensorrt_mishandles_are_declined(layout, reason):
    model = f"""g (float[3, 1, 2] x, float[1, 3, 2] w, float[1, 3, 1] r) => (y, h)
        {{ y, h = GRU<hidden_size = 1, layout = {layout}>(x, w, r) }}"""
    assert reason in placement(open_session(model, "tensorrt", fallback=True))["GRU"][1]


def test_a_loop_that_may_stop_early_is_declined():
    model = """g (float[2] x, bool go) => (float[?, 2] y) <int64 n = {3}> { y = Loop(n, go) <
        body = b (int64 i, bool c) => (bool d, float[2] o) { d = Not(c) o = Neg(x) }> }"""
    session = open_session(model, "tensorrt", fallback=True)
    assert "stops on its condition" in placement(session)["Loop"][1]
    assert session.run(None, {"x": X[0, :2], "go": np.array(True)})[0].tolist() == [[3, 2]]


def test_an_outputs_shape_may_depend_on_the_data(monkeypatch):
    if double.is_active():
        monkeypatch.setattr("tensorrt_rtx.builds_anything", True)
    session = open_session(SUPPRESSION, "tensorrt", fallback=not double.is_active())
    for scores, kept in (([0.9, 0.1, 0.8], [0, 2]), ([0, 0, 0], []), ([0.6, 0.7, 0.8], [2, 1, 0])):
        (y,) = session.run(None, {"boxes": BOXES, "scores": np.float32([[scores]])})
        assert y.shape == (len(kept), 3) and y[:, 2].tolist() == kept


def test_fp16_narrows_products_but_not_a_mask_or_the_interface(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = """g (float[2, 3] x, float[2, 2] m) => (float[2, 2] y, float[2, 2] r)
        <float[3, 2] w = {0.1, 0.2, 0.3, 0.4, 0.5, 0.6}, float floor = {-3e38}>
        { p = MatMul(x, w) r = Relu(p) mask = Mul(m, floor) s = Add(r, mask) y = Softmax(s) }"""
    options = {"trt_fp16_enable": True, "trt_dump_subgraphs": True}
    feeds = {"x": X, "m": np.float32([[0, 1], [1, 1]])}
    outputs = open_session(model, ("tensorrt", options)).run(None, feeds)
    for actual, expected in zip(outputs, open_session(model, "cpu").run(None, feeds), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=2e-3, strict=True)
    (dumped,) = tmp_path.glob("*.onnx")
    operators = [node.op_type for node in onnx.load(dumped).graph.node]
    assert operators == ["Cast", "MatMul", "Relu", "Cast", "Mul", "Add", "Softmax"]


def test_minilm_in_fp16_is_close():
    model = models.get("minilm")
    session = open_session(model.path, ("tensorrt", {"trt_fp16_enable": True}))
    assert_matches_samples(session, model, count=1, tolerance=1e-2)


def test_the_engine_cache_can_be_moved_or_turned_off(tmp_path, builds):  # noqa: F811
    for options in ({"trt_engine_cache_path": tmp_path / "engines"},) * 2:
        run_scaled_relu("tensorrt", options)
    assert builds() == 1 and ArtifactCache(folder=tmp_path / "engines").statistics().entries
    for _ in range(2):
        run_scaled_relu(
            "tensorrt", {"trt_engine_cache_enable": False, "trt_timing_cache_enable": 0}
        )
    assert builds() == 2 and not ArtifactCache().statistics().entries


@pytest.mark.filterwarnings("ignore:.*Timing cache operations are no-ops")
def test_timings_are_kept_and_damaged_ones_replaced(tmp_path, monkeypatch):
    from ort_provider_tensorrt import library

    # TensorRT-RTX has TensorRT's calls for this, though it leaves the cache empty.
    monkeypatch.setattr(library.load(), "has_timing_cache", True)
    run_scaled_relu("tensorrt")
    run_scaled_relu("tensorrt", factor=3)
    assert ArtifactCache().statistics()[1::3] == (3, 1)  # entries and hits
    options = {"trt_timing_cache_path": tmp_path / "timings"}
    run_scaled_relu("tensorrt", options, factor=4)
    (file,) = (tmp_path / "timings").iterdir()
    file.write_bytes(b"damaged")
    run_scaled_relu("tensorrt", options, factor=5)
    assert file.stat().st_size > len(b"damaged")


def test_tensors_pass_to_the_cuda_provider_without_touching_the_host():
    model = "g (float[2, 3] x) => (float[2, 3] y) { a = Neg(x) b = Relu(a) y = Neg(b) }"
    session = open_session(model, ("tensorrt", {"trt_op_types_to_exclude": "Relu"}), "cuda", "cpu")
    plan = session._built.placement
    assert [part.provider for part in plan.partitions] == [TENSORRT, CUDA, TENSORRT]
    assert [copy.value for copy in plan.copies] == ["x", "y"]
    np.testing.assert_array_equal(session.run(None, {"x": X})[0], np.minimum(X, 0))
    if double.is_active():
        import stand_in

        names = ["bytes uploaded", "bytes downloaded", "cuStreamSynchronize"]
        before = np.array([*map(stand_in.counter, names)])
        session.run(None, {"x": X})
        assert ([*map(stand_in.counter, names)] - before).tolist() == [X.nbytes, X.nbytes, 1]


@double_only
def test_a_wider_engine_replaces_the_narrower(rtx):
    session = open_session(scaled_relu("n"), "tensorrt")
    run_rows(session, [2, 3, 40])
    assert len(rtx.engines) == 1
    del session
    gc.collect()
    assert not rtx.engines


@double_only
@pytest.mark.parametrize(
    ("method", "error"), [("create_execution_context", OutOfMemory), ("execute_async_v3", Fail)]
)
def test_a_failure_to_run_gives_the_loggers_reason(rtx, method, error):
    rtx.faults.add(method)
    with pytest.raises(error, match="planted fault"):
        run_scaled_relu("tensorrt")


@double_only
def test_the_double_refuses_what_the_real_bindings_would(rtx):
    with pytest.raises(TypeError, match="deserialize_cuda_engine takes"):
        rtx.Runtime(None).deserialize_cuda_engine("a path")


def test_it_lists_the_gpus():
    ours, cudas = (ort.get_ep_devices([name]) for name in ("tensorrt", "cuda"))
    assert ours[0].ep_name == TENSORRT
    assert [each.device for each in ours] == [each.device for each in cudas]
