"""What the tests of the compiling providers, TensorRT and CANN, have in common."""

import contextlib
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest

import ort_core as ort
from ort_core.providers.cache import ArtifactCache
from tests.support import models
from tests.support.text_models import parse

ROOT = Path(__file__).parents[2]
BUILD_LINE = "compiling for"
X = np.arange(-3, 3, dtype=np.float32).reshape(2, 3)
# onnxruntime fails some of the conformance kit's cases of these.
_NOT_AS_SPECIFIED = {"LRN", "LogSoftmax", "MaxUnpool", "ReduceMax", "ReduceMin", "Resize", "STFT"}
_NOT_AS_SPECIFIED |= {"Tanh"}  # off by five last places near 1, which 1 + tanh lays bare
_NOT_AS_SPECIFIED |= {"ConvInteger"}  # refuses a zero point for each filter
_NOT_AS_SPECIFIED |= {"MeanVarianceNormalization"}  # adds no epsilon, so equal elements give NaN


def run_onnx(model):
    """A function from feeds to outputs by name, for a stand-in device to compute with.

    onnxruntime does the work, or the CPU provider where it refuses the model or its types.
    """
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime
    from onnxruntime.capi import onnxruntime_pybind11_state as errors

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = None
    ports = [*model.graph.input, *model.graph.output]
    plain = all(info.type.tensor_type.elem_type < onnx.TensorProto.BFLOAT16 for info in ports)
    if plain and _NOT_AS_SPECIFIED.isdisjoint(node.op_type for node in model.graph.node):
        with contextlib.suppress(errors.Fail, errors.InvalidGraph, errors.NotImplemented):
            session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    if session is None:
        quiet = ort.SessionOptions()
        quiet.intra_op_num_threads = 1
        session = ort.InferenceSession(model.SerializeToString(), quiet, ["cpu"])
    names = [info.name for info in model.graph.output]
    return lambda feeds: dict(zip(names, map(np.asarray, session.run(names, feeds)), strict=True))


def python(*arguments, env=None):
    """What a new interpreter prints. It must succeed."""
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=ROOT, env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"status {done.returncode}\n{done.stdout}{done.stderr[-6000:]}"
    return done.stdout + done.stderr


def open_session(model, *providers, fallback=False):
    """A session that logs its builds. `model` may be a graph in ONNX's text syntax."""
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 1, 1
    if not fallback:
        options.add_session_config_entry("session.disable_cpu_ep_fallback", "1")
    model = parse(model, 18) if isinstance(model, str) else model
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else model
    return ort.InferenceSession(source, options, list(providers))


def placement(session):
    """For each operator: its provider, and the reasons of those that declined it."""
    return {
        node.op_type: (part.provider, " ".join(node.declined.values()))
        for part in session._built.placement.partitions
        for node in part.nodes
    }


def squeezenet(size=224):
    """SqueezeNet 1.1 as ONNX ships it, with seeded random weights in place of its uniform ones."""
    model = onnx.load(Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx")
    graph, random = model.graph, np.random.default_rng(0)
    constants = {item.name: onnx.numpy_helper.to_array(item) for item in graph.initializer}
    for node in [node for node in graph.node if node.op_type == "ConstantOfShape"]:
        shape = constants.pop(node.input[0])
        spread = np.sqrt(2 / np.prod(shape[1:])) if len(shape) > 1 else 0.1
        constants[node.output[0]] = random.normal(0, spread, shape).astype(np.float32)
        graph.node.remove(node)
    image = random.normal(size=(1, 3, size, size)).astype(np.float32)
    inputs = [onnx.helper.make_tensor_value_info("data_0", onnx.TensorProto.FLOAT, image.shape)]
    weights = [onnx.numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = onnx.helper.make_graph(graph.node, "squeezenet", inputs, graph.output, weights)
    model = onnx.helper.make_model(graph, opset_imports=model.opset_import, ir_version=7)
    return model, {"data_0": image}


def scaled_relu(rows="2", factor=2, name="x"):
    return f"""g (float[{rows}, 3] {name}) => (float[{rows}, 3] y) <float k = {{{factor}}}>
        {{ t = Relu({name}) y = Mul(t, k) }}"""


def run_scaled_relu(provider, options=None, rows=2, factor=2, name="x"):
    session = open_session(scaled_relu(rows, factor, name), (provider, options or {}))
    x = np.resize(X, (rows, 3))
    np.testing.assert_array_equal(session.run(None, {name: x})[0], np.maximum(x, 0) * factor)


def builds_in_new_process(provider, env):
    script = f"from {__name__} import *; run_scaled_relu({provider!r})"
    return python("-c", script, env=env).count(BUILD_LINE)


def refusal(provider, env, setup=""):
    """The message of the ProviderUnavailableError that a new process gets."""
    script = f"""from {__name__} import *; {setup}
with pytest.raises(ort.errors.ProviderUnavailableError) as raised: run_scaled_relu({provider!r})
print(raised.value)"""
    return python("-c", script, env=env)


def assert_matches_samples(session, model, count=None, tolerance=1e-4):
    for sample in model.samples()[:count]:
        outputs = session.run(list(sample.expected), sample.feeds)
        for actual, expected in zip(outputs, sample.expected.values(), strict=True):
            assert models.relative_error(actual, expected) < tolerance


@pytest.fixture(autouse=True)
def builds(tmp_path, monkeypatch, capfd):
    """Gives the test an empty cache. Call it for the number of builds since the last call."""
    monkeypatch.setenv("ORT_CACHE_DIR", str(tmp_path / "cache"))
    return lambda: capfd.readouterr().err.count(BUILD_LINE)


class CompilerSuite:
    """What holds for both providers, on a device or its stand-in."""

    provider: str
    build_option: dict
    """Changes the artifact."""
    run_time_options: dict
    """Do not."""
    without_cache: dict
    exact_options: dict
    """Keep float32 arithmetic in float32."""

    def open(self, model, fallback=False, **options):
        return open_session(model, (self.provider, self.exact_options | options), fallback=fallback)

    def test_squeezenet_matches_the_cpu_provider(self):
        model, feeds = squeezenet()
        (expected,) = open_session(model, "cpu").run(None, feeds)
        assert expected.std() > 1e-4
        assert models.relative_error(self.open(model).run(None, feeds)[0], expected) < 1e-4

    @pytest.mark.parametrize("name", ["resnet50", "minilm"])
    def test_a_real_model_is_one_partition_that_is_compiled_once(self, name, builds):
        model = models.get(name)
        for expected_builds in (1, 0):
            session = self.open(model.path)
            assert len(session._built.placement.partitions) == 1
            assert_matches_samples(session, model, count=1)
            assert builds() == expected_builds
        self.check_artifact(model)

    def check_artifact(self, model):
        """Further checks on what was last built, for this real model."""

    def test_a_changed_weight_shape_or_option_misses_the_cache(self, builds):
        for change in ({}, {"factor": 3}, {"rows": 4}, {"options": self.build_option}):
            run_scaled_relu(self.provider, **change)
            assert builds() == 1

    def test_other_names_and_run_time_options_hit_the_cache(self, builds, tmp_path):
        run_scaled_relu(self.provider)
        run_scaled_relu(self.provider, self.run_time_options, name="renamed")
        onnx.save(parse(scaled_relu(), 18), tmp_path / "a.onnx")
        open_session(tmp_path / "a.onnx", self.provider)
        open_session((tmp_path / "a.onnx").rename(tmp_path / "b.onnx"), self.provider)
        assert builds() == 1

    def test_a_corrupt_entry_is_rebuilt(self, builds):
        run_scaled_relu(self.provider)
        for path in ArtifactCache().folder.glob("*.ortcache"):
            path.write_bytes(path.read_bytes()[:-9] + b"corrupted")
        for _ in range(2):
            run_scaled_relu(self.provider)
        assert builds() == 2

    def test_an_intact_entry_that_the_library_refuses_is_rebuilt(self, capfd, monkeypatch):
        store = ArtifactCache.store
        with monkeypatch.context() as patch:
            patch.setattr(ArtifactCache, "store", lambda self, key, _: store(self, key, b"?" * 99))
            run_scaled_relu(self.provider)
        capfd.readouterr()
        for _ in range(2):
            run_scaled_relu(self.provider)
        log = capfd.readouterr().err
        assert log.count(BUILD_LINE) == log.count("cached artifact was refused") == 1

    def test_two_processes_can_build_at_once(self, builds):
        with ThreadPoolExecutor(2) as pool:
            counts = list(pool.map(builds_in_new_process, [self.provider] * 2, [None] * 2))
        assert sum(counts) >= 1
        run_scaled_relu(self.provider)
        assert builds() == 0

    def precompiled(self, model, **options):
        given = ort.SessionOptions(intra_op_num_threads=1, log_severity_level=1)
        given.add_provider(self.provider, self.exact_options | options)
        flags = ort.OrtCompileApiFlags.ERROR_IF_NO_NODES_COMPILED
        model = parse(model, 18) if isinstance(model, str) else model
        level = given.graph_optimization_level
        compiler = ort.ModelCompiler(given, model, flags=flags, graph_optimization_level=level)
        return compiler.compile_to_bytes()

    @pytest.mark.filterwarnings("error::ort_core.errors.ProviderWarning")  # of weights kept
    def test_a_precompiled_model_runs_with_no_build_and_no_weights(self, builds):
        model, feeds = squeezenet(64)
        (expected,) = open_session(model, "cpu").run(None, feeds)
        data = self.precompiled(model, **self.without_cache)
        assert builds() == 1
        graph = onnx.load_from_string(data).graph
        assert ([node.op_type for node in graph.node], len(graph.initializer)) == (["EPContext"], 0)
        assert models.relative_error(self.open(data).run(None, feeds)[0], expected) < 1e-4
        assert builds() == 0
        with pytest.raises(ort.errors.InvalidGraph, match=f"option {min(self.build_option)}="):
            self.open(data, **self.build_option)

    def test_precompiling_needs_the_shapes(self):
        with pytest.raises(ort.errors.InvalidArgument, match="--shape"):
            self.precompiled(scaled_relu("n"))

    def test_threads_with_different_shapes_get_their_own_results(self):
        session = self.open(scaled_relu("n"))

        def check(index):
            x = np.resize(X + index, (1 + index % 11, 3))
            np.testing.assert_array_equal(session.run(None, {"x": x})[0], np.maximum(x, 0) * 2)

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(check, range(60)))

    def test_names_may_hold_anything(self):
        model = parse("g (float[n, 3] a, float[n, 3] b) => (float[n, 3] y) { y = Sub(a, b) }", 18)
        names = ["output_0", "a:1,2;$(b) \u00e9"]
        for index, name in enumerate(names):
            model.graph.input[index].name = model.graph.node[0].input[index] = name
        model.graph.node[0].name = "x:0;y"
        (y,) = self.open(model).run(None, dict(zip(names, [X, X * 3], strict=True)))
        np.testing.assert_array_equal(y, X * -2)

    def test_an_input_may_give_a_shape(self):
        session = self.open("""g (float[2, 3] x, int64[2] s) => (float[?, ?] y)
            { t = Neg(x) y = Reshape(t, s) }""")
        for shape in ([3, 2], [1, 6], [6, 1], [-1, 2], [3, 2]):
            (y,) = session.run(None, {"x": X, "s": np.array(shape)})
            np.testing.assert_array_equal(y, -X.reshape(shape), strict=True)

    def test_a_decoder_may_start_from_an_empty_cache(self):
        session = self.open("""g (float[n, 3] past, float[2, 3] x) => (float[?, 3] y)
            { t = Abs(x) y = Concat<axis = 0>(past, t) }""")
        past = X[:0]
        for step in range(1, 4):
            (past,) = session.run(None, {"past": past, "x": X})
            np.testing.assert_array_equal(past, np.tile(abs(X), (step, 1)))

    def test_an_empty_batch_gives_an_empty_result(self):
        (y,) = self.open(scaled_relu("n")).run(None, {"x": X[:0]})
        assert (y.shape, y.dtype) == ((0, 3), np.float32)

    def test_float64_is_declined_rather_than_narrowed(self):
        session = self.open(
            """g (double[1] x) => (double[1] y, float[1] z)
                { y = Neg(x) f = Cast<to = 1>(x) z = Abs(f) }""",
            fallback=True,
        )
        assert session.run(None, {"x": np.array([1 + 1e-12])})[0] == -1 - 1e-12
        where = placement(session)
        assert where["Neg"][0] == where["Cast"][0] == "CPUExecutionProvider" != where["Abs"][0]
        assert "double" in where["Neg"][1]

    def test_shapes_that_do_not_fit_are_an_error_and_the_session_goes_on(self):
        session = self.open("g (float[a] p, float[b] q) => (float[?] y) { y = Add(p, q) }")
        with pytest.raises(ort.errors.OrtError):
            session.run(None, {"p": X[0], "q": X[0, :2]})
        np.testing.assert_array_equal(session.run(None, {"p": X[0], "q": X[1]})[0], X.sum(0))
