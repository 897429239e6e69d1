"""What the demo trains: a small network that tells ten made-up patterns apart, under heavy noise."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from treecast_core.arrays.files import Arrays

INPUTS, HIDDEN, CLASSES = 784, 320, 10
NOISE, RATE, STEPS = 5, 0.22, 4
PATTERNS = np.random.default_rng(0).standard_normal((CLASSES, INPUTS), np.float32)

Examples = tuple[NDArray[Any], NDArray[Any]]  # Inputs and labels.


def examples(seed: int, count: int) -> Examples:
    rng = np.random.default_rng([1, seed])
    labels = rng.integers(CLASSES, size=count)
    return (PATTERNS[labels] / NOISE + rng.standard_normal((count, INPUTS), np.float32)), labels


def first_model() -> Arrays:
    rng = np.random.default_rng(2)
    shapes = {"hidden": (INPUTS, HIDDEN), "output": (HIDDEN, CLASSES)}
    return {name: rng.standard_normal(shape, np.float32) / shape[0] ** 0.5 for name, shape in shapes.items()}


def accuracy(model: Arrays, test: Examples) -> float:
    return float(np.mean((np.maximum(test[0] @ model["hidden"], 0) @ model["output"]).argmax(1) == test[1]))


def train(model: Arrays, data: Examples) -> Arrays:
    inputs, labels = data
    for _ in range(STEPS):
        hidden = np.maximum(inputs @ model["hidden"], 0)
        odds = np.exp(hidden @ model["output"])
        error = (odds / odds.sum(1, keepdims=True) - np.eye(CLASSES, dtype=np.float32)[labels]) * (RATE / len(labels))
        model["hidden"] -= inputs.T @ (error @ model["output"].T * (hidden > 0))
        model["output"] -= hidden.T @ error
    return model
