"""The `onnx.backend` interface."""

from ort_core.backend import *  # noqa: F403
