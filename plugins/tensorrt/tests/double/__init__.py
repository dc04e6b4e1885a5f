"""TensorRT-RTX with a double for the one part that needs a GPU: running an engine.

A process that is started with `environment()` finds the CUDA provider's stand-in driver, and
site/tensorrt_rtx.py. There the parser and the builder are the real ones.
"""

import os
from pathlib import Path

from plugins.cuda.tests import stand_in

HERE = Path(__file__).parent


def environment(**settings):
    """`settings` describe the GPU, as for the stand-in driver."""
    env = stand_in.environment(**{"SM": 89, **settings})
    paths = [env["PYTHONPATH"], HERE / "site", HERE.parents[3]]
    return env | {"PYTHONPATH": os.pathsep.join(map(str, paths))}


is_active = stand_in.is_active
