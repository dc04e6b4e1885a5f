"""Ordinary uses of libraries that are built on onnxruntime. Nothing here knows of ort-core.

python client_programs.py NAME RESULTS.pickle FOLDER...
"""

import pickle
import sys
from pathlib import Path

import numpy as np

SENTENCES = [
    "The ferry leaves at nine.",
    "A boat departs in the morning, if the wind has dropped by then.",
    "Übermäßig viele Bücher",
    "",
    "many words " * 150,
]


def fastembed(minilm):
    from fastembed import TextEmbedding

    name = "sentence-transformers/all-MiniLM-L6-v2"
    model = TextEmbedding(name, "cache", specific_model_path=minilm, local_files_only=True)
    return {"embeddings": np.array(list(model.embed(SENTENCES, batch_size=3)))}


def rapidocr(detector, classifier, recognizer):
    from PIL import Image, ImageDraw, ImageFont
    from rapidocr import RapidOCR

    page, font = Image.new("RGB", (640, 240), "white"), ImageFont.load_default(32)
    for row, line in enumerate(["Invoice 417 is due", "Total: 1,250.00", "Thank you"]):
        ImageDraw.Draw(page).text((20, 20 + 70 * row), line, fill="black", font=font)
    folders = {"Det": detector, "Cls": classifier, "Rec": recognizer}
    engine = RapidOCR(params={f"{k}.model_path": f"{v}/model.onnx" for k, v in folders.items()})
    result = engine(np.array(page))
    return {"text": list(result.txts), "boxes": result.boxes, "scores": np.array(result.scores)}


def piper(voice):
    from piper import PiperVoice, SynthesisConfig

    quiet = SynthesisConfig(noise_scale=0, noise_w_scale=0)
    text = "The ferry leaves at nine. Please bring your ticket."
    chunks = list(PiperVoice.load(f"{voice}/model.onnx").synthesize(text, quiet))
    sound = np.concatenate([chunk.audio_float_array for chunk in chunks])
    return {"phonemes": [chunk.phonemes for chunk in chunks], "sound": sound}


def silero_vad(speech):
    import torch
    from silero_vad import get_speech_timestamps, load_silero_vad

    model, sound = load_silero_vad(onnx=True), torch.from_numpy(np.load(speech))
    return {
        "speech": get_speech_timestamps(sound, model),
        "probabilities": model.audio_forward(sound, 16000).numpy(),
    }


def optimum(folder):
    from optimum.onnxruntime import ORTModelForCausalLM
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer("Once upon a time, in a small town by", return_tensors="pt")
    model, results = ORTModelForCausalLM.from_pretrained(folder), {}
    for model.use_io_binding in (False, True):
        tokens = model.generate(**prompt, max_new_tokens=11, do_sample=False)[0].tolist()
        results[model.use_io_binding] = tokens, tokenizer.decode(tokens)
    return {"generated": results}


if __name__ == "__main__":
    program, target, *folders = sys.argv[1:]
    results = globals()[program](*folders)
    results["libraries"] = Path("/proc/self/maps").read_text()
    results["modules"] = [
        getattr(module, "__file__", None) for module in list(sys.modules.values())
    ]
    Path(target).write_bytes(pickle.dumps(results))
