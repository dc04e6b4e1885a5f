"""Long use leaves memory, threads and file descriptors flat."""

import json
import sys

import pytest

from tests.support import wheels

# The allocators settle by this much. It is 23 bytes a run, or 2.3 KiB a session.
SETTLING_KIB = 2048


@pytest.mark.long
@pytest.mark.parametrize(("work", "count"), [("runs", 100_000), ("sessions", 1000)])
def test_nothing_grows(work, count):
    command = sys.executable, "-m", "tests.robustness.soak", work, str(count)
    first, *_, last = history = json.loads(wheels.run(*command, cwd=wheels.ROOT))
    assert last["kib"] - first["kib"] < SETTLING_KIB, history
    assert (last["threads"], last["files"]) == (first["threads"], first["files"]), history
