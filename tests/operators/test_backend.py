"""`ort_core.backend` is an ONNX back end."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.backend.test.loader import load_model_tests

from ort_core import backend
from ort_core.errors import InvalidArgument, ProviderUnavailableError
from ort_core.testing.compare import assert_matches
from tests.support.one_node import OneNode, floats

X = floats(2, 3)


def test_inputs_by_position_or_name_and_outputs_by_either():
    prepared = backend.prepare(OneNode("Neg", X).model, "CPU", rtol=1e-3)
    for inputs in X, [X], {"x0": X}:
        outputs = prepared.run(inputs)
        assert_matches([outputs[0], outputs["y0"]], [-X, -X])
    assert_matches(backend.run(prepared.session, X), [-X])
    with pytest.raises(InvalidArgument, match="expected 1 inputs"):
        prepared.run([X, X])


def test_one_node_runs_at_the_newest_or_a_stated_opset():
    clip = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert_matches(backend.run_node(clip, [X, np.float32(0)]), [np.minimum(X, 0)])
    old_clip = onnx.helper.make_node("Clip", ["x"], ["y"], max=0.0)
    assert_matches(backend.run_node(old_clip, [X], opset_version=7), [np.minimum(X, 0)])
    length = onnx.helper.make_node("SequenceLength", ["x"], ["y"])
    assert_matches(backend.run_node(length, [[X, X[0]]]), [np.int64(2)])


def test_devices():
    assert backend.supports_device("CPU")
    assert not backend.supports_device("ABACUS")
    with pytest.raises(ProviderUnavailableError, match="ABACUS"):
        backend.prepare(OneNode("Neg", X).model, "ABACUS")


@pytest.mark.parametrize("case", load_model_tests(kind="simple"), ids=lambda case: case.name)
def test_onnx_simple_models(case):
    def tensors(kind):
        paths = sorted(Path(case.model_dir).glob(f"test_data_set_0/{kind}_*.pb"))
        return [onnx.numpy_helper.to_array(onnx.load_tensor(path)) for path in paths]

    outputs = backend.run_model(Path(case.model_dir, "model.onnx"), tensors("input"))
    assert_matches(outputs, tensors("output"))
