import os
from pathlib import Path

import pytest


@pytest.fixture
def loopback_only(tmp_path, monkeypatch):
    """The test fails if a process that it starts tries to reach, or listen to, another machine."""
    guard = Path(__file__).parents[1] / "support" / "loopback_only"
    log = tmp_path / ".network"
    log.touch()
    monkeypatch.setenv("ORT_TEST_NETWORK_LOG", str(log))
    monkeypatch.setenv("PYTHONPATH", str(guard), prepend=os.pathsep)
    yield
    assert log.read_text() == ""
