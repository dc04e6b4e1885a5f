"""An ONNX inference runtime with onnxruntime's Python API."""

from ort_core import errors
from ort_core._version import VERSION as __version__
from ort_core.binding import IOBinding
from ort_core.metadata import ModelMetadata, NodeArg
from ort_core.options import ExecutionMode, GraphOptimizationLevel, RunOptions, SessionOptions
from ort_core.ortvalue import OrtValue
from ort_core.providers.selection import (
    get_available_providers,
    register_execution_provider_library,
    unregister_execution_provider_library,
)
from ort_core.session import InferenceSession

__all__ = [
    "ExecutionMode",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "__version__",
    "errors",
    "get_available_providers",
    "register_execution_provider_library",
    "unregister_execution_provider_library",
]
