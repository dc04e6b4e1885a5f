"""Spells retired operators, and onnxruntime's variants of standard ones, in standard operators.

Inference reads a node's types off its spelling. The node itself is replaced only when no provider
has claimed it, so one that has a kernel of its own for it keeps the node, whatever its attributes.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping

from ort_bridge.errors import InvalidGraph, OrtError
from ort_bridge.graph import TRAINING, Graph, Node, Value
from ort_bridge.kernels import blame
from ort_core.passes.variants import hybrids, microsoft, retired, sparse
from ort_core.passes.variants.writer import Spelling, Writer

__all__ = ["SPELLINGS", "USUAL_OPSET", "spell"]

SPELLINGS: dict[str, Spelling] = retired.SPELLINGS | {
    f"com.microsoft.{name}": item
    for name, item in (hybrids.SPELLINGS | microsoft.SPELLINGS | sparse.SPELLINGS).items()
}
USUAL_OPSET = 21
"""For a graph that has no standard node to agree with."""
_BROADCASTING_OPSET, _INTEGER_OPSET = 7, 9  # the first with what the spellings take for granted


def spell(node: Node, opset: int, producers: Mapping[Value, Node]) -> Graph | None:
    """Untyped nodes that read the node's inputs, and new values that stand for its outputs.

    None if the operator has no spelling, or the type of an input is not known.
    """
    spelling = SPELLINGS.get(node.qualified_type)
    if node.domain == TRAINING:
        from ort_core.passes.variants import training  # few sessions need it

        spelling = training.SPELLINGS.get(node.op_type)
    if spelling is None or any(value.dtype is None for value in node.reads()):
        return None
    opset = max(opset, _INTEGER_OPSET) if node.domain else max(node.opset, _BROADCASTING_OPSET)
    writer = Writer(node.name, opset, producers)
    try:
        result = spelling(writer, *_checked_inputs(node, spelling), **node.attributes)
        results = result if isinstance(result, list) else [result]
        if any(node.outputs[len(results) :]):
            raise ValueError(f"it has {len(node.outputs)} outputs, and gives {len(results)}")
    except OverflowError:
        raise InvalidGraph(f"{node}: its attributes lead to a number too large to hold") from None
    except (ValueError, OrtError) as error:
        raise blame(node, error, InvalidGraph) from None
    wanted = [new for new, old in zip(results, node.outputs, strict=False) if old]
    return Graph(writer.nodes, [], wanted)


def _checked_inputs(node: Node, spelling: Spelling) -> list[Value | None]:
    """Hold the node to the spelling's parameters, which are the operator's only schema."""
    _, *parameters = inspect.signature(spelling).parameters.values()
    inputs = [item for item in parameters if item.kind is not item.KEYWORD_ONLY]
    attributes = {item.name: item for item in parameters if item.kind is item.KEYWORD_ONLY}
    if any(node.inputs[len(inputs) :]):
        raise ValueError(f"it has {len(node.inputs)} inputs, and takes at most {len(inputs)}")
    for index, item in enumerate(inputs):
        if item.default is item.empty and node.input(index) is None:
            raise ValueError(f"input {index} ({item.name}) is required")
    for name, given in node.attributes.items():
        if name not in attributes:
            raise ValueError(f"it has no attribute {name!r}, only {list(attributes)}")
        needed = attributes[name].annotation.removesuffix(" | None")
        if not isinstance(given, list):
            kind = type(given).__name__
        else:
            kind = f"list[{type(given[0]).__name__ if given else needed[5:-1]}]"
        if kind != needed:
            raise ValueError(f"its attribute {name!r} is {kind}, and must be {needed}")
    for name, item in attributes.items():
        if item.default is item.empty and name not in node.attributes:
            raise ValueError(f"it lacks the attribute {name!r}")
    return node.inputs[: len(inputs)]
