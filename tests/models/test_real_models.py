"""Real models give the answers of their source framework, or else of onnxruntime."""

import numpy as np
import onnx
import onnxruntime
import pytest

import ort_core
from tests.support import models
from tests.support.models import relative_error
from tests.support.native_steps import native_session

pytestmark = pytest.mark.full

FLOAT32 = 1e-4
SPEECH = 1e-3


def open_session(name, runtime=ort_core):
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 2
    options.log_severity_level = 3
    return runtime.InferenceSession(models.get(name).path, options, ["CPUExecutionProvider"])


def assert_matches(session, sample, bound):
    outputs = session.run(list(sample.expected), sample.feeds)
    for actual, (name, expected) in zip(outputs, sample.expected.items(), strict=True):
        if isinstance(actual, list):  # from ZipMap; the frameworks order classes by label
            actual = np.array([[row[label] for label in sorted(row)] for row in actual])
        if expected.dtype.kind == "f":
            assert relative_error(actual, expected) <= bound, name
        else:
            np.testing.assert_array_equal(actual, expected, name)


@pytest.mark.parametrize(
    ("name", "bound"),
    [
        ("minilm", FLOAT32),
        ("resnet50", FLOAT32),
        ("distilgpt2", FLOAT32),
        ("ocr_det", FLOAT32),
        ("ocr_rec", FLOAT32),
        ("ocr_cls", FLOAT32),
        ("whisper_encoder", SPEECH),
        ("piper", SPEECH),
        ("silero_vad", SPEECH),
        *((name, FLOAT32) for name in models.RECIPES["classical"]),
    ],
)
def test_one_session_matches_the_reference_at_every_shape(name, bound):
    session = open_session(name)
    for sample in models.get(name).samples():
        assert_matches(session, sample, bound)


@pytest.mark.parametrize(
    ("name", "operator"),
    [
        ("minilm_optimized", "BiasGelu"),
        ("resnet50_optimized", "FusedConv"),
        ("distilgpt2_optimized", "FastGelu"),
        ("ocr_rec_optimized", "QuickGelu"),
        ("minilm_fused", "Attention"),
    ],
)
def test_a_model_that_onnxruntime_optimised_matches_the_original(name, operator):
    model = models.get(name)
    nodes = onnx.load(model.path).graph.node
    assert ("com.microsoft", operator) in {(node.domain, node.op_type) for node in nodes}
    session = native_session(model.path)
    for sample in model.samples():
        assert_matches(session, sample, FLOAT32)


@pytest.mark.parametrize("name", ["sklearn_pipeline", "sklearn_forest", "lightgbm", "xgboost"])
def test_a_classical_model_needs_no_python(name):
    model = models.get(name)
    assert_matches(native_session(model.path), model.samples()[0], FLOAT32)


def test_distilgpt2_decodes_the_tokens_of_torch_from_an_empty_cache():
    session, steps = open_session("distilgpt2"), models.get("distilgpt2").samples()
    names = [output.name.replace("present", "past_key_values") for output in session.get_outputs()]
    feeds, tokens = steps[0].feeds, []
    assert feeds[names[1]].shape[2] == 0
    for _ in steps:
        logits, *cache = session.run(None, feeds)
        tokens.append(logits[0, -1].argmax())
        feeds = dict(zip(names[1:], cache, strict=True))
        feeds["input_ids"] = np.array([tokens[-1:]])
        feeds["attention_mask"] = np.ones((1, cache[0].shape[2] + 1), np.int64)
    assert tokens == [step.expected["logits"][0, -1].argmax() for step in steps]


def test_silero_follows_a_stream_on_its_own_state():
    session, samples = open_session("silero_vad"), models.get("silero_vad").samples()
    stream = [sample for sample in samples if sample.feeds["sr"] == 16000]
    state, speech = stream[0].feeds["state"], []
    for sample in stream:
        probability, state = session.run(["output", "stateN"], sample.feeds | {"state": state})
        speech.append(probability)
    assert relative_error(speech, [sample.expected["output"] for sample in stream]) <= SPEECH


def test_piper_draws_new_noise_on_every_run():
    session, sample = open_session("piper"), models.get("piper").samples()[-1]
    feeds = sample.feeds | {"scales": np.float32([0.667, 1, 0])}
    first, second = (session.run(None, feeds)[0] for _ in range(2))
    assert relative_error(first, second) > 0.1


def test_a_half_precision_model_is_as_close_as_its_weights_allow():
    # Rounding to float16 errs by up to 2**-11. Allow that for the weights, and three times as much
    # for the activations of six layers. onnxruntime is 1.1e-3 from torch.
    session = open_session("minilm_fp16")
    for sample in models.get("minilm_fp16").samples():
        assert_matches(session, sample, 4 * 2**-11)


def test_a_four_bit_model_matches_onnxruntime():
    # Only the weights are quantised, and both runtimes compute in float32.
    ours, theirs = open_session("minilm_4bit"), open_session("minilm_4bit", onnxruntime)
    for sample in models.get("minilm_4bit").samples():
        assert (
            relative_error(ours.run(None, sample.feeds), theirs.run(None, sample.feeds)) <= FLOAT32
        )


@pytest.mark.parametrize(
    "name",
    [
        "minilm_int8",
        "minilm_int8_optimized",
        "minilm_fused_int8",
        "resnet50_qdq",
        "resnet50_qlinear",
    ],
)
def test_an_eight_bit_model_loses_no_more_than_in_onnxruntime(name):
    """Two right runtimes cannot agree closely where activations are rounded to eight bits.

    A last bit that differs sends a value to the next step, and later layers spread that. So the
    yardstick is the quantisation's own error: onnxruntime's distance from the unquantised network.
    Ours may exceed it by a tenth, and may lie at most half of it from onnxruntime's result.
    """
    samples = models.get(name).samples()[:3]

    def outputs(runtime):
        session = open_session(name, runtime)
        return np.concatenate([session.run(None, item.feeds)[0].ravel() for item in samples])

    ours, theirs = outputs(ort_core), outputs(onnxruntime)
    original = np.concatenate([x.ravel() for item in samples for x in item.expected.values()])
    yardstick = relative_error(theirs, original)
    assert relative_error(ours, original) <= 1.1 * yardstick
    assert relative_error(ours, theirs) <= yardstick / 2
