"""The loss as the methods see it: a function of one flat vector, with its derivatives and its box."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from taylorjax.program import derivatives
from taylorjax.program.freezing import Frozen

# The most parameters for which a dense Hessian is formed.
MAX_DENSE = 5000


class Point(NamedTuple):
    """The expansion of the loss at theta."""

    theta: Array
    loss: Array
    gradient: Array
    hessian: Any = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A scalar loss or a vector of residuals, and a box. A fixed parameter has lower = upper."""

    function: Frozen
    lower: Array | None
    upper: Array | None
    eps: float = dataclasses.field(metadata={"static": True})  # of the coarsest type in theta and the loss

    @property
    def least_squares(self) -> bool:
        return self.function.output.ndim == 1

    def loss(self, theta: Array) -> Array:
        return self.total(self.function(theta))

    def total(self, value: Array) -> Array:
        """The loss, from what the function returns."""
        return jnp.sum(value**2) / 2 if self.least_squares else value

    def expand(self, theta: Array) -> Point:
        """The loss and its gradient."""
        return Point(theta, *derivatives.value_and_grad(self.function, self.loss, theta))

    def expand_twice(self, theta: Array) -> Point:
        """The loss, its gradient and its Hessian."""
        return Point(theta, *derivatives.hessian(self.function, self.loss, theta, (self.lower, self.upper)))

    def with_hessian(self, point: Point) -> Point:
        return point._replace(hessian=self.expand_twice(point.theta).hessian)

    def jacobian(self, theta: Array) -> tuple[Array, Array]:
        """The residuals, and their derivatives with one row for each parameter."""
        return derivatives.jacobian(self.function, theta)

    def expand_gauss_newton(self, theta: Array) -> Point:
        """The loss and its gradient, with JᵀJ for the Hessian."""
        residuals, rows = derivatives.jacobian(self.function, theta, (self.lower, self.upper), exact=False)
        # Sums over explicitly sharded residuals have to say that every device wants the result.
        whole = jax.P() if any(jax.typeof(residuals).sharding.spec) else None
        g, h = (jnp.dot(rows, b, precision="highest", out_sharding=whole) for b in (residuals, rows.T))
        if not self.function.program.modes.forward:  # the rows may be differences, but the gradient is exact
            g = self.expand(theta).gradient
        return Point(theta, jnp.sum(residuals**2) / 2, g.astype(theta.dtype), h.astype(theta.dtype))

    def hessian_product(self, theta: Array, free: Array | None) -> Callable[[Array], Array]:
        """v ↦ Hv among the free parameters; on the others it is the identity."""
        product = derivatives.linearize(self.function, self.loss, theta, (self.lower, self.upper))[2]
        if free is None:
            return product
        return lambda vector: jnp.where(free, product(jnp.where(free, vector, 0)), vector)

    def clip(self, theta: Array) -> Array:
        return theta if self.lower is None else jnp.clip(theta, self.lower, self.upper)

    def free(self, point: Point) -> Array | None:
        """Which parameters may move: not fixed, and not pressed against a bound. None if there is no box."""
        if self.lower is None or self.upper is None:
            return None
        return ~self.pressed(point) & (self.lower < self.upper)

    def pressed(self, point: Point) -> Array:
        """Which parameters of a problem with a box are held by a bound, and not merely fixed."""
        assert self.lower is not None and self.upper is not None
        theta, g = point.theta, point.gradient
        return (((theta <= self.lower) & (g > 0)) | ((theta >= self.upper) & (g < 0))) & (
            self.lower < self.upper
        )

    def slope(self, point: Point) -> Array:
        """The gradient of the free parameters, and zero for the others."""
        return only(self.free(point), point.gradient)

    def usable(self, point: Point) -> Array:
        """Whether everything that a step from this point needs is finite."""
        free = self.free(point)
        finite = jnp.isfinite(point.theta) & jnp.isfinite(only(free, point.gradient))
        if point.hessian is not None:
            finite &= jnp.all(jnp.isfinite(only_block(free, point.hessian)), axis=1)
        return jnp.isfinite(point.loss) & jnp.all(finite)


def only(free: Array | None, vector: Array) -> Array:
    return vector if free is None else jnp.where(free, vector, 0)


def only_block(free: Array | None, matrix: Array) -> Array:
    return matrix if free is None else jnp.where(free[:, None] & free, matrix, 0)
