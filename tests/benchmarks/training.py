"""torch.compile(backend="ort") against eager mode and Inductor: training, and frozen inference."""

import tempfile
from contextlib import ExitStack
from statistics import geometric_mean

import numpy as np

from ort_core._system import meters
from ort_core._system.child import Child
from tests.benchmarks.sections import MEGABYTE, milliseconds

MODELS = {"bert": "BERT", "llama": "Llama", "resnet": "ResNet"}
TASKS = {"train": ("a training step", 0.9), "infer": ("frozen inference", 0.75)}
WARMING, ROUNDS = 2, 7


def _measure(backends, name, task, threads, cache):
    """PyTorch's version, each first call's seconds, and rounds by (seconds, answer, peak)."""
    environment = {"TORCHINDUCTOR_CACHE_DIR": cache, "HF_HUB_DISABLE_TELEMETRY": "1"}
    with ExitStack() as stack:
        children, firsts = [], []
        for backend in backends:
            children.append(child := Child("tests.benchmarks.training_worker", environment))
            stack.callback(child.stop, 0)
            version, first = child.take_turn("load", meters.__file__, name, task, backend, threads)
            firsts.append(first)
        rounds = [[] for _ in backends]
        for turn in range(WARMING + ROUNDS):
            for index in np.roll(range(len(backends)), turn):
                rounds[index].append(children[index].take_turn("call"))
    return version, firsts, np.array(rounds)[:, WARMING:]


def training(settings, report):
    """`-p none` leaves out Inductor, which takes minutes to compile."""
    backends = ["ort", "eager", *(["inductor"] if settings.peers else [])]
    peers = [backend.replace("ind", "Ind") for backend in backends[1:]]
    header = [title for peer in peers for title in (f"{peer}, ms", "Ratio")]
    report.table("training", "PyTorch model", "Threads", "ort-core, ms", *header)
    costs = []
    for task, (what, bound) in TASKS.items():
        for threads in settings.threads:
            ratios = []
            for name, title in MODELS.items():
                with tempfile.TemporaryDirectory() as cache:
                    version, firsts, (ours, *others) = _measure(
                        backends, name, task, threads, cache
                    )
                report.versions["PyTorch"], row = version, f"{title}, {what}"
                cells = [milliseconds(np.median(ours[:, 0]))]
                for other in others:
                    ratio = np.median(ours[:, 0] / other[:, 0])
                    cells += [milliseconds(np.median(other[:, 0])), f"{ratio:.2f}"]
                report.row(row, threads, *cells)
                ratios.append(float(cells[2]))
                if not np.allclose(ours[:, 1], others[0][:, 1], rtol=1e-2):
                    report.wrong.append(f"{row} gives {ours[:, 1]}, and eager {others[0][:, 1]}")
                costs.append((row, threads, firsts, [each[-1, 2] for each in (ours, *others)]))
            report.target(
                f"PyTorch, {what} over eager's, mean, {threads}", geometric_mean(ratios), bound
            )
    _costs(report, peers, costs)


def _costs(report, peers, costs):
    firsts = [f"{peer}, s" for peer in peers[1:]]
    peaks = [f"{peer}, MB" for peer in peers]
    report.table(
        "training_costs", "PyTorch model", "Threads", "First call, s", *firsts, "Peak, MB", *peaks
    )
    for row, threads, (first, _, *theirs), sizes in costs:
        seconds = [f"{each:.1f}" for each in (first, *theirs)]
        report.row(row, threads, *seconds, *(f"{size / MEGABYTE:.0f}" for size in sizes))
    trained = [sizes[0] / sizes[1] for row, _, _, sizes in costs if TASKS["train"][0] in row]
    report.target("PyTorch, a training step's peak memory over eager's, worst", max(trained), 1.1)
    if peers[1:]:
        worst = max(firsts[0] / firsts[2] for _, _, firsts, _ in costs)
        report.target("PyTorch, the first call over Inductor's, worst", worst, 1.0)
