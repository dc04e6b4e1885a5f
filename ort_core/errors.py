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
    "Fail",
    "InvalidArgument",
    "InvalidGraph",
    "InvalidProtobuf",
    "InvalidType",
    "NoSuchFile",
    "OrtError",
    "OutOfMemory",
    "ProviderCrashedError",
    "ProviderUnavailableError",
    "ProviderWarning",
    "Unsupported",
]


class InvalidType(InvalidArgument, TypeError):
    """An argument is the wrong kind of Python object."""


class ProviderWarning(UserWarning):
    """A provider could not be used, and the session went on without it."""
