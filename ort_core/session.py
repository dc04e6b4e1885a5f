"""`InferenceSession`, as in onnxruntime."""

from __future__ import annotations

import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Self

import numpy as np

from ort_bridge.errors import Fail, InvalidArgument
from ort_bridge.host.program import SKIP, TO_HOST
from ort_bridge.values import from_abi
from ort_core.binding import IOBinding
from ort_core.building import build, make_runtime
from ort_core.explanation import Explanation
from ort_core.feeds import Feeds
from ort_core.metadata import ModelMetadata, NodeArg
from ort_core.options import RunOptions, SessionOptions
from ort_core.ortvalue import OrtValue
from ort_core.profiling import Profiler
from ort_core.providers.selection import Options, Request, parse_requests

if TYPE_CHECKING:
    from ort_core.loading.model import Source


class _Closed:
    """Takes the place of a closed session's parts, so that a run needs no check of its own."""

    def __getattr__(self, name: str) -> NoReturn:
        raise Fail("the session has been closed. Make a new InferenceSession.")


class InferenceSession:
    """A model, ready to run. Any number of threads may run it at once.

    `providers` is an order of preference; the CPU provider takes the nodes that they decline.
    """

    def __init__(
        self,
        path_or_bytes: Source,
        sess_options: SessionOptions | None = None,
        providers: Sequence[Request] | None = None,
        provider_options: Sequence[Options] | None = None,
    ) -> None:
        options = SessionOptions() if sess_options is None else sess_options
        if not isinstance(options, SessionOptions):
            raise InvalidArgument(
                f"sess_options is {type(options).__name__}; expected SessionOptions. "
                "Pass providers by keyword."
            )
        self._sess_options = options
        self._runtime = make_runtime(options)
        profiling = options.enable_profiling
        self._profiler = Profiler(options.profile_file_prefix, self._runtime) if profiling else None
        start = time.monotonic_ns()
        requests = parse_requests(providers, provider_options)
        self._built = build(path_or_bytes, options, requests, self._runtime)
        model = self._built.model
        self._feeds = Feeds(model.inputs, model.defaults)
        self._output_indices = {port.name: index for index, port in enumerate(model.outputs)}
        self._all_outputs = TO_HOST * len(model.outputs)
        if self._profiler:
            self._profiler.span("session_initialization", start)

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        run_options: RunOptions | None = None,
    ) -> list[Any]:
        """The named outputs, or all of them. They are the caller's to keep and to change."""
        inputs = self._feeds.order(input_feed)
        if output_names:
            indices, wants = self._select(output_names)
            results = self._execute(inputs, wants, run_options)
            results = [results[index] for index in indices]
        else:
            results = self._execute(inputs, self._all_outputs, run_options)
        return [item if type(item) is np.ndarray else from_abi(item, True) for item in results]

    def run_with_ort_values(
        self,
        output_names: Sequence[str] | None,
        input_dict_ort_values: Mapping[str, OrtValue],
        run_options: RunOptions | None = None,
    ) -> list[OrtValue]:
        """As `run`. The inputs may lie on any device; the outputs are on the host."""
        outputs = InferenceSession.run(self, output_names, input_dict_ort_values, run_options)
        return [OrtValue._of(item) for item in outputs]

    def io_binding(self) -> IOBinding:
        return IOBinding(self)

    def run_with_iobinding(
        self, iobinding: IOBinding, run_options: RunOptions | None = None
    ) -> None:
        """Fill the bound outputs. They are complete, on any device, when this returns."""
        inputs, names = iobinding._inputs, list(iobinding._targets)
        indices, wants = self._select(names)
        wanted = bytearray(wants)
        for index, want in zip(indices, iobinding._wants(), strict=True):
            wanted[index] = want[0]
        results = self._execute(self._feeds.order(inputs), bytes(wanted), run_options)
        iobinding._deliver([from_abi(results[index], True) for index in indices])

    def _select(self, names: Sequence[str]) -> tuple[list[int], bytes]:
        """The indices of the named outputs, and what a run should do with each of the model's."""
        wants = bytearray(SKIP * len(self._all_outputs))
        indices = []
        for name in names:
            index = self._output_indices.get(name) if isinstance(name, str) else None
            if index is None or isinstance(names, str):
                known = list(self._output_indices)
                raise InvalidArgument(f"the outputs asked for are {names!r}; the model has {known}")
            wants[index] = TO_HOST[0]
            indices.append(index)
        return indices, bytes(wants)

    def _execute(self, inputs: list[Any], wants: bytes, options: RunOptions | None) -> list[Any]:
        profiler, program = self._profiler, self._built.program
        start = time.monotonic_ns() if profiler else 0
        if options is None:
            results = program.run(inputs, wants)
        else:
            results = program.run(inputs, wants, options._stop.address, options.log_severity_level)
        if profiler:
            profiler.span("model_run", start)
        return results

    def close(self) -> None:
        """Free the weights, threads and devices now, or when the runs in progress have ended."""
        closed: Any = _Closed()
        self._built = self._runtime = self._feeds = closed
        self.end_profiling()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def get_inputs(self) -> list[NodeArg]:
        model = self._built.model
        return [NodeArg.of(*port) for port in model.inputs if port.name not in model.defaults]

    def get_overridable_initializers(self) -> list[NodeArg]:
        model = self._built.model
        return [NodeArg.of(*port) for port in model.inputs if port.name in model.defaults]

    def get_outputs(self) -> list[NodeArg]:
        return [NodeArg.of(*port) for port in self._built.model.outputs]

    def get_providers(self) -> list[str]:
        """The providers in use, in order of preference."""
        return [instance.name for instance in self._built.instances]

    def explain(self) -> Explanation:
        """The partitions, the copies between them, and why each node that fell back did."""
        return Explanation(self.get_providers(), self._built.placement)

    def get_session_options(self) -> SessionOptions:
        return self._sess_options

    def get_modelmeta(self) -> ModelMetadata:
        model = self._built.model
        return ModelMetadata(
            model.producer_name,
            model.graph_name,
            model.graph_description,
            model.domain,
            model.description,
            model.version,
            dict(model.metadata),
        )

    def end_profiling(self) -> str:
        """Write the profile and return its file's name; "" if the session is not being profiled."""
        path = self._profiler.write() if self._profiler else ""
        self._profiler = None
        return path
