"""What a released version has stored still opens. The files here are never made again."""

import pickle
import shutil
from pathlib import Path

from ort_core.cache import ArtifactCache

HERE = Path(__file__).parent


def test_a_pickled_session_of_format_1():
    session = pickle.loads((HERE / "session-1.pickle").read_bytes())
    assert session.run(None, {"x": [1.0, -2.0]})[0].tolist() == [-1, 2]
    assert session.get_session_options().intra_op_num_threads == 1
    assert session.get_provider_options()["CPUExecutionProvider"]["isa"] == "baseline"


def test_a_cache_folder_of_format_1(tmp_path):
    cache = ArtifactCache(("acme", "1"), shutil.copytree(HERE / "cache-1", tmp_path / "cache"))
    assert cache.load(b"key") == b"artifact"
    assert (cache.statistics().hits, cache.statistics().misses) == (1, 1)
