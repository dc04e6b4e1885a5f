"""Unmodified libraries give the same results through the switch as on onnxruntime."""

import os
import pickle
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from tests.support import models
from tests.support.recipes import from_hub

pytestmark = pytest.mark.full

PROGRAMS = Path(__file__).with_name("client_programs.py")
REAL = os.path.dirname(onnxruntime.__file__)
# It needs an older transformers than the other tests do, so it has a folder of its own.
OPTIMUM = """optimum-onnx==0.1.0 optimum==2.1.0
transformers==4.57.6 tokenizers==0.22.2 huggingface_hub==0.36.2"""


@pytest.fixture
def run(tmp_path, request):
    def run(program, *folders, switched, packages=()):
        request.getfixturevalue("loopback_only")  # not before the models have been fetched
        launcher = ["-m", "ort_core", "exec"] if switched else []
        command = [sys.executable, *launcher, PROGRAMS, program, "results", *folders]
        path = os.pathsep.join([*map(str, packages), os.environ["PYTHONPATH"]])
        environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONPATH": path}
        done = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        results = pickle.loads((tmp_path / "results").read_bytes())
        libraries, modules = results.pop("libraries"), str(results.pop("modules"))
        assert (REAL in libraries, REAL in modules) == (not switched, not switched)
        assert ("ort_provider_cpu" in libraries) == switched
        return results

    return run


@pytest.fixture
def compare(run):
    def compare(program, *folders):
        ours, theirs = (run(program, *folders, switched=switched) for switched in (True, False))
        for name, expected in theirs.items():
            if isinstance(expected, np.ndarray):
                np.testing.assert_allclose(ours[name], expected, rtol=0, atol=1e-3, strict=True)
            else:
                assert ours[name] == expected
        return ours

    return compare


def test_the_manual_s_example_embeds_sentences_in_ten_lines(capsys):
    page = (models.ROOT / "sdk_docs" / "migrating.md").read_text()
    example = page.split('```python title="embedding"\n')[1].split("```")[0]
    exec(example, {})
    same, near, far = map(float, capsys.readouterr().out.strip("[]\n").split())
    assert len(example.splitlines()) <= 10
    assert same == pytest.approx(1) and near > far + 0.3


def test_fastembed(compare):
    ferry, boat, books, *_ = compare("fastembed", models.get("minilm").folder)["embeddings"]
    assert ferry @ boat > ferry @ books + 0.3


def test_rapidocr(compare):
    folders = [models.get(f"ocr_{stage}").folder for stage in ("det", "cls", "rec")]
    assert compare("rapidocr", *folders)["text"][0] == "Invoice 417 is due"


def test_piper(compare):
    sound = compare("piper", models.get("piper").folder)["sound"]
    assert sound.size > 22050 and sound.std() > 0.01


def test_silero_vad(compare, tmp_path):
    """Two utterances of Piper's, between silences."""
    pieces = [np.zeros(16000)]
    for sample in models.get("piper").samples():
        sound = sample.expected["output"].ravel()
        times = np.arange(0, sound.size, 22050 / 16000)
        pieces += [np.interp(times, np.arange(sound.size), sound), pieces[0]]
    np.save(tmp_path / "speech.npy", np.concatenate(pieces).astype(np.float32))
    assert len(compare("silero_vad", "speech.npy")["speech"]) == 2


def test_optimum_generates_the_text_that_torch_does(run):
    def install(folder):
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"]
        subprocess.run([*pip, "--target", folder, *OPTIMUM.split()], check=True)

    def assemble(folder):
        (folder / "model.onnx").hardlink_to(model.path)
        for name in ("config.json", "generation_config.json", "tokenizer.json"):
            from_hub("distilbert/distilgpt2", name, folder / name)

    model = models.get("distilgpt2")
    packages = models.cached("optimum-onnx-0.1.0", install)
    folder = models.cached("distilgpt2-for-optimum", assemble)
    generated = run("optimum", folder, switched=True, packages=[packages])["generated"]
    steps = [sample.feeds["input_ids"][0] for sample in model.samples()]
    tokens, text = generated[False]
    assert tokens == np.concatenate(steps).tolist() and text.startswith("Once upon a time")
    assert generated[True] == generated[False]  # with IOBinding's raw pointers, and without
