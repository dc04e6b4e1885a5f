"""A partition, and the engines that cover the shapes that it has met."""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ort_bridge import Call, Graph
from ort_bridge._ledger import ledger_of
from ort_bridge.compiling import (
    Artifact,
    CompiledExecutable,
    fixed_shapes,
    load_or_build,
    name_by_position,
)
from ort_bridge.errors import Cancelled, InvalidArgument, OrtError
from ort_bridge.onnx_export import to_model_proto
from ort_provider_cuda.device import CudaDevice
from ort_provider_tensorrt import half_precision, profiles
from ort_provider_tensorrt.building import BuildError, EngineBuilder
from ort_provider_tensorrt.engine import Engine
from ort_provider_tensorrt.network import unsqueeze_quantized_scalars
from ort_provider_tensorrt.profiles import GivenProfiles, Profile, Sizes

_MOST_ENGINES = 4
_MOST_REFUSED = 32
_RECORD = b"profiles, format 1"
_SHAPE_INPUTS = b"shape inputs, format 1"


class Partition(CompiledExecutable[Profile, Engine]):
    """One engine, rebuilt wider when a shape falls outside; several, if none can cover them all."""

    def __init__(
        self,
        call: Call,
        graph: Graph,
        device: CudaDevice,
        builder: EngineBuilder,
        given: GivenProfiles,
        options: Mapping[str, Any],
    ) -> None:
        # Narrowing and parsing read the weights, which a precompiled model does not have.
        ledger = ledger_of(call.address)
        self._narrows_late = options["trt_fp16_enable"] and ledger is not None
        if options["trt_fp16_enable"] and ledger is None:
            half_precision.narrow(graph)
        super().__init__(graph)
        self._device, self._builder, self._widening = device, builder, threading.Lock()
        # A failed build is slow, leaks a little, and would fail again.
        self._refused: dict[tuple[Sizes, ...], str] = {}
        self.use_cache = options["trt_engine_cache_enable"] or ledger is not None
        shape_inputs = (
            self._remembered_shape_inputs(call) if ledger else builder.shape_inputs(graph)
        )
        self.host_inputs = shape_inputs
        first = given.profile(graph.inputs, shape_inputs)
        if first is None and ledger and ledger.sealed_in_runs and not ledger.sealed:
            raise InvalidArgument(
                "an engine is built for a range of shapes, and those of "
                f"{[value.name for value in graph.inputs]} are open. Fix them with `ort compile "
                "--shape`, or give ranges with the trt_profile options."
            )
        name_by_position(graph)
        if options["trt_dump_subgraphs"]:
            model = to_model_proto(graph).SerializeToString()
            Path(f"tensorrt_{self.fingerprint.hex()}.onnx").write_bytes(model)

        is_fixed = not shape_inputs and fixed_shapes(graph) is not None
        # A precompiled model has the engines that it has, whatever the options now say.
        self._record_key = _RECORD + self.fingerprint + (b"" if ledger else ascii(first).encode())
        if ledger and first is not None and not is_fixed:
            call.cache_store(self._record_key, json.dumps([first]).encode())
        self._profiles = self._recall(call) if self.use_cache and not is_fixed else []
        if first is not None:
            self._profiles = self._profiles or [first]
        if first is not None or (ledger and self._profiles):
            self.prepare(call, self._profiles[0], only=is_fixed)
        self.capacity = max(len(self._profiles), 1)

    def _remembered_shape_inputs(self, call: Call) -> list[int]:
        return load_or_build(
            call,
            _SHAPE_INPUTS + self.fingerprint,
            lambda: json.dumps(self._builder.shape_inputs(self.graph)).encode(),
            lambda artifact: list(json.loads(bytes(artifact))),
        )

    def _recall(self, call: Call) -> list[Profile]:
        """Where an earlier session left off, so that this one starts with its widest engine."""
        try:
            record = json.loads(bytes(call.cache_load(self._record_key) or b"[]"))
        except ValueError:
            return []
        return [tuple(tuple(map(tuple, each)) for each in profile) for profile in record]

    def _sizes(self, inputs: Sequence[Any]) -> list[Sizes]:
        return [
            tuple(item.ravel().tolist()) if index in self.host_inputs else item.shape
            for index, item in enumerate(inputs)
        ]

    def _covering(self, seen: Sequence[Sizes]) -> Profile | None:
        return next((each for each in self._profiles if profiles.covers(each, seen)), None)

    def variant(self, inputs: Sequence[Any]) -> Profile:
        seen = self._sizes(inputs)
        return self._covering(seen) or profiles.exactly(seen)

    def run(self, call: Call, inputs: Sequence[Any]) -> Sequence[Any]:
        if self._covering(seen := self._sizes(inputs)) is None:
            with self._widening:
                if self._covering(seen) is None:
                    self._widen(call, seen)
        return super().run(call, inputs)

    def _widen(self, call: Call, seen: Sequence[Sizes]) -> None:
        if (key := tuple(seen)) in self._refused:
            raise BuildError(self._refused[key])
        candidates = profiles.widenings(next(iter(self._profiles), None), seen)
        self.capacity = len(self._profiles) + 1
        for profile in candidates:
            try:
                self.prepare(call, profile)
                break
            except OrtError as error:
                if isinstance(error, BuildError) and profile is candidates[-1]:
                    self._refused = dict(
                        [*self._refused.items(), (key, str(error))][-_MOST_REFUSED:]
                    )
                if isinstance(error, Cancelled) or profile is candidates[-1]:
                    raise
        others = [each for each in self._profiles if not profiles.includes(profile, each)]
        self._profiles = [profile, *others][:_MOST_ENGINES]
        self.capacity = len(self._profiles)
        if self.use_cache:
            call.cache_store(self._record_key, json.dumps(self._profiles).encode())

    def build(self, call: Call, variant: Profile) -> Artifact:
        if self._narrows_late:
            self._narrows_late = False
            half_precision.narrow(self.graph)
        unsqueeze_quantized_scalars(self.graph)
        return self._builder.build(call, self.graph, variant)

    def load(self, call: Call, variant: Profile, artifact: Artifact) -> Engine:
        return Engine(call, self._builder.library, self._device, self.graph, artifact)

    def execute(self, call: Call, loaded: Engine, inputs: Sequence[Any]) -> Sequence[Any]:
        return loaded.run(call, inputs)

    def unload(self, loaded: Engine) -> None:
        loaded.close()
