"""What the loader makes of a graph, and which graphs it refuses."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from ort_bridge import dtypes
from ort_bridge.errors import InvalidArgument, InvalidGraph, InvalidProtobuf, Unsupported
from ort_core.loading import limits, load_model
from tests.support.text_models import operators, parse

PORTS = "g (float[2] x) => (float[2] y)"
LOCAL = '<domain: "local", opset_import: ["": 21, "local": 1]>'


def constant(tensor):
    model = parse("g () => (y) {}")
    tensor.name = "y"
    model.graph.initializer.append(tensor)
    return load_model(model).graph.outputs[0].constant


def with_functions(body, *functions):
    text = "\n".join([f"{PORTS} {{ {body} }}", *(f"{LOCAL} {text}" for text in functions)])
    return parse(text, imports={"local": 1})


@pytest.mark.parametrize("raw", [True, False], ids=["raw", "typed"])
@pytest.mark.parametrize("code", sorted(set(dtypes.BY_CODE) & set(TensorProto.DataType.values())))
def test_tensors_are_read_as_onnx_reads_them(code, raw):
    dtype = dtypes.BY_CODE[code]
    values = ["a", "é", "", "b\0c", "d"] if dtype == dtypes.STRING else [1, 0, -1, 2, 1]
    with np.errstate(all="ignore"):
        array = np.array(values).astype(dtype).reshape(1, 5)
    tensor = numpy_helper.from_array(array) if raw else helper.make_tensor("", code, [1, 5], array)
    loaded, expected = constant(tensor), numpy_helper.to_array(tensor)
    assert (loaded.dtype, loaded.shape) == (dtype, (1, 5))
    assert str(loaded.tolist()) == str(expected.tolist())


def test_a_bool_is_0_or_1():
    tensor = TensorProto(data_type=TensorProto.BOOL, dims=[2], raw_data=b"\0\xff")
    assert constant(tensor).tobytes() == b"\0\1"


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"data_type": 1, "dims": [3], "raw_data": bytes(8)}, "needs 12 bytes"),
        ({"data_type": 1, "dims": [1 << 40], "float_data": [1]}, "but it has 4"),
        ({"data_type": 1, "dims": [-1]}, "no tensor can have"),
        ({"data_type": 1, "dims": [0, 1 << 62, 1 << 62]}, "no tensor can have"),
        ({"data_type": 1, "dims": [1] * 33, "float_data": [1]}, "limit of 32"),
        ({"data_type": 99}, "element type 99"),
        ({"data_type": 8, "string_data": [b"\xff"]}, "not UTF-8"),
    ],
)
def test_a_malformed_tensor_is_named(fields, cause):
    with pytest.raises(InvalidGraph, match=f"initializer 'y'.*{cause}"):
        constant(TensorProto(**fields))


def sparse(indices, shape=(2, 3)):
    model = parse("g () => (y) {}")
    values = numpy_helper.from_array(np.float32([5, 7]), "y")
    tensor = helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), shape)
    model.graph.sparse_initializer.append(tensor)
    return load_model(model).graph.outputs[0].constant


@pytest.mark.parametrize("indices", [[1, 5], [[0, 1], [1, 2]]])
def test_sparse_initializers_become_dense(indices):
    assert sparse(indices).tolist() == [[0, 5, 0], [0, 0, 7]]


@pytest.mark.parametrize("indices", [[1, 6], [-1, 2], [[0, 3], [1, 2]], [1], [0.0, 1.0]])
def test_sparse_indices_are_checked(indices):
    with pytest.raises(InvalidGraph, match="indices do not fit"):
        sparse(indices)


def test_a_sparse_tensor_cannot_ask_for_any_amount_of_memory():
    with pytest.raises(InvalidGraph, match="when dense"):
        sparse([0, 1], (1 << 20, 1 << 20))


def test_constant_nodes_become_constants():
    model = parse("""g () => (a, b, c, d) {
        a = Constant<value_float = 0.5>()  b = Constant<value_ints = [1, 2]>()
        c = Constant<value_strings = ["p", "q"]>()  d = Constant<value = int8[1] {3}>() }""")
    graph = load_model(model).graph
    assert not graph.nodes
    assert [(str(v.dtype), v.constant.tolist()) for v in graph.outputs] == [
        ("float32", 0.5),
        ("int64", [1, 2]),
        ("object", ["p", "q"]),
        ("int8", [3]),
    ]


@pytest.mark.parametrize(("ir_version", "inputs"), [(3, ["x"]), (4, ["x", "w"])])
def test_an_initializer_can_be_overridden_from_ir_version_4(ir_version, inputs):
    text = "g (float[2] x, float[2] w) => (float[2] y) { y = Add(x, w) }"
    model = load_model(parse(text, 9, ir_version, w=np.float32([1, 2])))
    assert [port.name for port in model.inputs] == [v.name for v in model.graph.inputs] == inputs
    assert list(model.defaults) == inputs[1:]
    assert (model.graph.nodes[0].constant(1) is None) == (ir_version == 4)


def test_a_default_must_fit_its_input():
    model = parse("g (float[2] w) => (float[2] y) { y = Neg(w) }", w=np.float32([1, 2, 3]))
    with pytest.raises(InvalidGraph, match=r"'w' is tensor\(float\) \[2\], but"):
        load_model(model)


def test_ports_and_metadata_are_as_declared():
    proto = parse("g (float[batch, ?, 3] x) => (float[1] y) { y = Neg(x) }")
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_value = -1
    proto.producer_name, proto.model_version, proto.doc_string = "maker", 7, "about"
    helper.set_model_props(proto, {"labels": "a,b"})
    model = load_model(proto)
    assert [port.type.shape for port in model.inputs + model.outputs] == [("batch", None, 3), (1,)]
    assert (model.producer_name, model.version, model.description) == ("maker", 7, "about")
    assert (model.graph_name, model.metadata) == ("g", {"labels": "a,b"})


def test_free_dimensions_can_be_fixed():
    proto = parse("g (float[batch, ?, 3] x) => (y) { y = Neg(x) }")
    dims = proto.graph.input[0].type.tensor_type.shape.dim
    dims[1].denotation, dims[2].denotation = "DATA_TIME", "DATA_CHANNEL"
    model = load_model(proto, dimensions={"batch": 4}, denotations={"data_time": 9})
    assert model.inputs[0].type.shape == model.graph.inputs[0].shape == (4, 9, 3)
    with pytest.raises(InvalidArgument, match="dimension 2 of the input 'x'"):
        load_model(proto, denotations={"DATA_CHANNEL": 1})


def test_nodes_are_sorted_by_their_inputs_and_captures_and_named():
    model = parse("""g (float[2] x, bool c) => (float[2] y) {
        y = If(c) <then_branch = t () => (r) { r = Abs(b) },
            else_branch = e () => (s) { s = Exp(x) }>
        b = Neg(a)
        a = Relu(x) }""")
    graph = load_model(model).graph
    assert operators(graph) == ["Relu", "Neg", "If", "Abs", "Exp"]
    assert len({node.name for node in graph.walk()} - {""}) == 5


def test_the_default_domain_has_two_spellings_and_unused_imports_do_not_matter():
    proto = parse(f"{PORTS} {{ y = Neg(x) }}", imports={"ai.onnx.ml": 99, "unheard.of": 3})
    proto.opset_import[0].domain = proto.graph.node[0].domain = "ai.onnx"
    (node,) = load_model(proto).graph.nodes
    assert (node.domain, node.opset) == ("", 21)


def test_a_newer_opset_is_refused_with_the_remedy():
    with pytest.raises(Unsupported, match=r"opset 99 .* Upgrade onnx"):
        load_model(parse(f"{PORTS} {{ y = Neg(x) }}", 99))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ("y = Abs(a)  a = Add(x, b)  b = Neg(a)", r"\((Add|Neg)\) depends on its own output"),
        ("y = Add(x, y)", "cycle"),
        ("y = Neg(z)", r"\(Neg\): 'z' is not an input"),
        ("z = Neg(x)", "'y' is not an input"),
        ("y = Neg(x)  y = Abs(x)", "'y' is defined twice"),
        ("y = Add(x)", "1 inputs, and takes at least 2"),
        ("y, z = Neg(x)", "2 outputs, and takes at most 1"),
        ('y = Add("", x)', r"input 0 \(A\) is required"),
        ('y = Concat<axis = 0>(x, "")', "input 1 .* is required"),
        ("y = Concat(x, x)", "lacks the attribute 'axis'"),
        ("y = Softmax<axis = 1.0>(x)", "'axis' is FLOAT, and must be INT"),
        ("y = Neg<axis = 1>(x)", "no attribute 'axis'"),
        ("y = Swish(x)", "newer than the model's opset"),
        ("y = Constant()", "exactly one value"),
    ],
)
def test_a_graph_that_breaks_the_rules_is_refused(body, cause):
    with pytest.raises(InvalidGraph, match=cause):
        load_model(parse(f"{PORTS} {{ {body} }}"))


def test_functions_are_inlined_with_their_attributes_and_defaults():
    model = with_functions(
        "a = local.Outer<slope = 0.5>(x)  y = local.Inner(a)",
        "Outer <slope> (p) => (q) { q = local.Inner<alpha: float = @slope, beta: float = @no>(p) }",
        "Inner <beta, alpha: float = 0.25> (p) => (q) "
        "{ q = HardSigmoid<alpha: float = @alpha, beta: float = @beta>(p) }",
    )
    graph = load_model(model).graph
    first, second = graph.nodes
    assert (first.attributes, second.attributes) == ({"alpha": 0.5}, {"alpha": 0.25})
    assert (first.inputs, second.inputs, second.outputs) == (
        graph.inputs,
        first.outputs,
        graph.outputs,
    )


def test_a_function_may_lack_an_input_and_return_another():
    model = with_functions("a, y = local.F(x)", "F (p, low) => (q, p) { q = Clip(p, low) }")
    clip, identity = load_model(model).graph.nodes
    assert (len(clip.inputs), identity.op_type, identity.inputs) == (1, "Identity", clip.inputs)


def test_a_function_does_not_see_the_names_of_its_caller():
    with pytest.raises(InvalidGraph, match="'x' is not an input"):
        load_model(with_functions("y = local.F(x)", "F (p) => (q) { q = Add(p, x) }"))


def test_a_recursive_function_is_refused():
    with pytest.raises(InvalidGraph, match="recursive"):
        load_model(with_functions("y = local.F(x)", "F (p) => (q) { q = local.F(p) }"))


def chain(depth, calls):
    functions = [
        f"F{i} (p) => (q) {{ {calls.format(f'local.F{i + 1}')} }}" for i in range(depth - 1)
    ]
    return with_functions(
        "y = local.F0(x)", *functions, f"F{depth - 1} (p) => (q) {{ q = Neg(p) }}"
    )


def test_functions_nest_up_to_the_limit():
    assert operators(load_model(chain(limits.CALL_DEPTH, "q = {}(p)")).graph) == ["Neg"]
    with pytest.raises(InvalidGraph, match=f"more than {limits.CALL_DEPTH} deep"):
        load_model(chain(limits.CALL_DEPTH + 1, "q = {}(p)"))


def test_exponential_expansion_is_refused_before_it_is_done():
    with pytest.raises(InvalidGraph, match=r"node 'F0_0' .* more than 1,000,000 nodes"):
        load_model(chain(50, "a = {0}(p)  q = {0}(a)"))


def nested(depth):
    model = parse("g (bool c) => (y) {}")
    graph = model.graph
    for _ in range(depth):
        node = graph.node.add(op_type="If", input=["c"], output=["y"])
        kind = onnx.AttributeProto.GRAPH
        node.attribute.add(name="else_branch", type=kind).g.output.add(name="c")
        graph = node.attribute.add(name="then_branch", type=kind).g
        graph.output.add(name="y")
    graph.node.add(op_type="Not", input=["c"], output=["y"])
    return model


def test_bodies_nest_up_to_the_limit():
    assert len(operators(load_model(nested(limits.BODY_DEPTH).SerializeToString()).graph)) == 31
    with pytest.raises(InvalidGraph, match="nested more than 30 deep"):
        load_model(nested(limits.BODY_DEPTH + 1))
    with pytest.raises(InvalidProtobuf, match="nested deeper than the limit of 30"):
        load_model(nested(60).SerializeToString())


def test_an_input_has_a_limited_rank():
    with pytest.raises(InvalidGraph, match="input 'x': rank 33"):
        load_model(parse(f"g (float{[1] * 33} x) => (y) {{ y = Neg(x) }}"))
