"""Trains the demo's classifier in NumPy, and writes shapes.onnx: `python -m demo.train`."""

from __future__ import annotations

from pathlib import Path

import numpy as np
import onnx
from numpy.lib.stride_tricks import sliding_window_view

from demo.shapes import CLASSES, SIZE, draw
from ort_bridge.dtypes import Array

FILTERS, WINDOW, SLOPE = 16, 5, 0.1
STEPS, BATCH, RATE, MOMENTUM = 600, 32, 0.2, 0.9

MODEL = f"""
<ir_version: 8, opset_import: ["": 17], producer_name: "ort-core demo">
shapes (float[batch, 1, {SIZE}, {SIZE}] image) => (float[batch, {len(CLASSES)}] probabilities) {{
    [find_edges] edges = Conv(image, filters, filter_bias)
    [activate] active = LeakyRelu<alpha = {SLOPE}>(edges)
    [average] pooled = GlobalAveragePool(active)
    [flatten] features = Flatten(pooled)
    [score] scores = Gemm(features, weights, bias)
    [normalise] probabilities = Softmax(scores)
}}
"""


def gradients(parameters: dict[str, Array], images: Array, labels: Array) -> dict[str, Array]:
    """Of the mean cross-entropy."""
    patches = sliding_window_view(images, (WINDOW, WINDOW), (2, 3)).reshape(BATCH, -1, WINDOW**2)
    edges = patches @ parameters["filters"].reshape(FILTERS, -1).T + parameters["filter_bias"]
    slopes = np.where(edges < 0, SLOPE, 1)
    features = (edges * slopes).mean(axis=1)
    scores = features @ parameters["weights"] + parameters["bias"]
    odds = np.exp(scores - scores.max(axis=1, keepdims=True))

    d_scores = (odds / odds.sum(axis=1, keepdims=True) - np.eye(len(CLASSES))[labels]) / BATCH
    d_edges = (d_scores @ parameters["weights"].T)[:, None] * slopes / edges.shape[1]
    return {
        "filters": np.tensordot(d_edges, patches, ([0, 1], [0, 1])).reshape(-1, 1, WINDOW, WINDOW),
        "filter_bias": d_edges.sum(axis=(0, 1)),
        "weights": features.T @ d_scores,
        "bias": d_scores.sum(axis=0),
    }


def main() -> None:
    generator = np.random.default_rng(0)
    parameters = {
        "filters": generator.normal(0, 0.5, (FILTERS, 1, WINDOW, WINDOW)),
        "filter_bias": np.zeros(FILTERS),
        "weights": generator.normal(0, 0.5, (FILTERS, len(CLASSES))),
        "bias": np.zeros(len(CLASSES)),
    }
    velocities = {name: np.zeros_like(array) for name, array in parameters.items()}
    for step in range(STEPS):
        labels = generator.integers(len(CLASSES), size=BATCH)
        for name, gradient in gradients(parameters, draw(labels, seed=step), labels).items():
            velocities[name] = MOMENTUM * velocities[name] - RATE * (1 - step / STEPS) * gradient
            parameters[name] += velocities[name]

    model = onnx.parser.parse_model(MODEL)
    for name, array in parameters.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(array.astype(np.float32), name))
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, Path(__file__).with_name("shapes.onnx"))


if __name__ == "__main__":
    main()
