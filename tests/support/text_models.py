"""Small models written in ONNX's text syntax."""

import numpy as np
import onnx
import onnx.parser
from onnx.reference import ReferenceEvaluator

import ort_core
from ort_bridge.onnx_export import to_model_proto
from ort_core.loading import load_model
from ort_core.passes import optimize


def parse(text, opset=21, ir_version=10, imports=None, **constants):
    """A model from a graph and any functions after it. Keyword arguments become initializers."""
    domains = ", ".join(f'"{name}": {n}' for name, n in {"": opset, **(imports or {})}.items())
    model = onnx.parser.parse_model(f"<ir_version: {ir_version}, opset_import: [{domains}]> {text}")
    for name, array in constants.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def operators(graph):
    return [node.op_type for node in graph.walk()]


def optimised(proto, level=99):
    """The graph after the host's passes, with onnx's reference evaluator folding the constants."""

    def evaluate(graph):
        try:
            return ReferenceEvaluator(to_model_proto(graph)).run(None, {})
        except IndexError:
            return None

    model = load_model(proto)
    optimize(model, level, evaluate)
    return model.graph


def run(proto, feeds, level=99):
    options = ort_core.SessionOptions()
    options.graph_optimization_level = ort_core.GraphOptimizationLevel(level)
    options.intra_op_num_threads = 1
    return ort_core.InferenceSession(proto, options, providers=["cpu"]).run(None, feeds)
