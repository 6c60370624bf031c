"""Equations by least squares: making them count alike, and telling a root from a mere minimum."""

import dataclasses

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from taylorjax.optimize.linalg.dense import dot, ratio
from taylorjax.optimize.problem import Problem
from taylorjax.optimize.verdict import tolerance
from taylorjax.optimize.verdict.noise import residual_noise
from taylorjax.program.freezing import Frozen, remembered
from taylorjax.program.tracing import stopped

# Equations are scaled up until none is this many times smaller than the largest. JᵀJ then keeps half of its digits.
_MOST_UNEVEN = 1e4


def evened(problem: Problem, theta: ArrayLike) -> Problem:
    """The problem of finding a root of these residuals."""
    find = remembered("factors", problem.function, lambda: jax.jit(lambda *given: _factors(*given)))
    factors = find(*jax.tree.map(stopped, (problem, theta)))
    function = problem.function.inside(_scaled, factors, *problem.function.arguments)
    return dataclasses.replace(problem, function=function, root=factors)


def _scaled(function: Frozen, factors: Array, theta: Array) -> Array:
    return factors * function(theta)


def _factors(problem: Problem, theta: Array) -> Array:
    residuals, slopes = problem.jacobian(theta)
    sizes = jnp.abs(residuals) + dot(jnp.abs(slopes.T), jnp.where(theta == 0, 1, jnp.abs(theta)))
    sizes = jnp.nan_to_num(sizes, posinf=0)
    return jnp.maximum(ratio(jnp.max(sizes) / _MOST_UNEVEN, sizes), 1).astype(residuals.dtype)


def is_root(problem: Problem, theta: Array, tol: Array) -> tuple[Array, Array]:
    """Whether no residual is more than rounding, or than a change of `tol` in theta explains; and the largest."""
    problem, theta = lax.stop_gradient((problem, theta))
    assert problem.root is not None
    residuals, slopes = problem.jacobian(theta)
    slopes = jnp.nan_to_num(slopes, posinf=0, neginf=0)
    drag = tolerance.drag(theta, jnp.dot(slopes, slopes.T, precision="highest"))
    explained = tol * dot(jnp.abs(slopes.T), tolerance.sizes(theta, drag, tol, problem.eps))
    found = jnp.all(jnp.abs(residuals) <= jnp.fmax(explained, residual_noise(problem, theta)))
    return found, jnp.max(jnp.abs(residuals / problem.root))
