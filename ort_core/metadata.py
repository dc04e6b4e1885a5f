"""What a session tells of its model, in onnxruntime's terms."""

from __future__ import annotations

from dataclasses import dataclass

from ort_bridge.graph import Dim, ValueType


@dataclass(frozen=True)
class NodeArg:
    """An input or output, as the model declares it."""

    name: str
    type: str
    shape: list[Dim]
    """Empty for a scalar, for an unknown rank, and for what is not a tensor."""

    @staticmethod
    def of(name: str, declared: ValueType) -> NodeArg:
        return NodeArg(name, str(declared), list(declared.shape or ()))


@dataclass(frozen=True)
class ModelMetadata:
    producer_name: str
    graph_name: str
    graph_description: str
    domain: str
    description: str
    version: int
    custom_metadata_map: dict[str, str]
