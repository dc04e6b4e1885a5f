"""Nodes are restated in an opset that atc reads only where nothing changes."""

import numpy as np
import pytest

from ort_bridge.onnx_export import to_model_proto
from tests.support.compilers import run_onnx
from tests.support.text_models import parse

pytestmark = pytest.mark.full
X = np.random.default_rng(0).normal(size=(1, 2, 5, 5)).astype(np.float32)


def converted(opset, body):
    """The model as written, and as atc would get it or the reason why it would not."""
    from ort_core.loading import load_model
    from ort_core.passes import optimize
    from ort_provider_cann.opsets import convert, target_opset

    constants = "<int64[8] pads = {0,0,1,0,0,0,0,1}, float[4] scales = {1,1,2,2}>"
    written = parse(f"g (float[1,2,5,5] x) => (y) {constants} {{ {body} }}", opset)
    model = load_model(written.SerializeToString())
    optimize(model, 0, lambda graph: None)
    target = target_opset(model.graph)
    results = [convert(node, target) for node in model.graph.nodes]
    if reasons := [result for result in results if isinstance(result, str)]:
        return written, reasons[0]
    model.graph.nodes = [node for result in results for node in result]
    return written, to_model_proto(model.graph)


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (9, "y = Clip<max = 0.5>(x)"),
        (9, "y = Pad<pads = [0,0,1,0,0,0,0,2], value = 3.0>(x)"),
        (9, "y = Slice<starts = [1], ends = [-1], axes = [2]>(x)"),
        (9, "y, i = TopK<k = 2>(x)"),
        (9, "y = Softmax(x)"),
        (7, "y = MaxPool<kernel_shape = [2,2]>(x)"),
        (19, "y = AveragePool<kernel_shape = [2,2], dilations = [1,1]>(x)"),
        (20, "y = Gelu(x)"),
        (20, 'y = Gelu<approximate = "tanh">(x)'),
        (21, "y = Cast<to = 10, saturate = 1>(x)"),
        (21, 'y = Pad<mode = "edge">(x, pads)'),
        (22, "y = MaxPool<kernel_shape = [2,2]>(x)"),
        (23, "y = Resize(x, , scales)"),
    ],
)
def test_a_converted_node_computes_the_same(opset, body):
    written, result = converted(opset, body)
    assert [each.version for each in result.opset_import] == [11 if opset < 11 else 18]
    expected = run_onnx(written)({"x": X})["y"]
    np.testing.assert_allclose(run_onnx(result)({"x": X})["y"], expected, atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("opset", "body", "reason"),
    [
        (10, "y = Resize(x, scales)", "not known to mean"),
        (19, "y = AveragePool<kernel_shape = [2,2], dilations = [2,2]>(x)", "'dilations'"),
        (19, 'y = Pad<mode = "wrap">(x, pads)', "'wrap'"),
        (20, "b = Cast<to = 9>(x) y = ReduceMax(b)", "tensor(bool)"),
        (22, "y = MaxPool<kernel_shape = [2,2], ceil_mode = 1>(x)", "ceil_mode"),
        (24, "y = Swish(x)", "does not exist"),
    ],
)
def test_a_node_that_would_change_is_declined_with_the_reason(opset, body, reason):
    assert reason in converted(opset, body)[1]
