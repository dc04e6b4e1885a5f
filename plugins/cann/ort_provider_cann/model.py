"""An offline model (.om) on the device."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np

from ort_bridge import Call, DeviceTensor, Direction, dtypes
from ort_bridge.compiling import Artifact
from ort_bridge.errors import Fail
from ort_provider_cann.acl import DTYPES, ffi
from ort_provider_cann.device import AscendDevice, pointer


class Port(NamedTuple):
    name: str
    dtype: dtypes.DType
    shape: tuple[int, ...]
    size: int
    """Of the buffer that the model wants, which may be padded."""


class Model:
    """Not for two threads at once: AscendCL wants a lock for each model."""

    def __init__(self, device: AscendDevice, artifact: Artifact) -> None:
        self._device, self._acl = device, device.acl
        self._last_run: ExitStack | None = None
        data, made = ffi.from_buffer(artifact), ffi.new("uint32_t *")
        with device.current(), ExitStack() as undo, ExitStack() as scratch:
            self._acl.call("aclmdlLoadFromMem", data, len(data), made)
            self._id = made[0]
            undo.callback(self._acl.call, "aclmdlUnload", self._id)
            description = self._acl.create("aclmdlCreateDesc")
            scratch.callback(self._acl.call, "aclmdlDestroyDesc", description)
            self._acl.call("aclmdlGetDesc", description, self._id)
            self.inputs = self._ports(description, "Input")
            self.outputs = self._ports(description, "Output")
            undo.pop_all()
        device.closers.add(self.close)

    def _ports(self, description: Any, side: str) -> list[Port]:
        def ask(what: str, index: int) -> Any:
            return getattr(self._acl.lib, f"aclmdlGet{side}{what}")(description, index)

        ports = []
        for index in range(getattr(self._acl.lib, f"aclmdlGetNum{side}s")(description)):
            dims = ffi.new("aclmdlIODims *")
            self._acl.call(f"aclmdlGet{side}Dims", description, index, dims)
            shape = tuple(dims.dims[0 : dims.dimCount])
            # An output is called operator:index:name.
            name = ffi.string(ask("NameByIndex", index)).decode(errors="replace").split(":")[-1]
            dtype = DTYPES.get(code := ask("DataType", index))
            if dtype is None or any(size < 0 for size in shape):
                raise Fail(
                    f"the compiled model's {name} has type {code} and shape {list(shape)}; "
                    "expected a supported type and fixed sizes"
                )
            size = max(ask("SizeByIndex", index), dtypes.byte_size(dtype, shape))
            ports.append(Port(name, dtype, shape, size))
        return ports

    def run(self, call: Call, inputs: Mapping[str, DeviceTensor]) -> dict[str, DeviceTensor]:
        """Queue one run."""
        sources = [self._padded(call, inputs[port.name], port) for port in self.inputs]
        targets = [call.empty([max(port.size, 1)], np.uint8) for port in self.outputs]
        with self._device.current():
            self._finish_last_run()
            self._last_run = held = ExitStack()
            datasets = self._dataset(held, sources), self._dataset(held, targets)
            self._acl.call("aclmdlExecuteAsync", self._id, *datasets, pointer(self._device.stream))
        return {
            port.name: target.view(port.shape, port.dtype)
            for port, target in zip(self.outputs, targets, strict=True)
        }

    def _padded(self, call: Call, tensor: DeviceTensor, port: Port) -> DeviceTensor:
        if tensor.nbytes >= port.size:
            return tensor
        padded = call.empty([port.size], np.uint8)
        self._device.copy(padded.address, tensor.address, tensor.nbytes, Direction.DEVICE_TO_DEVICE)
        return padded

    def _dataset(self, held: ExitStack, tensors: Sequence[DeviceTensor]) -> Any:
        dataset = self._acl.create("aclmdlCreateDataset")
        held.callback(self._acl.call, "aclmdlDestroyDataset", dataset)
        for tensor in tensors:
            buffer = self._acl.create("aclCreateDataBuffer", pointer(tensor.address), tensor.nbytes)
            held.callback(self._acl.call, "aclDestroyDataBuffer", buffer)
            self._acl.call("aclmdlAddDatasetBuffer", dataset, buffer)
        return dataset

    def _finish_last_run(self) -> None:
        """Nothing says that a queued run has done with its datasets, so they outlive it."""
        held, self._last_run = self._last_run, None
        if held is not None:
            with held:
                self._device.synchronize()

    def close(self) -> None:
        if self.close in self._device.closers and not self._acl.inherited:
            self._device.closers.discard(self.close)
            with self._device.current(), ExitStack() as steps:
                steps.callback(self._acl.call, "aclmdlUnload", self._id)
                self._finish_last_run()
