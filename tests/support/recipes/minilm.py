"""MiniLM as it is published for ONNX, with torch's outputs from the original weights."""

import numpy as np
import torch
from transformers import AutoModel, AutoTokenizer

from tests.support.models import get
from tests.support.recipes import from_hub

SOURCE = "sentence-transformers/all-MiniLM-L6-v2"
PUBLISHED = "Xenova/all-MiniLM-L6-v2"
TEXT = (
    "A runtime loads a model, hands each part of its graph to a provider, and checks that both "
    "were built against the same table before any of the provider's code runs. "
)
WORDS = TEXT.split() * 20
# Batch and length. Every row but the first is shorter than the length, and so is padded.
SIZES = [(1, 128), (1, 16), (3, 37), (16, 9), (1, 2), (2, 300)]


def minilm(model):
    from_hub(PUBLISHED, "onnx/model.onnx", model.path)
    for name in ("tokenizer.json", "tokenizer_config.json", "config.json"):
        from_hub(PUBLISHED, name, model.folder / name)
    tokenizer = AutoTokenizer.from_pretrained(SOURCE)
    network = AutoModel.from_pretrained(SOURCE).eval()
    for batch, length in SIZES:
        texts = [" ".join(WORDS[row : row + length // (1 + row % 4)]) for row in range(batch)]
        encoded = tokenizer(texts, padding="max_length", truncation=True, max_length=length)
        feeds = {name: np.array(rows, np.int64) for name, rows in encoded.items()}
        with torch.no_grad():
            result = network(**{name: torch.from_numpy(value) for name, value in feeds.items()})
        model.add_sample(feeds, {"last_hidden_state": result.last_hidden_state})


def minilm_int8(model):
    """The references are those of the unquantised network."""
    from_hub(PUBLISHED, "onnx/model_quantized.onnx", model.path)
    for sample in get("minilm").samples():
        model.add_sample(sample.feeds, sample.expected)
