"""The switch: makes `import onnxruntime` give this runtime.

The folder `switch` holds a package of that name. Putting it first on Python's path is all that is
needed, and `multiprocessing` hands that path to its workers.
"""

from __future__ import annotations

import importlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from ort_core.errors import Fail

__all__ = ["environment", "install", "is_installed"]

FOLDER = str(Path(__file__).with_name("switch"))


def is_installed() -> bool:
    """Whether `onnxruntime` has been imported, and is this runtime."""
    return hasattr(sys.modules.get("onnxruntime"), "__ort_core_version__")


def install() -> None:
    """Call it before anything imports onnxruntime. Calling it again does nothing."""
    if is_installed():
        return
    if real := sys.modules.get("onnxruntime"):
        raise Fail(
            f"onnxruntime has been imported already, from {getattr(real, '__file__', None)}. Call "
            "ort_core.compat.install() before the first import of it, or of any library that uses "
            "it, or start the program with `ort exec`."
        )
    sys.modules.pop("onnxruntime", None)  # None there forbids the import
    sys.path.insert(0, FOLDER)
    importlib.import_module("onnxruntime")


def environment(base: Mapping[str, str] = os.environ) -> dict[str, str]:
    """Variables under which a new Python process, and those that it starts, have the switch on."""
    folders = filter(None, (FOLDER, base.get("PYTHONPATH")))
    return {**base, "PYTHONPATH": os.pathsep.join(folders)}


def real_package() -> list[str]:
    """The folder of the real onnxruntime, if that is installed."""
    folders = (Path(entry, "onnxruntime").absolute() for entry in sys.path)
    return [str(folder) for folder in folders if (folder / "quantization").is_dir()][:1]
