"""Random graphs near each pass and fusion give the oracle's answers, optimised or not."""

import pytest

from ort_core.passes import cast_chains, identities
from tests.support.random_graphs import check_all


def check(seeds):
    counts, failures = check_all(seeds)
    assert not failures, "to see one: python -m tests.support.random_graphs SEED"
    assert counts["loose"] < 0.03 * (counts["exact"] + counts["close"])


def test_a_few_hundred_graphs():
    check(range(400))


@pytest.mark.long
def test_twenty_thousand_graphs():
    check(range(20_000))


@pytest.mark.parametrize(
    ("module", "name", "fault"),
    [
        (cast_chains, "can_skip", lambda *types: True),
        (identities, "_ORDERED", {"Softmax", "Neg"}),
    ],
    ids=["casts", "identities"],
)
def test_a_faulty_pass_is_noticed(monkeypatch, module, name, fault):
    monkeypatch.setattr(module, name, fault)
    assert any(check_all([seed])[1] for seed in range(400))
