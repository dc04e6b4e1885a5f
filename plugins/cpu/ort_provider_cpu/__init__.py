"""The CPU execution provider."""

from ort_bridge import Provider
from ort_provider_cpu.operators import registry

provider = Provider("cpu", kernels=registry)
