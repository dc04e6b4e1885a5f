"""Models that `torch.onnx.export` writes, with torch's own outputs."""

import numpy as np
import torch
import transformers

DECODED_TOKENS = 12


class _Function(torch.nn.Module):
    """A network behind a plain signature of tensors."""

    def __init__(self, network, function):
        super().__init__()
        self.network, self.function = network, function
        self.eval()

    def forward(self, *inputs):
        return self.function(self.network, *inputs)


def _export(model, module, inputs, outputs, shapes):
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        model.path,
        input_names=list(inputs),
        output_names=outputs,
        dynamic_shapes=shapes and (tuple(shapes),),
        opset_version=20,
        external_data=False,
    )


def _add_sample(model, module, inputs, outputs):
    with torch.no_grad():
        results = module(*inputs.values())
    model.add_sample(inputs, dict(zip(outputs, results, strict=True)))
    return results


def _pictures(batch):
    """Noise at three scales, which excites a trained network more as a photograph would."""
    layers = [torch.randn(batch, 3, side, side) for side in (7, 28, 224)]
    return sum(torch.nn.functional.interpolate(x, size=224, mode="bilinear") for x in layers) / 2


def resnet50(model):
    torch.manual_seed(0)
    network = transformers.ResNetForImageClassification.from_pretrained("microsoft/resnet-50")
    module = _Function(network, lambda network, pixels: (network(pixels).logits,))
    _export(model, module, {"pixel_values": _pictures(2)}, ["logits"], [{0: "batch"}])
    for batch in (1, 3):
        _add_sample(model, module, {"pixel_values": _pictures(batch)}, ["logits"])


def whisper_encoder(model):
    source = "openai/whisper-tiny"
    network = transformers.WhisperModel.from_pretrained(source).encoder
    module = _Function(network, lambda network, features: (network(features).last_hidden_state,))
    seconds = np.arange(30 * 16000) / 16000
    sound = np.sin(2 * np.pi * (200 + 20 * seconds) * seconds) * np.sin(5 * seconds) ** 2
    sound += 0.02 * np.random.default_rng(0).standard_normal(sound.size)
    extractor = transformers.WhisperFeatureExtractor.from_pretrained(source)
    inputs = dict(extractor(sound, sampling_rate=16000, return_tensors="pt"))
    _export(model, module, inputs, ["last_hidden_state"], None)
    _add_sample(model, module, inputs, ["last_hidden_state"])


def _decode_step(network, tokens, mask, *past):
    cache = transformers.DynamicCache()
    for layer in range(len(past) // 2):
        cache.update(past[2 * layer], past[2 * layer + 1], layer)
    result = network(tokens, attention_mask=mask, past_key_values=cache, use_cache=True)
    layers = result.past_key_values.layers
    return result.logits, *(tensor for layer in layers for tensor in (layer.keys, layer.values))


def distilgpt2(model):
    """The samples are the steps of one greedy decoding, from a prompt and an empty cache."""
    source = "distilbert/distilgpt2"
    network = transformers.GPT2LMHeadModel.from_pretrained(source)
    module = _Function(network, _decode_step)
    config = network.config
    slots = [f"{layer}.{kind}" for layer in range(config.n_layer) for kind in ("key", "value")]
    outputs = ["logits", *(f"present.{slot}" for slot in slots)]

    def inputs(tokens, past):
        mask = torch.ones(len(tokens), past[0].shape[2] + tokens.shape[1], dtype=torch.int64)
        cache = {f"past_key_values.{slot}": item for slot, item in zip(slots, past, strict=True)}
        return {"input_ids": tokens, "attention_mask": mask, **cache}

    def zeros(batch, length):
        head_size = config.n_embd // config.n_head
        return [torch.zeros(batch, config.n_head, length, head_size) for _ in slots]

    shapes = [{0: "batch", 1: "seq"}, {0: "batch", 1: "past + seq"}]
    shapes += [{0: "batch", 2: "past"} for _ in slots]
    _export(
        model, module, inputs(torch.ones(2, 3, dtype=torch.int64), zeros(2, 5)), outputs, shapes
    )

    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    tokens = tokenizer("Once upon a time, in a small town by", return_tensors="pt").input_ids
    past = zeros(1, 0)
    for _ in range(DECODED_TOKENS):
        logits, *past = _add_sample(model, module, inputs(tokens, past), outputs)
        tokens = logits[:, -1:].argmax(-1)
