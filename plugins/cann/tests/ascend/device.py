"""What the stand-in AscendCL does with a model: checks it as atc would, and runs it on the CPU."""

import math
import os

import numpy as np
import onnx

from tests.support.compilers import run_onnx

# aclDataType. The library's own copy of these numbers is checked against the header elsewhere.
CODES = {"float32": 0, "float16": 1, "int8": 2, "int32": 3, "uint8": 4, "int64": 9, "bool": 12}
PADDING = 32


def _tensor(info):
    known = info.type.tensor_type
    fixed = known.HasField("shape") and all(dim.HasField("dim_value") for dim in known.shape.dim)
    shape = tuple(dim.dim_value for dim in known.shape.dim) if fixed else None
    return onnx.helper.tensor_dtype_to_np_dtype(known.elem_type), shape


def _port(name, dtype, shape):
    size = math.prod(shape) * dtype.itemsize
    return name, CODES[dtype.name], size + -size % PADDING, shape


class Model:
    def __init__(self, data):
        header, _, body = data.partition(b"\n")
        magic, chip, precision, sizes = header.decode().split(" ")
        assert magic == "IMOD", "this is not an offline model"
        assert chip == os.environ.get("ASCEND_STAND_IN_CHIP", "Ascend910B4"), "for another chip"
        self._rounds = precision in ("fp16", "force_fp16")
        model = onnx.load_from_string(body)
        ((domain, opset),) = [(each.domain, each.version) for each in model.opset_import]
        assert not domain and 11 <= opset <= 18, f"opset {opset} is not supported"
        context = onnx.checker.C.CheckerContext()
        context.ir_version, context.opset_imports = model.ir_version, {"": opset}
        for node in model.graph.node:
            onnx.checker.check_node(node, context)

        self._inputs = {info.name: _tensor(info) for info in model.graph.input}
        stated = [f"{name}:{','.join(map(str, s))}" for name, (_, s) in self._inputs.items()]
        assert sizes == ";".join(stated), f"--input_shape is {sizes}, not {stated}"
        assert not any(0 in shape for _, shape in self._inputs.values()), "an input is empty"
        self._run = run_onnx(model)
        self._outputs = {info.name: _tensor(info) for info in model.graph.output}
        if any(shape is None for _, shape in self._outputs.values()):
            # Shapes must not depend on the data, so any will do. `run` notices if they did.
            try:
                results = self._run({n: np.zeros(s, t) for n, (t, s) in self._inputs.items()})
            except Exception:  # zero is a bad divisor, as one may be a bad index
                results = self._run({n: np.ones(s, t) for n, (t, s) in self._inputs.items()})
            self._outputs = {name: (y.dtype, y.shape) for name, y in results.items()}
        assert not any(0 in shape for _, shape in self._outputs.values()), "an output is empty"
        # Nothing promises the order of the ONNX file.
        self.inputs = [_port(name, *each) for name, each in reversed(self._inputs.items())]
        self.outputs = [_port(f"op:0:{name}", *t) for name, t in reversed(self._outputs.items())]

    def run(self, sources, targets):
        feeds = {
            name: np.frombuffer(memory, dtype, math.prod(shape)).reshape(shape)
            for memory, (name, (dtype, shape)) in zip(
                sources, reversed(self._inputs.items()), strict=True
            )
        }
        results = self._run(feeds)
        for memory, (name, (dtype, shape)) in zip(
            targets, reversed(self._outputs.items()), strict=True
        ):
            result = results[name]
            assert result.shape == shape, f"{name} is {result.shape}; it was compiled as {shape}"
            if self._rounds and dtype == np.float32:
                result = result.astype(np.float16).astype(dtype)
            memory[: result.nbytes] = result.tobytes()
