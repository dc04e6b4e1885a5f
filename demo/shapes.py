"""The demo's data: noisy outlines, drawn at random sizes and positions."""

from __future__ import annotations

import numpy as np

from ort_bridge.dtypes import Array

SIZE = 16
CLASSES = ["circle", "square", "triangle", "cross"]


def _distance_to_outline(label: int, x: Array, y: Array, radius: float) -> Array:
    box = np.maximum(abs(x), abs(y))
    outlines: list[Array] = [
        abs(np.hypot(x, y) - radius),
        abs(box - 0.85 * radius),
        abs(np.maximum(y - 0.25 * radius, 0.87 * abs(x) - 0.5 * y + 0.12 * radius) - 0.6 * radius),
        np.maximum(abs(abs(x) - abs(y)) * 0.7, box - radius),
    ]
    return outlines[label]


def draw(labels: Array, seed: int) -> Array:
    """One image for each label, as float32 [count, 1, SIZE, SIZE]."""
    generator = np.random.default_rng(seed)
    rows, columns = np.mgrid[:SIZE, :SIZE] - (SIZE - 1) / 2
    images = np.empty((len(labels), 1, SIZE, SIZE), np.float32)
    for image, label in zip(images, labels, strict=True):
        right, down = generator.uniform(-1.2, 1.2, 2)
        radius = generator.uniform(4, 6)
        distance = _distance_to_outline(label, columns - right, rows - down, radius)
        image[0] = np.clip(1.1 - distance, 0, 1) + generator.normal(0, 0.12, (SIZE, SIZE))
    return images
