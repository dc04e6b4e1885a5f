"""Conversions between the names of types, as in "tensor(float)", and NumPy's and torch's types."""

from __future__ import annotations

import importlib
from typing import Any

import numpy as np

from ort_bridge import dtypes
from ort_core import InferenceSession, NodeArg
from ort_core.errors import InvalidArgument


def _type_of(ports: list[NodeArg], name: str) -> str:
    for port in ports:
        if port.name == name:
            return port.type
    raise InvalidArgument(f"{name!r} is not among {[port.name for port in ports]}")


def _by_port(session: InferenceSession, convert: Any) -> dict[str, Any]:
    return {port.name: convert(port.type) for port in session.get_inputs() + session.get_outputs()}


class TypeHelper:
    @staticmethod
    def get_input_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_inputs(), name)

    @staticmethod
    def get_output_type(ort_session: InferenceSession, name: str) -> str:
        return _type_of(ort_session.get_outputs(), name)

    @staticmethod
    def ort_type_to_numpy_type(ort_type: str) -> Any:
        for dtype, name in dtypes.ONNX_NAMES.items():
            if ort_type == f"tensor({name})":
                return dtype.type
        raise InvalidArgument(f"{ort_type!r} is not the type of a tensor")

    @staticmethod
    def ort_type_to_onnx_type(ort_type: str) -> int:
        return dtypes.CODES[np.dtype(TypeHelper.ort_type_to_numpy_type(ort_type))]

    @staticmethod
    def ort_type_to_torch_type(ort_type: str) -> Any:
        return TypeHelper.numpy_type_to_torch_type(TypeHelper.ort_type_to_numpy_type(ort_type))

    @staticmethod
    def numpy_type_to_torch_type(numpy_type: Any) -> Any:
        torch, name = importlib.import_module("torch"), np.dtype(numpy_type).name
        if not isinstance(getattr(torch, name, None), torch.dtype):
            raise InvalidArgument(f"torch has no element type {name}")
        return getattr(torch, name)

    @staticmethod
    def torch_type_to_numpy_type(torch_type: Any) -> Any:
        for dtype in dtypes.ALL:
            if str(torch_type) == f"torch.{dtype.name}":
                return dtype.type
        raise InvalidArgument(f"ONNX has no element type {torch_type}")

    @staticmethod
    def get_io_numpy_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _by_port(ort_session, TypeHelper.ort_type_to_numpy_type)

    @staticmethod
    def get_io_onnx_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _by_port(ort_session, TypeHelper.ort_type_to_onnx_type)

    @staticmethod
    def get_io_torch_type_map(ort_session: InferenceSession) -> dict[str, Any]:
        return _by_port(ort_session, TypeHelper.ort_type_to_torch_type)
