"""Replaces each Gradient node of ai.onnx.preview.training by ordinary nodes.

The node refers by name to a part of the graph around it, which no provider could see. That part is
copied to read the node's inputs, and differentiated in reverse. The result is the gradient of the
sum of `y`.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np

from ort_bridge.errors import InvalidGraph, Unsupported
from ort_bridge.graph import Node, Value

_OPSET = 18  # the nodes stand for a function, which has an opset of its own
_RESHAPES = ("Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze")
# Of these operators, only so many inputs have a slope other than zero.
_SLOPED_INPUTS = {"CastLike": 1, "Shape": 0, "Sign": 0, "Size": 0}

Operand: TypeAlias = Value | float | list[int] | None


def is_gradient(node: Node) -> bool:
    return (node.domain, node.op_type) == ("ai.onnx.preview.training", "Gradient")


def expand_gradients(nodes: list[Node], find: Callable[[str], Value | None]) -> list[Node]:
    """`nodes` are sorted. A Gradient of a Gradient must come after it."""
    result = [node for node in nodes if not is_gradient(node)]
    for node in filter(is_gradient, nodes):
        result += _Tape(node).expand(result, find)
    return result


class _Tape:
    """Collects the nodes that stand for one Gradient."""

    def __init__(self, gradient: Node) -> None:
        self._gradient = gradient
        self._nodes: list[Node] = []

    def __call__(self, op_type: str, *operands: Operand, **attributes: Any) -> Value:
        """Add a node. A list is an int64 constant, and a float takes the first operand's type."""
        name = f"{self._gradient.name}/{op_type}_{len(self._nodes)}"
        inputs: list[Value | None] = []
        for item in operands:
            if isinstance(item, list):
                item = Value.of(f"{name}/integers", np.array(item, np.int64))
            elif isinstance(item, float | int):
                item = self("CastLike", Value.of(f"{name}/number", np.array(item)), inputs[0])
            inputs.append(item)
        output = Value(name)
        self._nodes.append(Node(op_type, inputs, [output], attributes, "", _OPSET, name))
        return output

    def expand(self, nodes: list[Node], find: Callable[[str], Value | None]) -> list[Node]:
        attributes, outputs = self._gradient.attributes, self._gradient.outputs
        variables = [find(name) for name in [*attributes["xs"], *attributes.get("zs", ())]]
        if len(variables) != len(self._gradient.inputs) or len(outputs) > len(attributes["xs"]):
            raise InvalidGraph(f"{self._gradient}: xs and zs do not match its inputs and outputs")
        # Two variables may be given one value, and still have separate gradients.
        points = [self("Identity", value) for value in self._gradient.inputs]
        copies = dict(zip(variables, points, strict=True))
        varying, path = set(points[: len(attributes["xs"])]), []
        for node in _leading_to(find(attributes["y"]), nodes, set(copies)):
            if node.bodies():
                raise Unsupported(f"{self._gradient} cannot differentiate through {node}")
            inputs = [copies.get(value, value) for value in node.inputs]
            copies |= {value: Value(f"{value.name}/again") for value in node.writes()}
            self._nodes.append(
                replace(node, inputs=inputs, outputs=[*map(copies.get, node.outputs)])
            )
            if varying.intersection(inputs[: _SLOPED_INPUTS.get(node.op_type)]):
                varying.update(self._nodes[-1].writes())
                path.append(self._nodes[-1])

        y = copies.get(find(attributes["y"]), find(attributes["y"]))
        sums = {y: self._filled(y, 1)}
        for node in reversed(path):
            flowing = any(value in sums for value in node.writes())
            for index, value in enumerate(node.inputs):
                if flowing and value in varying:
                    part = self._pull_back(node, index, sums.get(node.outputs[0]))
                    sums[value] = self("Add", sums[value], part) if value in sums else part
        for point, output in zip(points, outputs, strict=False):
            if output is not None:
                self("Identity", sums.get(point) or self._filled(point, 0))
                self._nodes[-1].outputs = [output]
        return self._nodes

    def _filled(self, like: Value | None, number: int) -> Value:
        ones = self("ConstantOfShape", self("Shape", like), value=np.array([number], np.float32))
        return self("CastLike", ones, like)

    def _summed_to(self, g: Value | None, x: Value | None) -> Value:
        """Undo the broadcasting of `x`."""
        shape, wide = self("Shape", x), self("Shape", g)
        missing = self("Sub", self("Shape", wide), self("Shape", shape))
        aligned = self("Concat", self("Expand", [1], missing), shape, axis=0)
        axes = self("Squeeze", self("NonZero", self("Sub", wide, aligned)), [0])
        return self("Reshape", self("ReduceSum", g, axes, noop_with_empty_axes=1), shape)

    def _pull_back(self, node: Node, index: int, g: Value | None) -> Value:
        """The gradient at one input of a node, given that at its output."""
        op, options = self, node.attributes
        x, y, a, b = node.inputs[index], node.outputs[0], node.input(0), node.input(1)
        match node.qualified_type, index:
            case name, 0 if name in _RESHAPES:
                return op("Reshape", g, op("Shape", x), allowzero=1)
            case ("Add" | "Sum", _) | ("Sub" | "Expand", 0):
                return self._summed_to(g, x)
            case ("Neg", 0) | ("Sub", 1):
                return self._summed_to(op("Neg", g), x)
            case "Mul", _:
                return self._summed_to(op("Mul", g, a if index else b), x)
            case "Div", _:
                return self._summed_to(op("Div", op("Neg", op("Mul", g, y)) if index else g, b), x)
            case "Pow", 0:
                slope = op("Mul", op("Pow", x, op("Sub", b, 1)), op("CastLike", b, x))
                return self._summed_to(op("Mul", g, slope), x)
            case "Exp", 0:
                return op("Mul", g, y)
            case "Log", 0:
                return op("Div", g, x)
            case "Sqrt", 0:
                return op("Div", g, op("Mul", y, 2))
            case "Relu", 0:
                return op("Mul", g, op("Sign", y))
            case "Sigmoid", 0:
                return op("Mul", g, op("Sub", y, op("Mul", y, y)))
            case "Tanh", 0:
                return op("Sub", g, op("Mul", g, op("Mul", y, y)))
            case "Transpose", 0:
                inverse = {"perm": np.argsort(options["perm"]).tolist()} if options else {}
                return op("Transpose", g, **inverse)
            case "MatMul", 0:
                return self._summed_to(op("Einsum", g, b, equation="...ij,...kj->...ik"), x)
            case "MatMul", 1:
                return self._summed_to(op("Einsum", a, g, equation="...ij,...ik->...jk"), x)
            case "Gemm", 2:
                return self._summed_to(op("Mul", g, options.get("beta", 1)), x)
            case "Gemm", 0 | 1:
                flips = [options.get("transA", 0), options.get("transB", 0)]
                factors = [(a, 1 - flips[0]), (g, 0)] if index else [(g, 0), (b, 1 - flips[1])]
                (left, flip_left), (right, flip_right) = factors
                alpha = options.get("alpha", 1.0)
                product = op("Gemm", left, right, transA=flip_left, transB=flip_right, alpha=alpha)
                return op("Transpose", product) if flips[index] else product
            case "ReduceSum" | "ReduceMean" as name, 0:
                axes = options.get("axes", b)
                if axes and not options.get("keepdims", 1):
                    g = op("Unsqueeze", g, axes)
                if name == "ReduceMean":
                    g = op("Div", g, op("CastLike", op("Div", op("Size", x), op("Size", y)), g))
                return op("Expand", g, op("Shape", x))
        raise Unsupported(f"{self._gradient} cannot differentiate input {index} of {node}")


def _leading_to(y: Value | None, nodes: list[Node], given: set[Value | None]) -> list[Node]:
    """The nodes that work `y` out from the given values, in order."""
    needed, chosen = {y} - given, []
    for node in reversed(nodes):
        if needed.intersection(node.writes()):
            chosen.append(node)
            needed |= set(node.reads()) - given
    return chosen[::-1]
