"""The provider's state for one session."""

from __future__ import annotations

from ort_bridge import Backend, Call, Executable, Graph, Settings
from ort_bridge.errors import Unsupported
from ort_provider_cuda import device, driver

OPTIONS = device.OPTIONS


class CudaBackend(Backend):
    device: device.CudaDevice

    def __init__(self, settings: Settings, call: Call) -> None:
        super().__init__(settings, call)
        self.device = device.CudaDevice(settings.options)

    @classmethod
    def probe(cls) -> None:
        driver.device_count()

    def compile(self, call: Call, graph: Graph) -> Executable:
        raise Unsupported("the CUDA provider claimed no node")

    def close(self) -> None:
        self.device.close()
