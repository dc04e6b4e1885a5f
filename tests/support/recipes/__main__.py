"""Run one recipe: `MODULE NAME FOLDER`."""

import importlib
import sys
from pathlib import Path

from tests.support.models import Model

module, name, folder = sys.argv[1:]
getattr(importlib.import_module(f"tests.support.recipes.{module}"), name)(Model(Path(folder)))
