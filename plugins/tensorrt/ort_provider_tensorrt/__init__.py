"""The execution provider for NVIDIA TensorRT and TensorRT-RTX."""

from ort_bridge import Provider
from ort_provider_tensorrt.backend import TensorrtBackend
from ort_provider_tensorrt.options import OPTIONS

__all__ = ["provider"]

VERSION = "0.1.0"

provider = Provider("tensorrt", version=VERSION, backend=TensorrtBackend, options=OPTIONS)
