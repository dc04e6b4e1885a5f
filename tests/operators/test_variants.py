"""Retired operators and onnxruntime's variants of standard ones, against onnxruntime."""

from itertools import product

import numpy as np
import onnx.parser
import onnxruntime
import pytest
from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
from onnxruntime.capi._pybind_state import get_all_opkernel_def

import ort_core as ort
from ort_bridge import Provider
from ort_bridge.dtypes import ONNX_NAMES, STRING
from ort_core.errors import InvalidArgument, InvalidGraph, Unsupported
from ort_core.loading import load_model
from ort_core.passes import optimize
from tests.support.against_onnxruntime import MICROSOFT, assert_same, normal, run_with
from tests.support.native_steps import native_session
from tests.support.one_node import ints, node_model

i32, f32 = np.int32, np.float32
IMAGE = normal(2, 3, 5, 6)


def retired(op_type, *inputs, opset=8, **attributes):
    return op_type, inputs, {"version": opset, **attributes}


def variant(op_type, *inputs, **attributes):
    return op_type, inputs, {"domain": MICROSOFT, **attributes}


def build(case, constants=(), opset=None):
    op_type, inputs, attributes = case
    model, feeds = node_model(op_type, inputs, constants=constants, **attributes)
    if attributes.get("domain"):
        next(item for item in model.opset_import if not item.domain).version = opset or 21
    return model, feeds


def with_open_sizes(model):
    for item in model.graph.input:
        for dim in item.type.tensor_type.shape.dim:
            dim.Clear()
    return model


def attention_lstm(count, mixed, full):
    drawn = 2 if mixed else 5
    weights = normal(count, 16, 3 + drawn), normal(count, 16, 4)
    optional = normal(count, 32), i32([4, 2]), normal(count, 2, 4), normal(count, 2, 4) / 2
    optional = (*optional, normal(count, 12)) if full else (None,) * 5
    attention = normal(count, 4, 6), normal(count, 5, 6), normal(count, 6), normal(2, 3, 5)
    last = i32([2, 3]) if full else None, normal(count, 9, 2) if mixed else None
    return normal(4, 2, 3), *weights, *optional, *attention, *last


def packed_table(number):
    """Three rows of 256. No byte is high enough to make a scale infinite."""
    name = GGMLQuantizationType._value2member_map_.get(number)
    elements, size = GGML_QUANT_SIZES.get(name, (64, 18))
    return np.random.default_rng(number).integers(0, 56, (3, 256 // elements * size), np.uint8)


BOXES = f32([[0, 0, 1, 1], [0.1, 0.3, 0.7, 0.9], [0.9, 1, 0.2, 0], [-0.3, 0.5, 1.2, 1.4]])
WORDS = i32([[1, 2, 3, 4, 5], [3, 0, 0, 0, 0], [2, 6, 1, 0, 0], [2, 0, 1, 1, 0]])
SHORTS = np.int16([[-32768, 32767, 5], [7, -300, 2]])
SEQUENCE = [normal(2, 3, 8), normal(2, 3, 4) / 3, normal(2, 3, 6), normal(2, 1, 4, 6)]
GATES = [-abs(normal(2, 3, 1)), abs(normal(2, 3, 1))]
CASES = [
    retired("Affine", IMAGE),
    retired("Affine", normal(), alpha=-1.5, beta=2.0, opset=1),
    retired("Scale", IMAGE),
    retired("Scale", IMAGE, scale=3.0, opset=9),
    retired("ScaledTanh", IMAGE, alpha=1.7, beta=0.6),
    retired("ParametricSoftplus", IMAGE * 100, alpha=0.3, beta=-2.0),
    retired("ThresholdedRelu", IMAGE, alpha=0.2),
    *(retired("ImageScaler", IMAGE, scale=0.5, bias=[1.0, 2, 3], opset=n) for n in (1, 7, 8, 9)),
    retired("ImageScaler", IMAGE[:, :1], bias=[4.0]),
    retired("Crop", IMAGE, border=[1, 2, 3, 0]),
    retired("Crop", IMAGE, border=[0, 0, 0, 0], opset=1),
    retired("Crop", IMAGE, border=[2, 1, 1, 1], scale=[4, 3]),
    retired("DynamicSlice", IMAGE, ints(1, -2), ints(9, 3), opset=9),
    retired("DynamicSlice", IMAGE > 0, i32([1, 0]), i32([-1, 2]), i32([3, 1])),
    retired("DynamicSlice", np.array(["a", "b", "c"], object), ints(1), ints(1 << 62)),
    retired("MeanVarianceNormalization", IMAGE),
    retired("Squeeze", IMAGE[:, :1], axes=[-3], opset=1),
    retired("Unsqueeze", IMAGE, axes=[-1], opset=6),
    *(
        retired("MeanVarianceNormalization", IMAGE, across_channels=a, normalize_variance=v)
        for a, v in product((0, 1), repeat=2)
    ),
    *(variant("ExpandDims", IMAGE, np.array(axis, i32)) for axis in (0, 2, 4, -1, -5)),
    variant("GatherND", IMAGE, i32([[1, 2], [0, -1]])),
    variant("GatherND", IMAGE > 0, ints([[1, 2, 3, 4]])),
    *(
        variant("GridSample", IMAGE, normal(2, 4, 3, 2), mode=m, padding_mode=p, align_corners=a)
        for m, p, a in [
            (None, None, None),
            ("bilinear", "reflection", 1),
            ("nearest", "border", 0),
            ("bicubic", "zeros", 1),
            ("bicubic", "border", 0),
        ]
    ),
    variant("MatMulInteger16", SHORTS, SHORTS.T.copy()),
    variant("MatMulInteger16", np.stack([SHORTS] * 2), SHORTS[0]),
    variant("Pad", normal(3, 4), ints(1, 0, 0, 2)),
    variant("Pad", normal(3, 4), ints([1, -1, 0, 2]), f32([7])),
    *(variant("Pad", normal(3, 4), ints(1, 2, 0, 2), mode=m) for m in ("reflect", "edge", "wrap")),
    variant("Range", np.array(2, i32), np.array(7, i32)),
    variant("Range", f32([1]), f32([-2]), f32([-0.5])),
    variant("Range", *np.int16([9, 2, 3])),
    variant("Range", *np.float64([0, 1, 0.25])),
    variant("SampleOp", IMAGE),
    variant("Trilu", IMAGE),
    variant("Trilu", IMAGE, np.array(-1), upper=0),
    variant("Trilu", IMAGE.astype(np.int64), ints(2), upper=1),
    variant("Unique", f32([2, 1, 1, 3, 4, 3]), outputs=3),
    *(
        variant("ConvTransposeWithDynamicPads", IMAGE, normal(3, 2, 3, 2), *rest, **attributes)
        for rest, attributes in [
            ([ints(0, 0, 0, 0)], {}),
            ([ints(1, 0, 2, 1), normal(2)], {"strides": [2, 3], "output_padding": [1, 2]}),
            ([ints(1, 1, 0, 0), normal(6)], {"group": 3, "dilations": [2, 1]}),
            ([ints(1, 1, 0, 0)], {"auto_pad": "SAME_UPPER", "strides": [2, 2]}),
            ([ints(1, 1, 0, 0)], {"auto_pad": "VALID", "kernel_shape": [3, 2]}),
        ]
    ),
    variant(
        "ConvTransposeWithDynamicPads", normal(1, 2, 5), normal(2, 3, 3), ints(1, 2), normal(3)
    ),
    *(
        variant("GatherPacked", packed_table(n), ints([2, 0]), packed_type=n, K=256, output_dtype=1)
        for n in (0, 1, 2, 6, 8, 13, 14, 16, 17, 18, 20, 22, 23, 30, 42)
    ),
    variant("GatherPacked", packed_table(8), i32([1]), packed_type=8, K=256, output_dtype=10),
    variant("Inverse", normal(4, 4)),
    variant("Inverse", normal(2, 3, 3, 3).astype(np.float64)),
    variant("Inverse", np.float16([[2, 1], [0, 4]])),
    variant("UnfoldTensor", IMAGE, size=2),
    variant("UnfoldTensor", i32(IMAGE * 9), size=3, dim=2, step=2),
    variant("UnfoldTensor", IMAGE, size=2, dim=-4, step=5),
    *(
        variant("CropAndResize", IMAGE, BOXES, i32([1, 0, 0, 1]), i32(size), **attributes)
        for size in ([3, 4], [1, 1], [9, 11])
        for attributes in ({}, {"mode": "nearest", "extrapolation_value": 7.0})
    ),
    *(
        variant("MaxpoolWithMask", x, i32(normal(*channels, *x.shape[2:]) > -0.7), **attributes)
        for channels in ((1, 1), (2, 3))
        for x, attributes in [
            (IMAGE, {"kernel_shape": [2, 3]}),
            (IMAGE, {"kernel_shape": [3, 3], "pads": [1, 2, 1, 0], "strides": [2, 1]}),
            (normal(2, 3, 7), {"kernel_shape": [3], "auto_pad": "SAME_UPPER"}),
            (normal(2, 3, 3, 4, 3), {"kernel_shape": [2, 2, 2]}),
        ]
    ),
    variant("WordConvEmbedding", WORDS, normal(4, 1, 2, 3), normal(4), normal(7, 3)),
    variant(
        "WordConvEmbedding",
        *(WORDS, normal(4, 1, 5, 3), normal(4), normal(7, 3)),
        embedding_size=4,
        conv_window_size=5,
        char_embedding_size=3,
    ),
    *(
        variant("AttnLSTM", *attention_lstm(*form), outputs=3, hidden_size=4, **attributes)
        for form, attributes in [
            ((1, False, False), {}),
            ((1, True, True), {"direction": "reverse", "clip": 0.8}),
            ((2, True, True), {"direction": "bidirectional", "input_forget": 1}),
            ((1, False, True), {"activations": ["Sigmoid", "Relu", "Softsign"]}),
        ]
    ),
    variant("CausalConvWithState", normal(2, 3, 5), normal(3, 1, 4), outputs=2),
    variant(
        "CausalConvWithState",
        *(normal(2, 5, 3), normal(3, 1, 3), normal(3), normal(2, 4, 3)),
        outputs=2,
        activation="silu",
        dilation=2,
        channels_last=1,
    ),
    variant("LinearAttention", *SEQUENCE, *GATES, outputs=2, q_num_heads=2, kv_num_heads=1),
    variant(
        "LinearAttention",
        *SEQUENCE[:3],
        outputs=2,
        q_num_heads=2,
        kv_num_heads=1,
        update_rule="linear",
        scale=0.3,
    ),
    variant(
        "LinearAttention",
        *(normal(2, 3, 8), normal(2, 3, 8)[::-1] / 3, normal(2, 3, 20), normal(2, 4, 4, 5)),
        *(-abs(normal(2, 3, 4)), abs(normal(2, 3, 4)) / 3),
        outputs=2,
        q_num_heads=2,
        kv_num_heads=4,
    ),
    variant("LinearAttentionGate", normal(2, 3, 4) * 9, *normal(2, 4), normal(2, 3, 4), outputs=2),
    variant("LinearAttentionGate", normal(2, 3, 4), *normal(2, 4)),
    variant("GatedRMSNorm", normal(2, 3, 8) / 300, normal(4), normal(2, 3, 8) + 1),
    variant("GatedRMSNorm", normal(3, 5), normal(5), -normal(3, 5), activation="sigmoid"),
    variant("GatedAdd", *normal(2, 2, 3, 4), normal(2, 3, 1)),
    *(
        variant("MRotaryEmbedding", x, ints(*range(18)).reshape(3, 2, 3), *normal(2, 18, 8), **rest)
        for x, rest in [
            (normal(2, 2, 3, 16), {"mrope_section": [4, 1, 3], "interleaved": 1, "scale": 0.5}),
            (normal(2, 3, 32), {"mrope_section": [5, 2, 1], "mrope_layout": 1, "num_heads": 2}),
            (
                normal(2, 3, 48),
                {"mrope_section": [1, 3, 4], "mrope_layout": 1}
                | {"num_heads": 2, "rotary_embedding_dim": 16},
            ),
        ]
    ),
]


def name(case):
    return case[0] if isinstance(case, tuple) else None


@pytest.mark.parametrize("case", CASES, ids=name)
def test_results_are_onnxruntimes(case):
    model, feeds = build(case)
    expected = run_with(onnxruntime, model, feeds, optimized=False)
    stored = range(1, len(case[1]))
    forms = [(model, feeds), (with_open_sizes(build(case, opset=9)[0]), feeds)]
    forms += [build(case, stored, opset=11), build(case, stored)]
    for (model, feeds), optimized in product(forms, (False, True)):
        assert_same(run_with(ort, model, feeds, optimized), expected, atol=2e-5)


@pytest.mark.parametrize("case", CASES, ids=name)
def test_types_and_shapes_are_inferred(case):
    model, feeds = build(case, range(1, len(case[1])))
    loaded = load_model(model)
    optimize(loaded, 0, lambda graph: None)
    for value, result in zip(loaded.graph.outputs, run_with(ort, model, feeds), strict=True):
        assert (value.dtype, value.rank) == (result.dtype, result.ndim)
        if case[0] not in ("Range", "Unique") and case[2].get("auto_pad") != "SAME_UPPER":
            assert value.shape == result.shape


@pytest.mark.parametrize("optimized", [False, True])
def test_known_answers(optimized):
    def run(case):
        return run_with(ort, *build(case), optimized)[0]

    ones = np.ones((1, 3, 1, 1), f32)
    scaled = run(retired("ImageScaler", ones, scale=0.5, bias=[1.0, 2, 3]))
    assert scaled.ravel().tolist() == [1.5, 2.5, 3.5]
    regular, singular = run(variant("Inverse", f32([[[2, 0], [0, 4]], [[1, 1], [1, 1]]])))
    assert regular.tolist() == [[0.5, 0], [0, 0.25]] and np.isnan(singular).all()
    unsigned = np.uint16([[65535]])
    assert run(variant("MatMulInteger16", unsigned, unsigned)).tolist() == [[65535**2]]
    # onnxruntime leaves the row of an empty word unwritten.
    empty = variant("WordConvEmbedding", WORDS * 0, normal(4, 1, 2, 3), normal(4), normal(7, 3))
    assert not run(empty).any()
    # tf2onnx gives a negative pad where the forward convolution left some of its input unread.
    x = ones[:, :1, 0]
    grown = run(variant("ConvTransposeWithDynamicPads", x, x * 2, ints(0, -1), f32([5])))
    assert grown.tolist() == [[[7, 5]]]


def test_every_element_type_of_onnxruntimes_kernels_is_taken():
    first = {(case[2].get("domain", ""), case[0]): case for case in reversed(CASES)}
    by_name = {f"tensor({name})": dtype for dtype, name in ONNX_NAMES.items()}
    for kernel in get_all_opkernel_def():
        if case := first.get((kernel.domain, kernel.op_name)):
            op_type, inputs, attributes = case
            # Some kernels list bfloat16, which their schemas then refuse.
            kinds = {*kernel.type_constraints.get("T", ())} - {"tensor(bfloat16)"}
            for dtype in map(by_name.get, kinds):
                alike = [x is not None and x.dtype == inputs[0].dtype for x in inputs]
                cast = [
                    (x.astype(str) if dtype == STRING else abs(x)).astype(dtype) if is_alike else x
                    for x, is_alike in zip(inputs, alike, strict=True)
                ]
                model, feeds = build((op_type, cast, attributes))
                expected = run_with(ort, *build(case))[0]
                result = run_with(ort, model, feeds)[0]
                assert result.shape == expected.shape
                assert result.dtype == dtype or expected.dtype != inputs[0].dtype


@pytest.mark.parametrize("form", [0, None])
def test_the_old_four_bit_product(form):
    depth, width = 150, 3
    count = width * -(-depth // 32)
    random = np.random.default_rng(0)
    zeros = random.integers(0, 16, (count, int(form is None)), np.uint8)
    nibbles = random.integers(0, 256, (count, 16), np.uint8)
    packed = np.hstack([normal(count, 1).view(np.uint8), zeros, nibbles]).ravel()
    inputs = normal(2, 2, depth), packed, ints(depth, width)
    model, feeds = build(variant("MatMulFpQ4", *inputs, blk_quant_type=form), [1, 2])
    in_numpy = ort.InferenceSession(model, providers=[("cpu", {"native": False})]).run(None, feeds)
    assert_same(native_session(model).run(None, feeds), in_numpy, atol=2e-4)
    try:
        expected = run_with(onnxruntime, model, feeds)
    except Exception as error:
        if "not yet supported on this hardware" not in str(error):
            raise
        pytest.skip("onnxruntime's kernel needs AVX-512")
    for optimized in (False, True):
        assert_same(run_with(ort, model, feeds, optimized), expected, atol=2e-4)


CROPS = IMAGE, BOXES, i32([0, 0, 0, 0]), i32([2, 2])
BAD_NODES = [
    (retired("Affine", IMAGE, alfa=1.0), "no attribute 'alfa'"),
    (retired("Affine", IMAGE, alpha="1"), "'alpha' is str, and must be float"),
    (retired("Affine", IMAGE, IMAGE), "2 inputs"),
    (retired("Affine", IMAGE, outputs=2), "2 outputs"),
    (retired("Scale", ints(1), scale=0.5), "floating-point"),
    (retired("ScaledTanh", IMAGE, alpha=1.0), "lacks the attribute 'beta'"),
    (retired("ImageScaler", IMAGE[:, :1], bias=[1.0, 2, 3]), "to suit the bias"),
    (retired("ImageScaler", IMAGE, bias=[1, 2, 3]), r"list\[int\], and must be list\[float\]"),
    (retired("Crop", IMAGE, border=[1, 1]), "border must be"),
    (retired("Crop", IMAGE, border=[1, 1, 0, 0], scale=[5, 5]), "beyond the input"),
    (retired("DynamicSlice", IMAGE, ints([0]), ints(1)), "must be vectors"),
    (retired("DynamicSlice", IMAGE, ints(0)), r"input 2 \(ends\) is required"),
    (retired("MeanVarianceNormalization", IMAGE, across_channels=1.0), "must be int"),
    (variant("ExpandDims", IMAGE, f32([1])), "must be int32 or int64"),
    (variant("GridSample", IMAGE, normal(2, 1, 1, 2), mode="area"), "mode is 'area'"),
    (variant("MatMulInteger16", IMAGE, IMAGE), "must be int16"),
    (variant("Pad", IMAGE, ints(0), mode="mirror"), "mode is 'mirror'"),
    (variant("Range", f32([1]), ints(2)), "must be alike"),
    (variant("GatherPacked", packed_table(8), ints(0), packed_type=5, K=256), "packed_type is 5"),
    (variant("MatMulFpQ4", IMAGE, np.uint8([0]), ints(6, 1), blk_quant_type=3), "type is 3"),
    (variant("Unique", IMAGE), "a vector"),
    (variant("CropAndResize", *CROPS, mode="area"), "mode is 'area'"),
    (variant("UnfoldTensor", IMAGE, size=2, step=0), "must be positive"),
]


@pytest.mark.parametrize(("case", "cause"), BAD_NODES, ids=name)
def test_a_bad_node_is_refused_with_the_cause(case, cause):
    with pytest.raises(InvalidGraph, match=f"node 'tested.*{cause}"):
        ort.InferenceSession(build(case)[0], providers=["cpu"])


@pytest.mark.parametrize("opset", [8, 10], ids=["as an attribute", "as an input"])
def test_a_sum_of_attributes_beyond_int64_is_refused(opset):
    case = retired("Crop", IMAGE, border=[2, 2**63 - 1, 1, 1], scale=[4, 3], opset=opset)
    with pytest.raises(InvalidGraph, match=r"node 'tested.*too large"):
        ort.InferenceSession(with_open_sizes(build(case)[0]), providers=["cpu"])


def test_a_form_without_a_standard_spelling_is_unsupported():
    case = variant("CausalConvWithState", normal(2, 3, 5), normal(3, 1, 4), state_window=2)
    with pytest.raises(Unsupported, match="state_window"):
        ort.InferenceSession(build(case)[0], providers=["cpu"])


@pytest.mark.parametrize(
    "case",
    [
        retired("ImageScaler", IMAGE[:, :1], bias=[1.0, 2, 3]),
        retired("Crop", IMAGE, border=[1, 1, 0, 0], scale=[5, 5]),
        retired("Crop", IMAGE, border=[4, 0, 4, 0]),
        variant("Inverse", IMAGE),
        variant("UnfoldTensor", IMAGE, size=7),
        variant("GatherPacked", packed_table(8), ints(0), packed_type=8, K=-32),
        variant("GatherPacked", packed_table(8), ints(-1), packed_type=8, K=256),
        variant("GatherPacked", packed_table(8), ints(0), packed_type=8, K=128),
        variant("CropAndResize", IMAGE, BOXES, i32([0, 0, 0, 2]), i32([2, 2])),
        variant("MaxpoolWithMask", IMAGE, i32([[[[1]]]]), kernel_shape=[2, 2]),
        variant("WordConvEmbedding", WORDS, normal(4, 1, 2, 3), normal(4), normal(3, 3)),
        variant("AttnLSTM", *attention_lstm(1, False, False)[:3], hidden_size=4),
    ],
    ids=name,
)
def test_inputs_that_do_not_fit_fail_the_run(case):
    model, feeds = build(case)
    session = ort.InferenceSession(with_open_sizes(model), providers=["cpu"])
    with pytest.raises(InvalidArgument, match="tested"):
        session.run(None, feeds)


SCALER = """<ir_version: 4, opset_import: ["": 8]> g (float[1,1,1,2] x) => (float[1,1,1,2] y) {
    y = ImageScaler<%s>(x) }"""
PIXELS = {"x": f32([[[[2, 4]]]])}


@pytest.mark.parametrize("attribute", ["scale", "of_its_own"])
def test_a_provider_with_a_kernel_is_offered_the_node_itself(attribute):
    provider = Provider("own")
    provider.kernel("ImageScaler")(lambda x, **attributes: x - attributes[attribute])
    model = onnx.parser.parse_model(SCALER % f"{attribute} = 1.0")
    assert run_with(ort, model, PIXELS, provider=provider)[0].ravel().tolist() == [1, 3]


def test_any_provider_is_offered_the_spelling_at_the_models_opset():
    provider, opsets = Provider("standard"), []

    @provider.kernel("Mul")
    def multiply(a, b, *, node):
        opsets.append(node.opset)
        return a * b

    model = onnx.parser.parse_model(SCALER % "scale = 0.5")
    assert run_with(ort, model, PIXELS, provider=provider)[0].ravel().tolist() == [1, 2]
    assert opsets == [8]


def test_a_saved_model_still_runs_in_onnxruntime(tmp_path):
    options = ort.SessionOptions()
    options.optimized_model_filepath = str(tmp_path / "saved.onnx")
    model = onnx.parser.parse_model(SCALER % "scale = 0.5, bias = [1.0]")
    ort.InferenceSession(model, options, ["cpu"])
    saved = onnx.load(options.optimized_model_filepath)
    assert run_with(onnxruntime, saved, PIXELS)[0].ravel().tolist() == [2, 3]


@pytest.mark.parametrize("optimized", [False, True])
def test_nodes_in_bodies_and_on_constants_are_spelled_too(optimized):
    model = onnx.parser.parse_model("""
        <ir_version: 8, opset_import: ["": 13, "com.microsoft": 1]>
        g (float[2] x, int64 turns) => (y, z) <int64 three = {3}, int64 one = {1}> {
            y = Loop(turns, "", x) <body = b (i, go, v) => (go, w) {
                w = Affine<alpha = 2.0, beta = 1.0>(v) }>
            r = com.microsoft.Range(one, three)
            z = Reshape(x, r) }""")
    y, z = run_with(ort, model, {"x": f32([0, 1]), "turns": np.array(2)}, optimized)
    assert (y.tolist(), z.tolist()) == ([3, 7], [[0, 1]])
