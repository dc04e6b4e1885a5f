"""The one helper that inference needs, and behind it the real package's tools, if installed."""

import os
import sys

from ort_core.compat import real_package

_tools = [os.path.join(folder, "transformers") for folder in real_package()]
__path__ = [os.path.dirname(__file__), *_tools]
sys.path += _tools  # they import one another by their bare names
