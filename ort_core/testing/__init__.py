"""Tools for testing providers: the conformance kit, and helpers for pytest."""

from ort_core.testing.cases import write_case
from ort_core.testing.compare import assert_matches, difference
from ort_core.testing.helpers import (
    assert_conforms,
    assert_matches_cpu,
    conformance_tests,
    node_model,
    run_model,
)
from ort_core.testing.kit import conform
from ort_core.testing.report import Report, Result, Status

__all__ = [
    "Report",
    "Result",
    "Status",
    "assert_conforms",
    "assert_matches",
    "assert_matches_cpu",
    "conform",
    "conformance_tests",
    "difference",
    "node_model",
    "run_model",
    "write_case",
]
