"""Gives a list of steps its registers, and lays it out as the structs of native/plan.c."""

from __future__ import annotations

import ctypes
import struct
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ort_bridge.backend import Executable
from ort_bridge.graph import Node, Value
from ort_bridge.values import Ref
from ort_provider_cpu.plan.library import StepKind, address_of, library

_INSTRUCTION = struct.Struct("PPPPQQiiii")
_PLAN = struct.Struct("PPPiiiiiiii0q")
_MASK_BITS = 64
"""Of `Step.dying` and `Step.unwanted`."""


class Step(NamedTuple):
    kind: StepKind
    inputs: Sequence[Value | None]
    outputs: Sequence[Value | None]
    params: bytes
    nodes: Sequence[Node]
    """The model's nodes that errors and profiles name."""


class _Registers:
    """Slot 0 stays empty, borrowed values keep theirs, and the other slots are reused."""

    def __init__(self, borrowed: Sequence[Value]) -> None:
        self.slots: dict[Value | None, int] = {value: 1 + i for i, value in enumerate(borrowed)}
        self.slots[None] = 0
        self.first_owned = 1 + len(borrowed)
        self.owned_count = 0
        self.free: list[int] = []

    def take(self) -> int:
        if self.free:
            return self.free.pop()
        self.owned_count += 1
        return self.first_owned + self.owned_count - 1


def _labels(nodes: Sequence[Node]) -> bytes:
    texts = [text.replace("\0", " ") for node in nodes for text in (node.name, node.op_type)]
    return "\0".join([*texts, ""]).encode(errors="replace")


class NativePlan(Executable):
    """A plan that C runs in one call."""

    native: tuple[int, int]

    def __init__(
        self,
        steps: Sequence[Step],
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        constants: Mapping[Value, Ref],
        threads: int,
        isa: int,
        keep: list[Any],
    ) -> None:
        self._keep = [*keep, *constants.values()]
        registers = _Registers([*inputs, *constants])
        instructions = self._instructions(steps, outputs, registers)
        header = _PLAN.pack(
            self._hold(instructions),
            self._hold(np.array([ref.address for ref in constants.values()], np.uintp)),
            self._hold(np.array([registers.slots[value] for value in outputs], np.int32)),
            len(steps),
            len(inputs),
            len(constants),
            registers.owned_count,
            len(outputs),
            max((len(step.inputs) + len(step.outputs) for step in steps), default=0),
            threads,
            isa,
        )
        run = ctypes.cast(library().cpu_plan_run, ctypes.c_void_p).value
        assert run is not None
        self.native = (run, self._hold(header))

    def _hold(self, data: bytes | np.ndarray[Any, Any]) -> int:
        """The address of an aligned copy that lasts as long as the plan."""
        array = np.frombuffer(data, np.uint8).copy() if isinstance(data, bytes) else data
        self._keep.append(array)
        return address_of(array)

    def _instructions(
        self, steps: Sequence[Step], outputs: Sequence[Value], registers: _Registers
    ) -> bytes:
        last_read = {value: i for i, step in enumerate(steps) for value in step.inputs if value}
        last_read.update(dict.fromkeys(outputs, len(steps)))
        slots = registers.slots
        operands: list[int] = []
        records = []
        for index, step in enumerate(steps):
            start = len(operands)
            dying = unwanted = 0
            released = []
            masks = step.kind.accepts(len(step.inputs))
            for position, value in enumerate(step.inputs):
                slot = slots[value]
                operands += (slot, masks[position])
                is_last = value and slot >= registers.first_owned and last_read[value] == index
                if is_last and slot not in released:
                    released.append(slot)
                    if position < _MASK_BITS and step.inputs.count(value) == 1:
                        dying |= 1 << position
            for position, value in enumerate(step.outputs):
                slot = registers.take()
                operands += (slot, 0)
                if value in last_read:
                    slots[value] = slot
                else:
                    released.append(slot)
                    unwanted |= 1 << position if position < _MASK_BITS else 0
            for slot in released:
                operands += (slot, 0)
            registers.free += released
            records.append((start, dying, unwanted, len(released)))

        labels = [_labels(step.nodes) for step in steps]
        label_at = self._hold(b"".join(labels))
        params_at = self._hold(b"".join(step.params for step in steps))
        operands_at = self._hold(np.array(operands, np.uint32))
        packed = []
        for step, label, record in zip(steps, labels, records, strict=True):
            start, dying, unwanted, release_count = record
            pointers = (step.kind.run, params_at, operands_at + 4 * start, label_at)
            counts = (len(step.inputs), len(step.outputs), release_count, len(step.nodes))
            packed.append(_INSTRUCTION.pack(*pointers, dying, unwanted, *counts))
            params_at += len(step.params)
            label_at += len(label)
        return b"".join(packed)
