"""The execution provider for Huawei Ascend NPUs: `atc` compiles, and AscendCL runs."""

from ort_bridge import Provider
from ort_provider_cann.backend import CannBackend
from ort_provider_cann.options import OPTIONS

__all__ = ["provider"]

VERSION = "0.1.0"

provider = Provider("cann", version=VERSION, backend=CannBackend, options=OPTIONS)
