"""The path from a model to a program: start providers, load, optimise, compile."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ort_bridge import LogLevel, Provider
from ort_bridge.errors import InvalidArgument
from ort_bridge.graph import Graph
from ort_bridge.host.instance import Instance
from ort_bridge.host.program import Program
from ort_bridge.host.runtime import Runtime
from ort_bridge.options import parse_option
from ort_core import devices, threads
from ort_core.cache import ArtifactCache
from ort_core.options import GraphOptimizationLevel, SessionOptions
from ort_core.placement import Placement
from ort_core.providers import selection
from ort_core.providers.loading import Loaded

if TYPE_CHECKING:
    from ort_core.compiler import Compiler
    from ort_core.loading import Model
    from ort_core.loading.model import Source

NO_FALLBACK_KEY = "session.disable_cpu_ep_fallback"
SPINNING_KEY = "session.intra_op.allow_spinning"
# Long enough to bridge the serial steps of a run and the gap to a prompt next one; waking a thread
# takes about a tenth of this.
_SPIN_NS = 500_000


@dataclass
class Built:
    model: Model
    """Without its graph, so that the weights that providers have copied are freed."""
    instances: list[Instance]
    program: Program
    placement: Placement


def _checked(options: SessionOptions, name: str, allowed: Sequence[int]) -> int:
    value = getattr(options, name)
    if value not in allowed:
        span = f"{allowed[0]} to {allowed[-1]}" if isinstance(allowed, range) else allowed
        raise InvalidArgument(f"SessionOptions.{name} is {value!r}; expected {span}")
    return int(value)


def make_runtime(options: SessionOptions) -> Runtime:
    count = _checked(options, "intra_op_num_threads", range(threads.MAX_THREADS + 1))
    level = _checked(options, "log_severity_level", range(-1, LogLevel.FATAL + 1))
    affinities = options._config.get(threads.AFFINITIES_KEY)
    if affinities and not count:
        raise InvalidArgument(f"{threads.AFFINITIES_KEY} needs intra_op_num_threads to be set too")
    return Runtime(
        count or threads.default_thread_count(),
        spin_ns=0 if options._config.get(SPINNING_KEY) == "0" else _SPIN_NS,
        affinities=threads.parse_affinities(affinities, count) if affinities else (),
        log_level=LogLevel.WARNING if level < 0 else level,
        log_id=options.logid,
    )


def start_instance(
    loaded: Loaded, given: selection.Options, runtime: Runtime, options: SessionOptions
) -> Instance:
    table = loaded.table
    level = _checked(options, "graph_optimization_level", [*map(int, GraphOptimizationLevel)])
    values = table.parse_options(given)
    table.probe()
    instance = Instance(table, loaded.display_name, runtime, values, options._config, level)
    lasting = {k: v for k, v in values.items() if table.options[k].affects_artifacts}
    instance.cache = ArtifactCache(
        (table.name, table.version, sorted(lasting.items()), level, instance.cache_scope),
        instance.cache_directory,
        lambda message: runtime.log(LogLevel.WARNING, message),
    )
    devices.remember(instance)
    return instance


def start_provider(
    provider: str | Provider, given: selection.Options, runtime: Runtime, options: SessionOptions
) -> Instance:
    """The option `isolate` is the host's own, so every provider has it."""
    given = dict(given)
    try:
        isolated = parse_option(bool, str(given.pop("isolate", False)))
    except ValueError as error:
        raise InvalidArgument(f"option 'isolate' of provider {provider!r} takes {error}") from None
    if isolated:
        from ort_core.isolation.proxy import isolate

        return start_instance(*isolate(provider, given, options), runtime, options)
    return start_instance(selection.load(provider), given, runtime, options)


def make_compilers(
    runtime: Runtime, named: Sequence[Instance], options: SessionOptions
) -> tuple[Compiler, Compiler]:
    """One for the model, and one on the CPU provider alone, which folds constants."""
    from ort_core.compiler import Compiler

    instances = list(named)
    remedy = "Add a provider that implements them, or export the model without them."
    cpu = next((each for each in named if each.table.name == selection.CPU), None)
    if cpu is None:
        cpu = start_provider(selection.CPU, {}, runtime, options)
        if options._config.get(NO_FALLBACK_KEY) == "1":
            remedy = f"Remove {NO_FALLBACK_KEY} to let the CPU provider take them."
        else:
            instances.append(cpu)
    return Compiler(runtime, instances, remedy), Compiler(runtime, [cpu], remedy)


def build(
    source: Source,
    options: SessionOptions,
    requests: Sequence[tuple[str | Provider, selection.Options]],
    runtime: Runtime,
) -> Built:
    # These import onnx, which `import ort_core` should not wait for.
    from ort_core.loading import load_model, save_model
    from ort_core.passes import optimize

    start = functools.partial(start_provider, runtime=runtime, options=options)
    compiler, folder = make_compilers(runtime, selection.start_providers(requests, start), options)
    model = load_model(source)
    optimize(model, options.graph_optimization_level, folder.evaluate)
    if options.optimized_model_filepath:
        save_model(model, options.optimized_model_filepath)
    graph, model.graph = model.graph, Graph([], [], [])
    program, placement = compiler.compile(graph, consume=True)
    del graph
    runtime.trim()
    for index, part in enumerate(placement.partitions):
        runtime.log(LogLevel.INFO, f"partition {index}: {len(part.nodes)} nodes on {part.provider}")
    return Built(model, list(compiler.instances), program, placement)
