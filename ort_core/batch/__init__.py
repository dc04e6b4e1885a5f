"""Scores a Parquet or .npy dataset on a Dask cluster. It needs the extra `dask`."""

from importlib.util import find_spec as _find_spec

from ort_core.errors import Unsupported as _Unsupported

if not (_find_spec("distributed") and _find_spec("pyarrow")):
    raise _Unsupported("batch scoring needs Dask and pyarrow: install ort-core[dask]")

from ort_core.batch.folder import read
from ort_core.batch.scoring import Summary, score

__all__ = ["Summary", "read", "score"]
