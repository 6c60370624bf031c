"""The class probabilities that scores stand for, under any classification loss.

Boosting drives F to where the expected gradient vanishes: sum over k of p_k · g(k, F) = 0. Solving that for p
gives sigmoid(F) for log loss, sigmoid(2F) for exponential loss, and undoes the distortion of focal loss.
"""

import functools
from typing import Any

import jax
import numpy as np
from jax import Array

from taylorjax.boosting.train.criterion import trace_loss
from taylorjax.losses.loss import Loss
from taylorjax.program.derivatives import off_zero, value_and_grad
from taylorjax.program.freezing import Frozen

BLOCK_CELLS = 1 << 20
# Scores at which a loss shows whether it has any curvature.
_PROBES = np.array([-2.3, -0.7, -0.1, 0.2, 0.6, 1.9])


def implied_probabilities(loss: Loss, F: np.ndarray, classes: int) -> np.ndarray:
    """Probabilities as (rows, classes), for scores as (rows,) or (rows, outputs).

    Where the gradients say nothing, as when they have underflowed, the class of least loss gets all of it.
    """
    program, labels = _traced(loss, F, classes)
    size = min(max(64, 1 << (len(F) - 1).bit_length()), max(1, BLOCK_CELLS // classes**2))
    blocks = [np.empty((0, classes))]
    for first in range(0, len(F), size):
        block = F[first : first + size]
        padded = np.resize(block, (size, *F.shape[1:]))
        losses, g = (np.asarray(a, float)[: len(block)] for a in _by_class(program, labels, padded))
        with np.errstate(all="ignore"):
            p = _balance(g.reshape(len(block), classes, -1)).clip(0)
            p /= p.sum(1, keepdims=True)
        blocks.append(np.where(np.isfinite(p).all(1, keepdims=True), p, np.eye(classes)[losses.argmin(1)]))
    return np.concatenate(blocks)


def class_losses(loss: Loss, F: np.ndarray, classes: int) -> np.ndarray:
    """What each row's loss would be for each class."""
    return np.asarray(_by_class(*_traced(loss, F, classes), F)[0])


def is_piecewise_linear(loss: Loss, classes: int, outputs: int) -> bool:
    """Whether the loss, like hinge loss, has the same minimiser for a whole range of probabilities."""
    F = _PROBES if outputs == 1 else _PROBES[:, None] * np.linspace(-1, 1.1, outputs)
    program, labels = _traced(loss, F, classes)
    return bool(np.array_equal(*(_by_class(program, labels, at)[1] for at in (F, F * 1.001))))


def _traced(loss: Loss, F: np.ndarray, classes: int) -> tuple[Frozen, Any]:
    return trace_loss(loss, np.arange(float(classes)), F.shape[1] if F.ndim > 1 else 1)


@jax.jit
def _by_class(loss: Frozen, labels: Array, F: Array) -> tuple[Array, Array]:
    def of_row(label: Array, F: Array) -> tuple[Array, Array]:
        return value_and_grad(loss, functools.partial(loss, label), F)

    return jax.vmap(jax.vmap(of_row, (0, None)), (None, 0))(labels, off_zero(F))


def _balance(g: np.ndarray) -> np.ndarray:
    """The weights that sum to 1 and cancel the classes' gradients, given as (rows, classes, outputs)."""
    if g.shape[1:] == (2, 1):
        return np.concatenate([-g[:, 1], g[:, 0]], axis=1) / (g[:, 0] - g[:, 1])
    # Gradients differ vastly in size between classes, so each is solved for in its own units.
    length = np.abs(g).max(2).clip(np.finfo(float).tiny)
    unit = np.nan_to_num(g / length[:, :, None])
    total = length.min(1, keepdims=True) / length
    weights = np.linalg.pinv(np.concatenate([unit, total[:, :, None]], axis=2), rtol=1e-12)[:, -1] * total
    return np.where(np.abs(g).any((1, 2))[:, None], weights, np.nan)
