"""The cases that the conformance kit draws, what it could not test, and its tolerances."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest

from ort_core import testing
from ort_core.errors import InvalidArgument
from ort_core.testing import Status, checks
from ort_core.testing.cases import Case, Demand, Sample
from ort_core.testing.kit import Kit
from ort_core.testing.search import Search
from ort_core.testing.variations import Variations

MUTANT = "tests.sdk.mutants.provider:provider"
ROUNDING, UNREACHABLE = "tests.sdk.inexact:rounding", "tests.sdk.inexact:unreachable"


def drawn(operator, seed, effort=0.2):
    search = Search(operator, False, lambda cases: [None] * len(cases), seed)
    return [point.case.model for point in search.points(effort)]


def test_the_seed_decides_the_cases_and_the_effort_their_number():
    assert drawn("Gemm", 0) == drawn("Gemm", 0) != drawn("Gemm", 1)
    assert len(drawn("Gemm", 0, effort=1)) > 3 * len(drawn("Gemm", 0))


@pytest.mark.parametrize(
    ("equation", "factors"),
    [("ij,jk,kl->il", True), ("ij,jk->k", True), ("ij, jk->ik", False), ("ij,jk", False)],
)
def test_an_einsum_gets_infinities_unless_it_may_be_factored(equation, factors):
    inputs = [np.ones((2, 2), np.float32)] * (equation.count(",") + 1)
    model, feeds = testing.node_model("Einsum", inputs, equation=equation)
    seed = Case("seed", "Einsum", model.SerializeToString(), [Sample(feeds)])
    (case,) = (c for c in Variations(seed).static(False) if c.name.endswith("nan_and_infinity"))
    first, *_ = case.samples[0].feeds.values()
    assert case.samples[0].demand is Demand.VALUES and np.isnan(first).any()
    assert np.isinf(first).any() != factors


@pytest.mark.parametrize("setting", [{"effort": 0}, {"effort": float("nan")}, {"precision": "fp8"}])
def test_a_senseless_setting_is_refused(setting):
    with pytest.raises(InvalidArgument, match=r"above 0|choose from bfloat16"):
        testing.conform("cpu", **setting)


@pytest.mark.full
@pytest.mark.parametrize(
    "subject", ["float16 static packed 1x1 dense aligned Conv", "quantised 3x3 depthwise Conv"]
)
def test_a_narrow_provider_gets_many_cases_and_the_lifecycle(subject):
    with Kit(MUTANT, {"subject": subject}, effort=0.5) as kit:
        report = kit.run(["Conv", "lifecycle"])
    assert report.passed, report
    passed = {row["operator"]: row["passed"] for row in report.support()}
    assert passed["Conv"] > 40 and passed["lifecycle"] > 10


@pytest.mark.full
def test_a_failure_shows_its_node():
    options = {"subject": "float16 Sigmoid", "fault": "returns 42"}
    (failure,) = testing.conform(MUTANT, options, operators=["Sigmoid"]).failures
    assert "it is 42.0" in failure.message and "y0 = Sigmoid(float16[" in failure.message


def test_a_kernel_that_takes_no_case_is_not_a_pass():
    operators = ["Neg", "Relu", "com.example.Double"]
    report = testing.conform(UNREACHABLE, operators=operators, skip=["Relu/untested"], effort=0.1)
    assert not report.passed and "claimed, but never tested" in str(report)
    assert report.to_json()["untested"] == ["com.example.Double/untested"]
    assert [r.name for r in report.results if r.status is Status.SKIPPED] == ["Relu/untested"]


def test_a_type_without_expected_values_is_not_a_pass(monkeypatch):
    call = Kit._call

    def without_a_reference_for_halves(kit, function, argument):
        result = call(kit, function, argument)
        return None if function is checks.check and result.dtype == "float16" else result

    monkeypatch.setattr(Kit, "_call", without_a_reference_for_halves)
    report = testing.conform(MUTANT, {"subject": "Tanh"}, operators=["Tanh"], effort=0.1)
    assert [result.name for result in report.failures] == ["Tanh/untested_float16"]


@pytest.mark.full
@pytest.mark.parametrize(
    ("precision", "failing"),
    [
        ((), {"Abs", "Floor", "MatMul", "QuantizeLinear", "Tanh"}),
        ("bfloat16", {"Abs", "QuantizeLinear", "Tanh"}),
        ("int8", {"Abs", "Floor", "MatMul", "Tanh"}),
    ],
)
def test_a_precision_excuses_its_own_rounding_and_nothing_else(precision, failing):
    operators = ["Abs", "Floor", "MatMul", "QuantizeLinear", "Tanh"]
    report = testing.conform(ROUNDING, operators=operators, precision=precision, effort=0.5)
    assert {result.operator for result in report.failures} == failing, report


@pytest.mark.full
def test_every_report_states_the_tolerances(cli, tmp_path):
    files = "--report", "r.json", "--junit", "r.xml", "--matrix", "r.md"
    precision = "--precision=int8", "--precision=bfloat16"
    result = cli("conform", ROUNDING, "-o", "Floor", "--seed=3", *precision, *files)
    assert "conforms as bfloat16 and int8 hardware" in result.stdout
    report = json.loads((tmp_path / "r.json").read_text())
    assert report["settings"] == {
        "host": "ort-core",
        "seed": 3,
        "effort": 1,
        "precision": ["bfloat16", "int8"],
    }
    rule = report["tolerances"]["int8"]
    assert "one step" in rule and rule in result.stdout and rule in (tmp_path / "r.md").read_text()
    assert (
        ElementTree.parse(tmp_path / "r.xml").find(".//property[@name='int8']").get("value") == rule
    )
