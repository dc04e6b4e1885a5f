"""Tree ensembles, and the ZipMap that usually follows a classifier."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ort_bridge.dtypes import CODES, FLOATS, Array, DType
from ort_bridge.graph import Node, Value
from ort_provider_cpu.operators.ml import trees
from ort_provider_cpu.operators.ml.common import DOMAIN, NUMBERS, TRANSFORMS, labels
from ort_provider_cpu.operators.ml.forest import Forest
from ort_provider_cpu.plan import Plan, lowering

# `Test` in native/ml/forest.c. Its indices cannot overflow, since a model holds under 2 GB.
_TEST = np.dtype([("low", "u8"), ("span", "u8"), ("column", "u4"), ("next", "u4")])
_FLOAT32 = np.dtype(np.float32)
# Deeper trees are not searched for the boosted form, since the search takes a round for each level.
_DEEPEST_BOOSTED = 256


def _has_native_transform(node: Node) -> bool:
    return node.attributes.get("post_transform") not in ("PROBIT", TRANSFORMS.index("PROBIT"))


def _target_of_each_tree(forest: Forest) -> Array | None:
    """If, as in boosting, each tree gives exactly one vote, and always to the same target."""
    is_leaf = forest.is_leaf
    if not is_leaf.any() or (forest.vote_count[is_leaf] != 1).any():
        return None
    target = np.where(is_leaf, forest.targets[forest.first_vote * is_leaf], -1)
    # Each round carries the leaves' targets up a level, wherever both sides agree.
    waiting = np.flatnonzero(~is_leaf)
    for _ in range(min(forest.depths.max(initial=0), _DEEPEST_BOOSTED)):
        left, right = target[forest.next[waiting]], target[forest.next[waiting] + 1]
        ready = (left >= 0) & (left == right)
        target[waiting[ready]] = left[ready]
        waiting = waiting[~ready]
    roots = target[: len(forest.depths)]
    return roots if (roots >= 0).all() else None


def _lower(
    plan: Plan,
    ensemble: trees.Ensemble,
    inputs: Sequence[Value | None],
    outputs: Sequence[Value | None],
    dtype: DType,
    **params: Any,
) -> None:
    forest = ensemble.forest
    tests = np.empty(len(forest.low), _TEST)
    for name in ("low", "span", "column", "next"):
        tests[name] = getattr(forest, name)
    leaves = forest.is_leaf
    first, count = forest.first_vote[leaves], forest.vote_count[leaves]
    targets = _target_of_each_tree(forest) if ensemble.aggregate in ("SUM", "AVERAGE") else None
    if targets is None:
        tests["low"][leaves] = first | count << 32
        params |= {"targets": forest.targets, "weights": forest.weights}
    else:
        tests["low"][leaves] = forest.weights[first].view(np.uint64)
        params |= {"targets": targets}
    plan.step(
        "forest",
        inputs,
        outputs,
        tests=tests,
        depths=forest.depths,
        steps_in_a_row=forest.depths.sum() + len(forest.depths),
        features=forest.features,
        last_feature=forest.feature_count - 1,
        base=ensemble.base,
        target_count=ensemble.target_count,
        aggregate=trees.AGGREGATES.index(ensemble.aggregate),
        transform=TRANSFORMS.index(ensemble.transform),
        output_type=CODES[dtype],
        **params,
    )


@lowering("TreeEnsemble", domain=DOMAIN, types=FLOATS, where=_has_native_transform)
def tree_ensemble(plan: Plan, node: Node, **attributes: Any) -> None:
    (x,) = node.inputs
    assert x is not None and x.dtype is not None
    _lower(plan, trees.TreeEnsemble(**attributes), [x], [node.output(0)], x.dtype)


@lowering("TreeEnsembleRegressor", domain=DOMAIN, types=NUMBERS, where=_has_native_transform)
def regressor(plan: Plan, node: Node, **attributes: Any) -> None:
    ensemble = trees.TreeEnsembleRegressor(**attributes)
    _lower(plan, ensemble, [node.input(0)], [node.output(0)], _FLOAT32)


@lowering("TreeEnsembleClassifier", domain=DOMAIN, types=NUMBERS, where=_has_native_transform)
def classifier(plan: Plan, node: Node, **attributes: Any) -> None:
    ensemble = trees.TreeEnsembleClassifier(**attributes)
    inputs = [node.input(0), Value.of("labels", ensemble.labels)]
    outputs = [node.output(1), node.output(0)]
    binary, complement = ensemble.binary, ensemble.complement
    _lower(plan, ensemble, inputs, outputs, _FLOAT32, binary=binary, complement=complement)


@lowering("ZipMap", domain=DOMAIN, types=[np.float32])
def zip_map(
    plan: Plan,
    node: Node,
    *,
    classlabels_int64s: Sequence[int] = (),
    classlabels_strings: Sequence[str] = (),
) -> None:
    keys = Value.of("labels", labels(classlabels_strings, classlabels_int64s))
    plan.step("zip_map", [node.input(0), keys], [node.output(0)])
