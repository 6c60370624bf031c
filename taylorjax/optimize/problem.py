"""The loss as the methods see it: a function of one flat vector, with its derivatives, its box and its constraints."""

import dataclasses
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from taylorjax.inputs.theta import Layout
from taylorjax.optimize.rows import Rows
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
class Limited:
    """A constraint. With a multiplier it is a term of the Lagrangian, and with a width too of the augmented one."""

    function: Frozen
    lower: Array
    upper: Array
    layout: Layout = dataclasses.field(metadata={"static": True})  # of what the user's function returns
    multiplier: Array | None = None  # positive where the upper limit holds theta back
    width: Array | None = None

    def weighed(self, value: Array) -> Array:
        assert self.multiplier is not None
        return jnp.sum(only(self.multiplier != 0, value) * self.multiplier)

    def penalty(self, theta: Array) -> Array:
        assert self.multiplier is not None
        value = self.function(theta)
        if self.width is None:
            return self.weighed(value)
        gap = constraint_gap(value, self.lower, self.upper, self.multiplier, self.width)
        return jnp.sum(gap * (self.multiplier + gap / (2 * self.width)))


def constraint_gap(value: Array, lower: Array, upper: Array, multiplier: Array, width: Array) -> Array:
    """The distance past the limit that is active; with none, what takes the multiplier to zero."""
    idle, over, under = -multiplier * width, value - upper, value - lower
    return jnp.where(over >= idle, over, jnp.where(under > idle, idle, under))


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Problem:
    """A scalar loss or a vector of residuals, and a box. A fixed parameter has lower = upper."""

    function: Frozen
    lower: Array | None
    upper: Array | None
    eps: float = dataclasses.field(metadata={"static": True})  # of the coarsest type in theta and the loss
    constraints: tuple[Limited, ...] = ()
    # A size for each parameter, where the loss adds it to numbers that large. It is no finer than their rounding.
    reference: Array | None = None
    root: Array | None = None  # if only residuals of zero will do, the factors by which they have been evened
    rows: Rows | None = None  # the same loss, where it is known to be a sum over these
    in_blocks: bool = dataclasses.field(default=False, metadata={"static": True})  # and is evaluated by them

    @property
    def least_squares(self) -> bool:
        return self.function.output.ndim == 1

    @property
    def penalties(self) -> list[tuple[Frozen, Callable]]:
        """The terms that constraints add to the loss, each with the function whose kinds of derivative it has."""
        return [(each.function, each.penalty) for each in self.constraints if each.multiplier is not None]

    @property
    def terms(self) -> list[tuple[Frozen, Callable]]:
        return [(self.function, lambda theta: self.total(self.function(theta))), *self.penalties]

    @property
    def functions(self) -> list[Frozen]:
        return [self.function, *(each.function for each in self.constraints)]

    def of_own_term[T](self, derive: Callable[[Frozen, Callable], T], directions: int = 1) -> T:
        """`derive(function, term)` for the loss without penalties. What it gives must add up over rows."""
        if self.rows is None or not self.in_blocks:
            return derive(*self.terms[0])
        return self.rows.summed(lambda block: derive(block.function, block.loss), directions)

    def _over_terms[T](self, derive: Callable[[Frozen, Callable], T], directions: int = 1) -> T:
        return _summed([self.of_own_term(derive, directions), *(derive(*term) for term in self.penalties)])

    def loss(self, theta: Array) -> Array:
        return self._over_terms(lambda _, term: term(theta))

    def violation(self, theta: Array) -> Array:
        """The furthest that any constraint is beyond a limit."""
        excesses = [
            jnp.maximum(c.lower - (value := c.function(theta)), value - c.upper) for c in self.constraints
        ]
        return jnp.max(jnp.concatenate(excesses), initial=0)

    def total(self, value: Array) -> Array:
        """The loss without penalties, from what the function returns."""
        return jnp.sum(value**2) / 2 if self.least_squares else value

    def expand(self, theta: Array) -> Point:
        """The loss and its gradient."""
        return Point(theta, *self._over_terms(lambda own, term: derivatives.value_and_grad(own, term, theta)))

    def expand_twice(self, theta: Array) -> Point:
        """The loss, its gradient and its Hessian."""
        return Point(theta, *self._over_terms(lambda *term: self._hessian(term, theta), theta.size))

    def _hessian(self, term: tuple, theta: Array) -> tuple[Array, Array, Array]:
        return derivatives.hessian(term[0], term[1], theta, (self.lower, self.upper))

    def with_hessian(self, point: Point) -> Point:
        return point._replace(hessian=self.expand_twice(point.theta).hessian)

    def jacobian(self, theta: Array) -> tuple[Array, Array]:
        """The residuals, and their derivatives with one row for each parameter."""
        return derivatives.jacobian(self.function, theta)

    def expand_gauss_newton(self, theta: Array) -> Point:
        """The loss and its gradient, with JᵀJ for the Hessian."""
        residuals, g, h = self._normal_equations(theta)
        own = jnp.sum(residuals**2) / 2, g.astype(theta.dtype), h.astype(theta.dtype)
        return Point(theta, *_summed([own, *(self._hessian(term, theta) for term in self.penalties)]))

    def _normal_equations(self, theta: Array) -> tuple[Array, Array, Array]:
        if derivatives.has_large_jacobian(self.function):
            return derivatives.gram(self.function, theta)
        residuals, rows = derivatives.jacobian(self.function, theta, (self.lower, self.upper), exact=False)
        # Sums over explicitly sharded residuals have to say that every device wants the result.
        whole = jax.P() if any(jax.typeof(residuals).sharding.spec) else None
        g, h = (jnp.dot(rows, b, precision="highest", out_sharding=whole) for b in (residuals, rows.T))
        if not self.function.program.modes.forward:  # the rows may be differences, but the gradient is exact
            g = derivatives.value_and_grad(*self.terms[0], theta)[1]
        return residuals, g, h

    def hessian_product(self, theta: Array, free: Array | None) -> Callable[[Array], Array]:
        """v ↦ Hv among the free parameters; on the others it is the identity."""

        def linear(function: Frozen, term: Callable) -> Callable[[Array], Array]:
            return derivatives.linearize(function, term, theta, (self.lower, self.upper))[2]

        def afresh(vector: Array) -> Array:  # what a linearisation keeps would grow with the rows
            return self._over_terms(lambda *term: linear(*term)(vector))

        products = [afresh] if self.in_blocks else [linear(*term) for term in self.terms]

        def product(vector: Array) -> Array:
            image = _summed(each(only(free, vector)) for each in products)
            return image if free is None else jnp.where(free, image, vector)

        return product

    def coarsened(self, sizes: Array) -> Array:
        return sizes if self.reference is None else sizes + self.reference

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


def _summed(parts: Iterable) -> Any:
    """The sum of pytrees, in the dtypes of the first."""
    return functools.reduce(functools.partial(jax.tree.map, lambda a, b: a + b.astype(a.dtype)), parts)


def only(free: Array | None, vector: Array) -> Array:
    return vector if free is None else jnp.where(free, vector, 0)


def only_block(free: Array | None, matrix: Array) -> Array:
    return matrix if free is None else jnp.where(free[:, None] & free, matrix, 0)
