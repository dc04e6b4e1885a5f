"""Models that their makers publish as ONNX files."""

import json

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from tests.support.recipes import add_onnxruntime_samples, from_hub, from_wheel


def piper(model):
    """The noise scales are 0, which makes the sound repeatable."""
    voice = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
    config = model.folder / "model.onnx.json"
    from_hub("rhasspy/piper-voices", voice, model.path)
    from_hub("rhasspy/piper-voices", f"{voice}.json", config)
    numbers = json.loads(config.read_text(encoding="utf-8"))["phoneme_id_map"]

    def feeds(phonemes):
        padded = "^_" + "_".join(phonemes) + "_$"
        ids = np.array([[numbers[phoneme][0] for phoneme in padded]], np.int64)
        lengths, scales = np.array([ids.size], np.int64), np.array([0, 1, 0], np.float32)
        return {"input": ids, "input_lengths": lengths, "scales": scales}

    add_onnxruntime_samples(model, [feeds("ðə mædəl ɹʌnz ɔn ɛni pɹoʊsɛsɚ."), feeds("həloʊ.")])


def silero_vad(model):
    """The samples are consecutive chunks of a vowel-like sound, at each of the two rates."""
    import onnxruntime

    from_wheel("silero-vad", "6.2.3", "silero_vad/data/silero_vad.onnx", model.path)
    session = onnxruntime.InferenceSession(model.path, providers=["CPUExecutionProvider"])
    for rate, chunk, context in ((16000, 512, 64), (8000, 256, 32)):
        seconds = np.arange(8 * chunk + context) / rate
        phase = 2 * np.pi * (120 + 90 * seconds) * seconds
        formants = [
            np.exp(-(((n - 6) / 2) ** 2)) + np.exp(-(((n - 11) / 2) ** 2)) for n in range(20)
        ]
        sound = sum(0.05 * (0.2 + gain) * np.sin(n * phase) for n, gain in enumerate(formants))
        state = np.zeros((2, 1, 128), np.float32)
        for start in range(0, 8 * chunk, chunk):
            piece = sound[None, start : start + chunk + context].astype(np.float32)
            feeds = {"input": piece, "state": state, "sr": np.array(rate, np.int64)}
            output, state = session.run(["output", "stateN"], feeds)
            model.add_sample(feeds, {"output": output, "stateN": state})


def _page(height, width, text):
    """Black lines of text on white, scaled to [-1, 1], channels first."""
    image = Image.new("RGB", (width, height), "white")
    font = ImageFont.load_default(32)
    for top in range(4, height - 40, 64):
        ImageDraw.Draw(image).text((8, top), text, fill="black", font=font)
    return np.asarray(image, np.float32).transpose(2, 0, 1) / 127.5 - 1


def _paddle(model, file, sizes):
    from_wheel("rapidocr", "3.10.0", f"rapidocr/models/{file}", model.path)
    batches = [
        np.stack([_page(height, width, f"Invoice {417 * (n + 1)} is due") for n in range(batch)])
        for batch, height, width in sizes
    ]
    add_onnxruntime_samples(model, [{"x": batch} for batch in batches])


def ocr_det(model):
    _paddle(model, "PP-OCRv6_det_small.onnx", [(1, 640, 640), (2, 96, 352)])


def ocr_rec(model):
    _paddle(model, "PP-OCRv6_rec_small.onnx", [(1, 48, 320), (3, 48, 401)])


def ocr_cls(model):
    _paddle(model, "ch_ppocr_mobile_v2.0_cls_mobile.onnx", [(1, 48, 192), (5, 48, 192)])
