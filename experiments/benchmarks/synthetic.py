"""Synthetic tables for the speed benchmarks. This module imports NumPy alone, so that scripts can time imports."""

import numpy as np


def signals(X, count):
    """Smooth three-way interactions with deviation about 2, the same functions for every sample of rows."""
    random, out = np.random.default_rng(0), np.zeros((count, len(X)), np.float32)
    informative = X[:, :32].T.copy()
    for signal in out:
        for _ in range(max(6, 24 // count)):
            a, b, c = informative[random.integers(len(informative), size=3)]
            size, slope, shift, cut = random.normal(size=4).astype(np.float32)
            signal += size * np.tanh(slope * a + shift) * np.cos(b) * (c > cut - 1)
    return 2 * (out - out.mean(1, keepdims=True)) / out.std(1, keepdims=True)


def table(task, rows, columns, seed=1, classes=5):
    """X as float32, and a y for the task: binary, multiclass, quantile or poisson."""
    random = np.random.default_rng(seed)
    X = random.standard_normal((rows, columns), np.float32)
    if task == "multiclass":
        return X, np.argmax(signals(X, classes) + random.gumbel(size=(classes, rows)), axis=0).astype(
            np.float32
        )
    (signal,) = signals(X, 1)
    match task:
        case "binary":
            y = signal + random.logistic(size=rows) > 0
        case "quantile":
            y = signal + random.normal(size=rows) * (1 + np.abs(X[:, 0]))
        case "poisson":
            y = random.poisson(np.exp(signal / 3))
    return X, y.astype(np.float32)
