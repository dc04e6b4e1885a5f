"""One mutation, tried in this process."""

import functools
import sys
import tempfile
import threading
from pathlib import Path
from random import Random

import ort_core
from ort_core.errors import OrtError
from ort_core.providers import discovery, loading
from tests.support import headers, packages
from tests.support.mutation import corpus, mutators

# A mutation may ask for a Loop that never ends. It must then stop when it is told to.
TERMINATE_AFTER_S = 2


@functools.cache
def saved_models(folder):
    return sorted(Path(folder).glob("*.pickle")) if folder else []


def make_model(random, folder):
    """The bytes of a mutated model, its inputs, and what was done to it."""
    if saved_models(folder) and random.random() < 0.85:
        model, feeds = corpus.saved(random.choice(saved_models(folder)))
    else:
        model, feeds = corpus.generated(random.randrange(10**6))
    if random.random() < 0.1:
        return mutators.spoil_bytes(random, model.SerializeToString()), feeds, ["bytes"]
    done = mutators.spoil_model(random, model, feeds)
    return model.SerializeToString(), feeds, done


def try_model(random, folder):
    model, feeds, _ = make_model(random, folder)
    options = ort_core.SessionOptions()
    options.intra_op_num_threads = random.choice([1, 1, 3])
    options.graph_optimization_level = ort_core.GraphOptimizationLevel(random.choice([0, 99, 99]))
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    session = ort_core.InferenceSession(model, options, ["cpu"])
    run_options = ort_core.RunOptions()
    timer = threading.Timer(TERMINATE_AFTER_S, setattr, (run_options, "terminate", True))
    timer.start()
    try:
        session.run(None, feeds, run_options)
    except OrtError:
        return "run refused"
    finally:
        timer.cancel()
    return "ran"


@functools.cache
def native_package():
    """The package's folder, a sound library's bytes, and what keeps the folder in being."""
    site = tempfile.TemporaryDirectory()
    package = packages.install(Path(site.name), "mutant", {"__init__.py": ""})
    source = Path(__file__).parents[2] / "abi/negate.c"
    library = packages.compile_library(source, headers.CURRENT, package / "lib.so", '-DMARKER=""')
    sys.path.append(site.name)
    return package, library.read_bytes(), site


def try_record(random):
    """Up to the point where the library would be loaded: past it, the provider's own code runs."""
    package, library, _ = native_package()
    manifest = packages.python_manifest(extra='library = "lib.so"\npriority = 3').encode()
    note = library.index(b"ORTB\0")
    if random.random() < 0.3:
        manifest = mutators.spoil_bytes(random, manifest)
    else:
        region = random.choice([range(note - 12, note + 84), range(note), range(64)])
        library = mutators.spoil_bytes(random, library, region)
    (package / "lib.so").write_bytes(library)
    (package / "ort_provider.toml").write_bytes(manifest)
    loading.check(discovery.find_installed("mutant"))
    return "record accepted"


def attempt(seed, folder):
    """What became of it. An untyped error is left to propagate."""
    random = Random(seed)
    if seed % 20 == 0:
        action, refusal = functools.partial(try_record, random), "record refused"
    else:
        action, refusal = functools.partial(try_model, random, folder), "model refused"
    try:
        return action()
    except OrtError:
        return refusal
