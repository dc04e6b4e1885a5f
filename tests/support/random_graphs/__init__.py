"""Seeded random graphs, run optimised, unoptimised and by an independent oracle.

`python -m tests.support.random_graphs FIRST LAST` checks a range of seeds, and prints the graph if
there is only one.
"""

import contextlib
from collections import Counter

import numpy as np

import ort_core
from ort_core.loading import load_model
from ort_core.passes import optimize
from tests.support.random_graphs import oracle, patterns, rewrites
from tests.support.random_graphs.builder import Builder


def generate(seed):
    b = Builder(seed)
    pieces = b.pick(1, 1, 2, 3)
    while pieces:
        if result := b.attempt(b.pick(*patterns.PATTERNS, *rewrites.PATTERNS)):
            pieces -= 1
            if not pieces or b.chance():
                b.outputs.append(result)
    return b


def check(seed):
    """Raise if the runtime is wrong on this seed's graph. Counts what was compared."""
    b = generate(seed)
    proto = b.model()
    cases = []
    for feeds in ({name: b.values[name] for name in b.inputs}, b.other_feeds()):
        with contextlib.suppress(oracle.Invalid):
            runs = [oracle.run(b.steps, b.constants | feeds, rng) for rng in (None, b.rng, b.rng)]
            cases.append((feeds, runs))
    model = load_model(proto)
    optimize(model, 0, None)
    for _, runs in cases:
        check_types(model.graph, runs[0])

    counts = Counter(graphs=1)
    errors = {tensor.name: tensor.error for tensor in b.outputs}
    for level in (0, 99):
        options = ort_core.SessionOptions()
        options.graph_optimization_level = ort_core.GraphOptimizationLevel(level)
        options.intra_op_num_threads = 1
        session = ort_core.InferenceSession(proto, options, providers=["cpu"])
        for index, (feeds, runs) in enumerate(cases):
            for (name, error), actual in zip(errors.items(), session.run(None, feeds), strict=True):
                where = f"{name} at level {level}, feed {index}"
                counts[compare(actual, [values[name] for values in runs], error, where)] += 1
    return counts


def check_types(graph, values):
    sizes = {}
    for value in graph.inputs + [value for node in graph.nodes for value in node.writes()]:
        array = values[value.name]
        assert value.dtype == array.dtype, f"{value} is {array.dtype}"
        if value.shape is not None:
            claimed = [
                sizes.setdefault(dim, size) if isinstance(dim, str) else dim
                for dim, size in zip(value.shape, array.shape, strict=True)
            ]
            assert tuple(claimed) == array.shape, f"{value} has the shape {array.shape}"


def compare(actual, results, error, where):
    """Says how much the comparison showed: exact, close, or loose for an ill-conditioned result."""
    expected = results[0]
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape), (
        f"{where}: {actual.dtype}{actual.shape}, not {expected.dtype}{expected.shape}"
    )
    if not error and actual.dtype not in oracle.ERRORS:
        np.testing.assert_array_equal(actual, expected, where)
        return "exact"
    actual, expected, *shaken = (array.astype(float) for array in (actual, *results))
    finite = np.isfinite(expected)
    if error and any((np.isfinite(other) != finite).any() for other in shaken):
        return "loose"
    scale = abs(expected[finite]).max(initial=0)
    spread = max(abs(other[finite] - expected[finite]).max(initial=0) for other in shaken)
    tolerance = 8 * (spread + error * scale) + 1e-37 if error else 0
    np.testing.assert_allclose(actual, expected, 0, tolerance, err_msg=where)
    return "loose" if tolerance > 0.05 * scale + 1e-30 else "close" if error else "exact"


def check_all(seeds):
    """The counts, and a message for each seed that failed."""
    counts, failures = Counter(), {}
    for seed in seeds:
        try:
            counts += check(seed)
        except Exception as error:
            failures[seed] = f"{type(error).__name__}: {' '.join(str(error).split())[:400]}"
    return counts, failures
