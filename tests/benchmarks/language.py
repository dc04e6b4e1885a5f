"""SmolLM2 through `Generator`, against onnxruntime-genai and llama.cpp."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from statistics import median
from time import perf_counter

import numpy as np

from ort_core._system import meters
from ort_core._system.child import Child
from tests.support import language_models, models

WIDTHS = {"4-bit": ("int4", "Q4_0", 0.4, 0.7), "8-bit": ("int8", "Q8_0", 0.6, 0.8)}
"""The builder's name and llama.cpp's, and the targets for a prompt and a token."""
PEERS = "genai", "llama.cpp"
ROUNDS = {128: 5, 1500: 2}  # by the length of the prompt
ANSWER = 24
CACHE_BYTES = 30 * 2 * 3 * 64 * 4  # a position: layers, key and value, heads, size, float32
LLAMA_CPP = "llama-cpp-python==0.3.38"
QUIET = {"ORT_DISABLE_TELEMETRY": "1"}


def llama_cpp():
    """Built for this processor, which takes some minutes, once. Its AMX code is left out: where
    the system does not grant the tiles, it dies of an illegal instruction."""
    wanted = {"AVX2", "FMA", "F16C", "AVX_VNNI", "AVX512_VNNI", "AVX512_BF16"}
    with open("/proc/cpuinfo") as file:
        flags = set(file.read().upper().split())
    sets = sorted(wanted & flags | {"AVX512"} if "AVX512F" in flags else wanted & flags)

    def install(folder):
        switches = ["-DLLAVA_BUILD=OFF", *(f"-DGGML_{name}=ON" for name in sets)]
        switches += ["-DGGML_NATIVE=OFF"] if sets else []
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-cache-dir"]
        environment = {**os.environ, "CMAKE_ARGS": " ".join(switches)}
        subprocess.run([*pip, "-t", folder, LLAMA_CPP, "diskcache"], check=True, env=environment)

    return models.cached("-".join([LLAMA_CPP.replace("==", "-"), *sets]).lower(), install)


def bandwidth(threads):
    """Bytes a second at which NumPy's vector code reads an array far larger than any cache."""
    parts = np.ones((threads, (1 << 27) // threads), np.int32)
    with ThreadPoolExecutor(threads) as pool:

        def read():
            start = perf_counter()
            list(pool.map(np.max, parts))
            return parts.nbytes / (perf_counter() - start)

        return max(read() for _ in range(5))


def bytes_a_token(folder):
    """Of the weights that every token multiplies; of an embedding table it reads one row."""
    import onnx

    graph = onnx.load(folder / "model.onnx", load_external_data=False).graph
    read = {name for node in graph.node if node.op_type == "MatMulNBits" for name in node.input}
    entries = [entry for x in graph.initializer if x.name in read for entry in x.external_data]
    return sum(int(entry.value) for entry in entries if entry.key == "length")


def _prompt(length, turn):
    """Its first token differs in each turn, so that no cache can serve it."""
    text = np.resize(language_models.passage_tokens(), length - 1)
    return [100 + turn, *text.tolist()]


class _Entrant:
    def __init__(self, stack, *arguments):
        child = Child("tests.benchmarks.language_worker", QUIET)
        stack.callback(child.stop, 0)
        self.ask = child.take_turn
        self.version, self.bare = self.ask("load", meters.__file__, *arguments)
        self.ask("answer", _prompt(16, -1), 4)


def _turns(entrants, length, rounds):
    """By entrant, an array of rounds by (prompt, token, first token, peak)."""
    results = [[] for _ in entrants]
    for turn in range(rounds):
        for index in np.roll(range(len(entrants)), turn):
            results[index].append(
                entrants[index].ask("answer", _prompt(length, turn + length), ANSWER)
            )
    return [np.array(each) for each in results]


def _row(report, row, threads, column, bound, ours, peers):
    """Its cells. llama.cpp is given the better of its two kinds of attention."""
    best = sorted(peers[1:], key=lambda peer: median(peer[:, column]))[:1]
    cells = [median(ours[:, column]) * 1e3]
    for name, most, peer in zip(PEERS, (bound, 1.0), peers[:1] + best, strict=False):
        cells += [median(peer[:, column]) * 1e3, median(ours[:, column] / peer[:, column])]
        report.target(f"{row}, {threads}, over {name}'s", cells[-1], most)
    return [row, threads, *(f"{cell:.2f}" if cell < 100 else f"{cell:,.0f}" for cell in cells)]


def language(settings, report):
    """`-p onnxruntime` leaves out llama.cpp, and `-p none` both peers."""
    names = PEERS[: len(settings.peers)]
    header = [title for name in names for title in (f"{name}, ms", "Ratio")]
    report.table("language", "SmolLM2", "Threads", "ort-core, ms", *header, "Bandwidth")
    memory = []
    for title, (precision, kind, *bounds) in WIDTHS.items():
        folder = language_models.folder("smollm2", precision)
        for threads in settings.threads:
            starts = [(name, str(folder), threads) for name in ("ort_core", *names[:1])]
            if "llama.cpp" in names:
                path = models.made("gguf_files", "smollm2_gguf", kind) / "model.gguf"
                starts += [("llama_cpp", str(path), threads, str(llama_cpp()), x) for x in (0, 1)]
            with ExitStack() as stack:
                entrants = [_Entrant(stack, *each) for each in starts]
                found = {n: _turns(entrants, n, rounds) for n, rounds in ROUNDS.items()}
            report.versions |= {x: e.version for x, e in zip(names, entrants[1:], strict=False)}
            speed, weights = bandwidth(threads), bytes_a_token(folder)
            for length, (ours, *peers) in found.items():
                row = f"{title}, a prompt of {length:,}"
                report.row(*_row(report, row, threads, 0, bounds[0], ours, peers), "")
                share = (weights + length * CACHE_BYTES) / median(ours[:, 1]) / speed
                row, last = (
                    f"{title}, a token after {length:,}",
                    f"{share:.0%} of {speed / 1e9:.0f} GB/s",
                )
                report.row(*_row(report, row, threads, 1, bounds[1], ours, peers), last)
                if not all((ours[:, 2] == peer[:, 2]).any() for peer in peers):
                    report.wrong.append(f"{title}: the first tokens after {length} never agree")
        peaks = [each[-1, 3] for each in found[max(ROUNDS)]]
        memory.append((title, folder, entrants[0].bare, [*peaks[:2], *sorted(peaks[2:])[:1]]))
    _memory(report, names, memory)


def _memory(report, names, rows):
    report.table("language_memory", "Peak, MB", "Weights", "Cache", "Bare", "ort-core", *names)
    for title, folder, bare, peaks in rows:
        weights = (folder / "model.onnx.data").stat().st_size
        cache = (max(ROUNDS) + ANSWER) * CACHE_BYTES
        report.row(title, *(f"{size / 1e6:.0f}" for size in (weights, cache, bare, *peaks)))
        factor = (peaks[0] - cache - bare) / weights
        report.target(f"{title}, peak less cache and bare, over weights", factor, 1.3)
