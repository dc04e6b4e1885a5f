"""Every error that ort-core raises is an `OrtError`."""

from ort_bridge.errors import (
    AbiMismatchError,
    Cancelled,
    Fail,
    InvalidArgument,
    InvalidGraph,
    InvalidProtobuf,
    NoSuchFile,
    OrtError,
    OutOfMemory,
    ProviderCrashedError,
    ProviderUnavailableError,
    Unsupported,
)

__all__ = [
    "AbiMismatchError",
    "Cancelled",
    "EPFail",
    "EngineError",
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "InvalidType",
    "ModelLoadCanceled",
    "NoModel",
    "NoSuchFile",
    "NotImplemented",
    "OrtError",
    "OutOfMemory",
    "ProviderCrashedError",
    "ProviderUnavailableError",
    "ProviderWarning",
    "RuntimeException",
    "Unsupported",
]


class InvalidType(InvalidArgument, TypeError):
    """An argument is the wrong kind of Python object."""


class ProviderWarning(UserWarning):
    """A provider could not be used, and the session went on without it."""


# onnxruntime's names for them.
NotImplemented = Unsupported
RuntimeException = EPFail = EngineError = Fail
ModelLoadCanceled = Cancelled
NoModel = InvalidProtobuf
