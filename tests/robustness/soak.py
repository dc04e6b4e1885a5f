"""`python -m tests.robustness.soak runs|sessions COUNT` prints what the process holds over time."""

import json
import os
import re
import sys
import threading
from pathlib import Path

import numpy as np

import ort_core
from tests.support.text_models import parse

CHECKPOINTS = 10
THREADS = 8

# Native steps, a NumPy kernel, a body, a sequence and strings; and an index that may be refused.
MODEL = parse(
    """g (int64[B, T] ids, bool flag, string[S] words)
        => (float[B, T, 64] y, seq(float) q, string[S] w) {
        e = Gather(table, ids)
        k = Transpose<perm = [0, 2, 1]>(e)
        s = MatMul(e, k)
        p = Softmax(s)
        a = MatMul(p, e)
        y = If(flag) <then_branch = t () => (float[B, T, 64] r) { r = MatMul(a, weights) },
                      else_branch = f () => (float[B, T, 64] h) { h = Hardmax(a) }>
        q = SequenceConstruct(y, p)
        w = StringConcat(words, words)
    }""",
    table=np.linspace(-1, 1, 6400, dtype=np.float32).reshape(100, 64),
    weights=np.eye(64, dtype=np.float32),
)


def open_session():
    options = ort_core.SessionOptions()
    options.intra_op_num_threads = 2
    return ort_core.InferenceSession(MODEL, options, ["cpu"])


def run(session, random, count):
    for _ in range(count):
        ids = random.integers(100, size=(random.integers(1, 4), random.integers(1, 65)))
        if beyond_the_table := random.random() < 0.05:
            ids[0, 0] = 100
        feeds = {"ids": ids, "flag": random.random() < 0.5, "words": ["word"] * len(ids)}
        try:
            assert session.run(None, feeds)[0].shape == (*ids.shape, 64) and not beyond_the_table
        except ort_core.errors.InvalidArgument:
            assert beyond_the_table


def holdings():
    status = Path("/proc/self/status").read_text()
    memory, threads = (
        int(re.search(rf"{key}:\s*(\d+)", status)[1]) for key in ("VmRSS", "Threads")
    )
    return {"kib": memory, "threads": threads, "files": len(os.listdir("/proc/self/fd"))}


def many_runs(count):
    session, history = open_session(), []
    barrier = threading.Barrier(THREADS, lambda: history.append(holdings()))

    def work(seed):
        random = np.random.default_rng(seed)
        for _ in range(CHECKPOINTS):
            run(session, random, count // CHECKPOINTS // THREADS)
            barrier.wait()

    threading.excepthook = lambda raised: (sys.excepthook(*raised[:3]), os._exit(1))
    workers = [threading.Thread(target=work, args=[seed]) for seed in range(THREADS)]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    return history


def many_sessions(count):
    random, history = np.random.default_rng(0), []
    for _ in range(CHECKPOINTS):
        for _ in range(count // CHECKPOINTS):
            with open_session() as session:
                run(session, random, 3)
        history.append(holdings())
    return history


if __name__ == "__main__":
    print(json.dumps({"runs": many_runs, "sessions": many_sessions}[sys.argv[1]](int(sys.argv[2]))))
