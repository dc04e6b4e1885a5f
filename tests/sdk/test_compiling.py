"""A provider that drives a compiler builds once for each shape, caches, and recovers."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx.parser
import pytest

import ort_core as ort
from ort_bridge import Backend, Graph, Node, Option, Provider, Value
from ort_bridge.compiling import CompiledExecutable, fixed_shapes, name_by_position
from ort_bridge.errors import Fail, OutOfMemory


class Toy:
    """Compiles Mul by a constant into the constant's bytes, and records what it is asked to do."""

    def __init__(self):
        self.events, self.refusals, self.on_build = [], [], lambda shape: None
        toy = self

        class Scale(CompiledExecutable):
            capacity = 2

            def variant(self, inputs):
                return tuple(item.shape for item in inputs)

            def build(self, call, variant):
                toy.on_build(variant[0])
                toy.events.append(("build", *variant))
                return self.graph.nodes[0].constant(1).tobytes()

            def load(self, call, variant, artifact):
                if toy.refusals:
                    raise toy.refusals.pop()
                return variant, np.frombuffer(artifact, np.float32)

            def execute(self, call, loaded, inputs):
                assert loaded[0] == (inputs[0].shape,)
                return [inputs[0] * loaded[1]]

            def unload(self, loaded):
                toy.events.append(("unload", *loaded[0]))

        class Compiler(Backend):
            def supports(self, node):
                return node.op_type == "Mul"

            def compile(self, call, graph):
                executable = Scale(graph)
                if shapes := fixed_shapes(graph):
                    executable.prepare(call, shapes, only=True)
                return executable

        options = [Option("level", 1), Option("stream", 0, affects_artifacts=False)]
        self.provider = Provider("toy", backend=Compiler, options=options)

    def open(self, size="n", factor=3, name="x", **options):
        model = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["": 18]>
            g (float[{size}] {name}) => (float[{size}] y) <float k = {{{factor}}}>
            {{ y = Mul({name}, k) }}""")
        session = ort.InferenceSession(model.SerializeToString(), None, [(self.provider, options)])

        def run(count):
            x = np.arange(count, dtype=np.float32)
            np.testing.assert_array_equal(session.run(None, {name: x})[0], x * factor)

        return run

    def count(self, kind):
        return sum(event[0] == kind for event in self.events)


@pytest.fixture
def toy(tmp_path, monkeypatch):
    monkeypatch.setenv("ORT_CACHE_DIR", str(tmp_path))
    return Toy()


def test_each_shape_is_built_once_and_the_least_recently_used_is_unloaded(toy):
    run = toy.open()
    for count in (1, 2, 1, 3, 2):
        run(count)
    built = [("build", (1,)), ("build", (2,)), ("build", (3,))]
    assert toy.events == [*built, ("unload", (2,)), ("unload", (1,))]


def test_fixed_shapes_are_built_with_the_session(toy):
    run = toy.open(size=4)
    assert toy.events == [("build", (4,))]
    run(4)
    assert toy.count("build") == 1


@pytest.mark.parametrize(
    ("change", "builds"),
    [({"name": "renamed"}, 1), ({"stream": 7}, 1), ({"level": 2}, 2), ({"factor": 5}, 2)],
)
def test_only_what_affects_the_artifact_misses_the_cache(toy, change, builds):
    toy.open()(2)
    toy.open(**change)(2)
    assert toy.count("build") == builds


def test_a_refused_artifact_is_rebuilt_but_lack_of_memory_is_reported(toy):
    toy.open()(2)
    toy.refusals = [Fail("stale")]
    toy.open()(2)
    assert toy.count("build") == 2
    toy.refusals = [OutOfMemory("full")]
    with pytest.raises(OutOfMemory, match="full"):
        toy.open()(2)
    assert toy.count("build") == 2


def test_a_failed_build_unloads_nothing_and_is_tried_again(toy):
    def fail(shape):
        raise Fail("no licence")

    run = toy.open()
    run(1)
    run(2)
    toy.on_build = fail
    with pytest.raises(Fail, match="no licence"):
        run(3)
    assert toy.count("unload") == 0
    toy.on_build = lambda shape: None
    run(3)


def test_a_slow_build_holds_up_only_its_own_shape(toy):
    started, finish = threading.Event(), threading.Event()
    run = toy.open()
    run(1)
    toy.on_build = lambda shape: (started.set(), finish.wait(60))
    with ThreadPoolExecutor(3) as pool:
        waiting = [pool.submit(run, 2) for _ in range(3)]
        assert started.wait(60)
        run(1)
        assert toy.count("build") == 1
        finish.set()
        for each in waiting:
            each.result()
    assert toy.count("build") == 2


def test_threads_with_more_shapes_than_fit_get_their_own_results(toy):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(toy.open(), [1, 2, 3, 4, 5] * 20))


def test_names_from_the_model_cannot_reach_a_compilers_options():
    x, inner, y = Value("a:1;b"), Value("output_0"), Value("$(y)")
    nodes = [Node("Neg", [x], [inner], name="../n 1"), Node("Abs", [inner], [y])]
    name_by_position(Graph(nodes, [x], [y]))
    assert [x.name, inner.name, y.name] == ["input_0", "_output_0", "output_0"]
    assert nodes[0].name == "___n_1"
