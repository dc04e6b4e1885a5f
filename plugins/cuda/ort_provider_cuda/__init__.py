"""The CUDA execution provider."""

from ort_bridge import Provider
from ort_provider_cuda._version import VERSION
from ort_provider_cuda.backend import OPTIONS, CudaBackend

__all__ = ["provider"]

provider = Provider("cuda", version=VERSION, backend=CudaBackend, options=OPTIONS)
