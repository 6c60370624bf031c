"""The Taylor model of a loss: l(θ + ε) ≈ Σ_j l⁽ʲ⁾(θ) εʲ / j!."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.inputs.arguments import freeze_with_args, one_number
from taylorjax.inputs.options import check_count
from taylorjax.inputs.theta import Layout, read_theta
from taylorjax.program.derivatives import differentiable
from taylorjax.program.freezing import Frozen, keyed_on
from taylorjax.program.series import along_line
from taylorjax.program.tracing import is_traced, is_transformed

MAX_ORDER = 32  # 34! is the largest factorial in float32
MAX_TENSOR_ENTRIES = 2**26


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Expansion:
    """A loss's Taylor polynomial around a point. Call it with a step epsilon. It is a pytree."""

    _loss: Frozen
    _point: Array
    order: int = dataclasses.field(metadata={"static": True})
    _layout: Layout = dataclasses.field(metadata={"static": True})

    @property
    def theta(self) -> Any:
        return self._layout.unflatten(self._point)

    @property
    def derivatives(self) -> tuple[Any, ...]:
        """(l, l', l'', ...) at theta. For a pytree, derivative j nests it j deep, as `jax.hessian` does."""
        if self._layout.is_scalar:
            return self.along(1.0)
        if self._layout.size**self.order > MAX_TENSOR_ENTRIES:
            raise ValueError(
                f"The derivative of order {self.order} in {self._layout.size:,} parameters has "
                f"{self._layout.size**self.order:.3g} entries; the limit is {MAX_TENSOR_ENTRIES:,}. "
                "model(epsilon) and model.along(direction) need no tensor."
            )
        return tuple(_nested(x, self._layout) for x in _tensors(self._loss, self._point, self.order))

    def along(self, direction: Any) -> tuple[Array, ...]:
        """The derivatives of t ↦ l(θ + t · direction) at t = 0."""
        terms = _coefficients(self._loss, self._point, self._flat(direction, "direction"), self.order)
        return tuple(terms * np.array([math.factorial(j) for j in range(self.order + 1)], terms.dtype))

    def __call__(self, epsilon: Any) -> Array:
        """The approximation to l(θ + ε). For a scalar theta, epsilon may be an array of steps."""
        if self._layout.is_scalar:
            terms = _coefficients(self._loss, self._point, np.ones(1, self._layout.dtype), self.order)
            return jnp.polyval(terms[::-1], jnp.asarray(epsilon, terms.dtype), unroll=1)
        return _coefficients(self._loss, self._point, self._flat(epsilon, "epsilon"), self.order).sum()

    def __repr__(self) -> str:
        if self._layout.is_scalar and not is_traced(self) and np.ndim(self._point) == 1:
            derivatives = ", ".join(f"{float(value):.6g}" for value in self.derivatives)
            return f"Expansion(theta={float(self.theta):.6g}, derivatives=({derivatives}))"
        return f"Expansion(order={self.order}, {self._layout.size} parameters)"

    def _flat(self, step: Any, name: str) -> Array:
        try:
            leaves = list(map(jnp.asarray, self._layout.structure.flatten_up_to(step)))
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} must be shaped like theta: {error}") from error
        if (shapes := tuple(leaf.shape for leaf in leaves)) != self._layout.shapes:
            raise ValueError(f"{name} must be shaped like theta, {self._layout.shapes}, not {shapes}.")
        return self._layout.flatten(leaves)


def expand(loss: Callable, theta: Any, order: int = 2, args: object = ()) -> Expansion:
    """The Taylor model of `loss(theta, *args)` around theta, which is a number, an array or a pytree.

    Example:
        >>> model = expand(lambda theta: 2 - 3 * theta + 4 * theta**2 + 2 * theta**3, 1.0)
        >>> model
        Expansion(theta=1, derivatives=(5, 11, 20))
        >>> float(model(-0.5))
        2.0
    """
    order = check_count("order", order, 0, MAX_ORDER)
    layout, point = read_theta(theta)
    function = freeze_with_args(loss, layout, args, one_number, point).function.detached()
    if order:
        function = differentiable(function)
    if function.program.has_rules:
        deepest = order + is_transformed(point, function)  # the model may be differentiated
        function = keyed_on(function, ("series", deepest), lambda f, x: along_line(f, x, x, deepest))
    return Expansion(function, point, order, layout)


@functools.partial(jax.jit, static_argnames="order")
def _coefficients(loss: Frozen, point: Array, direction: Array, order: int) -> Array:
    return along_line(loss, point, direction, order)


@functools.partial(jax.jit, static_argnames="order")
def _tensors(loss: Frozen, point: Array, order: int) -> list[Array]:
    derivatives: list[Callable[[Array], Array]] = [loss]
    for j in range(order):
        reverse = loss.program.modes.second == "reverse" if j else loss.program.modes.reverse
        derivatives.append((jax.jacrev if reverse else jax.jacfwd)(derivatives[-1]))
    return [derivative(point) for derivative in derivatives]


def _nested(tensor: Array, layout: Layout, axes: int | None = None) -> Any:
    """The first `axes` axes of a tensor over flat theta, each as one level of theta's own shape."""
    axes = tensor.ndim if axes is None else axes
    if not axes:
        return tensor
    parts = layout.unflatten(jnp.moveaxis(tensor, 0, -1))
    return jax.tree.map(lambda part: _nested(part, layout, axes - 1), parts)
