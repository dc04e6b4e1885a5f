import os
import subprocess
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent
sys.path.insert(0, str(HERE))


@pytest.fixture
def on_stand_in():
    """Runs Python with these arguments behind the stand-in driver, and returns what it wrote."""
    import stand_in

    def run(*arguments, cwd=None, variables=None, **machine):
        environment = stand_in.environment(**machine) | (variables or {})
        environment["PYTHONPATH"] += os.pathsep + str(HERE.parents[2])
        command = [sys.executable, *map(str, arguments)]
        done = subprocess.run(command, env=environment, cwd=cwd, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout + done.stderr

    return run
