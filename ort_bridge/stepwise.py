"""Runs a partition node by node, on the kernels of a registry."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from ort_bridge.backend import Backend, Executable
from ort_bridge.errors import Unsupported
from ort_bridge.graph import Graph, Node, Value
from ort_bridge.kernels import BoundKernel, KernelRegistry, Verdict

if TYPE_CHECKING:
    from ort_bridge.call import Call


def last_uses(graph: Graph) -> dict[Node, list[Value]]:
    """For each node, the values that nothing needs once it has run. Outputs are never listed."""
    last = {value: node for node in graph.nodes for value in node.reads() + node.writes()}
    kept = set(graph.outputs)
    done: dict[Node, list[Value]] = {node: [] for node in graph.nodes}
    for value, node in last.items():
        if value not in kept:
            done[node].append(value)
    return done


class _Step(NamedTuple):
    node: Node
    kernel: BoundKernel
    inputs: list[Value | None]
    done: list[Value]


class KernelSequence(Executable):
    def __init__(
        self,
        call: Call,
        graph: Graph,
        kernels: KernelRegistry,
        options: Mapping[str, Any] | None = None,
    ) -> None:
        self._graph = graph
        self._constants: dict[Value | None, Any] = {None: None}
        self._steps = []
        for node, done in last_uses(graph).items():
            kernel = kernels.find(node)
            if isinstance(kernel, str):
                raise Unsupported(f"{node}: {kernel}")
            captures = [value for body in node.bodies() for value in body.captures()]
            self._constants.update((v, v.constant) for v in node.reads() if v.constant is not None)
            self._steps.append(
                _Step(node, kernel.bind(node, call, options), [*node.inputs, *captures], done)
            )

    def run(self, call: Call, inputs: Sequence[Any]) -> Sequence[Any]:
        held = self._constants | dict(zip(self._graph.inputs, inputs, strict=True))
        for node, kernel, reads, done in self._steps:
            call.check_cancelled()
            start = call.profile_clock()
            results = kernel(call, [held[value] for value in reads])
            for value, result in zip(node.outputs, results, strict=True):
                if value is not None:
                    held[value] = _read_only(result)
            for value in done:
                del held[value]
            if start:
                call.profile_node(node.name, node.op_type, start)
        return [held[value] for value in self._graph.outputs]


def _read_only(result: Any) -> Any:
    """A kernel that wrote to its input would change what the value's other readers see."""
    if isinstance(result, np.ndarray) and result.flags.writeable:
        result = result.view()
        result.flags.writeable = False
    return result


class KernelBackend(Backend):
    """Claims what its registry has kernels for. A provider that names no backend gets this one."""

    kernels: ClassVar[KernelRegistry]

    def supports(self, node: Node) -> Verdict:
        kernel = self.kernels.find(node)
        return kernel if isinstance(kernel, str) else True

    def compile(self, call: Call, graph: Graph) -> Executable:
        return KernelSequence(call, graph, self.kernels, self.settings.options)
