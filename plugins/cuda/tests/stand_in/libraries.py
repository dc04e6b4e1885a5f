"""Doubles of cuBLASLt and cuDNN, written from their manuals. They compute in the stream's order.

Each function is called through a C pointer of its declared type, so cffi checks every argument.
"""

import functools
from types import SimpleNamespace

import numpy as np

import stand_in


class _Double:
    def __init__(self, ffi):
        self.ffi, self.objects, self.calls = ffi, [None], 0
        self.constants = ffi.dlopen(None)

    def lib(self):
        functions = {}
        for declaration, (kind, _) in self.ffi._parser._declarations.items():
            if declaration.startswith("function "):
                name = declaration.split()[1]
                signature = kind.c_name_with_marker.replace("&", "")
                functions[name] = self.ffi.callback(
                    signature, self._caller(name), **self._error(name)
                )
        names = [name for name in dir(self.constants) if name not in functions]
        return SimpleNamespace(**functions, **{n: getattr(self.constants, n) for n in names})

    @staticmethod
    def _error(name):
        return {} if name.endswith(("Name", "String")) else {"error": 1}

    def _caller(self, name):
        if name.endswith(("Name", "String")):
            text = self.ffi.new("char[]", b"a mistake")
            return lambda status: text
        default = self._create if "Create" in name else lambda *_: None
        return lambda *arguments: getattr(self, name, default)(*arguments) or 0

    def _create(self, out, *fields):
        self.objects.append({"fields": fields})
        out[0] = self.ffi.cast("void *", len(self.objects) - 1)

    def number(self, pointer):
        return int(self.ffi.cast("uintptr_t", pointer))

    def get(self, handle):
        return self.objects[self.number(handle)]

    def factor(self, pointer):
        return self.ffi.cast("float *", pointer)[0]


def _array(address, dtype, shape, strides=None):
    dtype = np.dtype(dtype)
    strides = np.multiply(strides, dtype.itemsize) if strides else np.empty(shape, dtype).strides
    size = int(np.dot(np.subtract(shape, 1), strides)) + dtype.itemsize
    return np.ndarray(shape, dtype, stand_in.memory(address, size), 0, tuple(strides))


_TYPES = {0: "float32", 2: "float16"}


class CublasLt(_Double):
    def _set(self, item, attribute, data, size):
        self.get(item)[attribute] = int.from_bytes(self.ffi.buffer(data, size), "little")

    cublasLtMatmulDescSetAttribute = cublasLtMatrixLayoutSetAttribute = _set

    def cublasLtMatmulAlgoGetHeuristic(self, *arguments):
        results, found = arguments[-2:]
        results[0].workspaceSize, found[0] = 1000, 1

    def _matrices(self, pointer, handle):
        layout = self.get(handle)
        dtype, rows, columns, pitch = layout["fields"]
        assert pitch >= rows
        shape, strides = (layout.get(5, 1), rows, columns), (layout.get(6, 0), 1, pitch)
        return _array(self.number(pointer), _TYPES[dtype], shape, strides)

    def cublasLtMatmul(self, _, handle, alpha, a, at, b, bt, beta, c, ct, d, dt, algo, *rest):
        operation, (workspace, size, stream) = self.get(handle), rest
        a, b, c, d = map(self._matrices, (a, b, c, d), (at, bt, ct, dt))
        a, b = a.mT if operation[3] else a, b.mT if operation[4] else b
        bias = _array(operation[8], d.dtype, (d.shape[1], 1)) if operation.get(7) == 4 else 0
        alpha, beta = self.factor(alpha), self.factor(beta)
        scratch = _array(self.number(workspace), np.uint8, (size,))

        def compute():
            scratch.fill(255)
            d[...] = alpha * (a.astype(float) @ b) + (beta * c if beta else 0) + bias

        self.calls += 1
        stand_in.enqueue(self.number(stream), compute)


class Cudnn(_Double):
    def _set(self, item, *fields):
        self.get(item)["fields"] = fields

    cudnnSetTensor4dDescriptor = cudnnSetFilter4dDescriptor = cudnnSetConvolution2dDescriptor = _set

    def cudnnSetConvolutionGroupCount(self, item, groups):
        self.get(item)["groups"] = groups

    def cudnnSetStream(self, handle, stream):
        self.stream = self.number(stream)

    def cudnnGetConvolutionForwardAlgorithm_v7(self, *arguments):
        found, results = arguments[-2:]
        found[0], results[0].status, results[1].algo = 2, 3000, 1

    cudnnFindConvolutionForwardAlgorithm = cudnnGetConvolutionForwardAlgorithm_v7

    def _channel_last(self, pointer, layout, dtype, n, c, h, w):
        assert layout == 1
        return _array(self.number(pointer), _TYPES[dtype], (n, h, w, c))

    def cudnnConvolutionForward(self, _, alpha, xt, x, wt, w, how, algo, space, size, beta, yt, y):
        assert (self.factor(alpha), self.factor(beta), algo) == (1, 0, 1)
        x, y = (self._channel_last(p, *self.get(t)["fields"]) for p, t in ((x, xt), (y, yt)))
        dtype, layout, *shape = self.get(wt)["fields"]
        w, groups = self._channel_last(w, layout, dtype, *shape), self.get(how)["groups"]
        top, left, down, across, tall, wide, *_ = self.get(how)["fields"]
        self.calls += 1
        geometry = (top, left), (down, across), (tall, wide), groups
        stand_in.enqueue(self.stream, functools.partial(_convolve, x, w, y, *geometry))


def _convolve(x, w, y, pads, strides, dilations, groups):
    padded = np.pad(x.astype(float), [(0, 0), *((pad, pad) for pad in pads), (0, 0)])
    spans = [(taps - 1) * step + 1 for taps, step in zip(w.shape[1:3], dilations, strict=True)]
    windows = np.lib.stride_tricks.sliding_window_view(padded, spans, (1, 2))
    windows = windows[:, :: strides[0], :: strides[1], :, :: dilations[0], :: dilations[1]]
    windows = windows.reshape(*y.shape[:3], groups, -1, *w.shape[1:3])
    filters = w.reshape(groups, -1, *w.shape[1:])
    y[...] = np.einsum("nhwgcij,gkijc->nhwgk", windows, filters).reshape(y.shape)


def install(binding):
    """Make one of the provider's bindings open the double that has its name."""
    ffi = binding.declarations()
    double = globals()[binding.__name__](ffi)
    lib = double.lib()
    binding.open = staticmethod(lambda: (ffi, lib))
