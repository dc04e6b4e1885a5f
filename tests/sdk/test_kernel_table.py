"""ortb_kernels.h, through a provider with operators of its own."""

import numpy as np
import pytest
from onnx import numpy_helper

from ort_core.errors import Fail, InvalidArgument, InvalidGraph, Unsupported
from ort_core.testing import node_model, run_model
from ort_core.testing.leaks import find_leak
from tests.support.text_models import parse

X = np.array([1, 2], np.float32)


@pytest.fixture(scope="module")
def table(build_library):
    return build_library("table.c")


def scaling(body="y = test.Scale(x, w)", version=2, w=(1, 2), kind="float"):
    graph = f"g ({kind}[2] x) => (float[2] y) {{ {body} }}"
    return parse(graph, imports={"test": version}, w=np.array(w, np.float32))


def test_a_kernel_gets_its_prepared_state_and_the_options(table):
    assert run_model(table, scaling(), {"x": X}, {"offset": 0.5})[0].tolist() == [3.5, 6.5]


def test_values_pass_between_kernels_and_may_be_read_twice(table):
    body = """t = test.Scale(x, w) u = test.Scale(t, w, t) y = test.Scale(u, w, x)"""
    model = scaling(body)
    for name in "tu":
        model.graph.value_info.append(model.graph.input[0])
        model.graph.value_info[-1].name = name
    assert run_model(table, model, {"x": X})[0].tolist() == [37, 64]


def test_attributes_outlive_the_graph(table):
    attributes = {"who": "Zoë", "count": 3, "sizes": [4, 5], "table": numpy_helper.from_array(X)}
    model = node_model("Describe", [], outputs=2, domain="test", **attributes)
    text, tensor = run_model(table, *model, {"greeting": "ahoy"})
    assert (text.item(), tensor.tolist()) == ("ahoy Zoë 3 5", [1, 2])
    assert run_model(table, *node_model("Describe", [], domain="test"))[0] == "hello nobody -1 0"


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (scaling(version=1), "no kernel for test.Scale at opset 1"),
        (scaling(version=4), "no kernel for test.Scale at opset 4"),
        (scaling("y = test.Shift(x)"), "no kernel for test.Shift"),
        (scaling("y = test.Scale(x)"), "the node lacks input 1"),
        (scaling("y = test.Scale(x, x)"), "the weights are not constant"),
        (scaling(kind="double"), "input 0 is not of a type that the kernel takes"),
        (scaling("y = test.Describe<cou = 1>()"), "does not take the attribute 'cou'"),
    ],
    ids=lambda item: item if isinstance(item, str) else "",
)
def test_a_node_that_does_not_suit_is_declined_with_the_reason(table, model, reason):
    with pytest.raises(Unsupported, match=reason):
        run_model(table, model, {})


def test_failures_name_the_node_and_leak_nothing(table):
    def fail():
        with pytest.raises(InvalidGraph, match=r"node 'second' \(Scale\): there are no weights"):
            run_model(table, unprepared, {"x": X})
        with pytest.raises(Fail, match=r"node 'Describe' .*: the kernel made no output 1"):
            run_model(table, *node_model("Describe", [], outputs=2, domain="test"))

    unprepared = scaling("e = Constant<value = float[1] {1}>() [first] t = test.Scale(x, e)", w=())
    unprepared.graph.node.add(op_type="Scale", domain="test", name="second")
    unprepared.graph.node[-1].input[:], unprepared.graph.node[-1].output[:] = "xw", "y"
    fail()
    assert find_leak(fail) is None


def test_an_unknown_option_is_refused_with_the_valid_ones(table):
    with pytest.raises(InvalidArgument, match="Its options: greeting, offset"):
        run_model(table, scaling(), {"x": X}, {"ofset": 1})
