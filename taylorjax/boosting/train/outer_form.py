"""A row's Hessian as a diagonal plus one outer product, found from four products with it.

Softmax has that form, as has any loss whose outputs meet in a single sum, or not at all. Its diagonal then costs in
proportion to the outputs, where a product for each would cost their square.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


class OuterForm(NamedTuple):
    """Off its diagonal `h`, the Hessian is `sign * a aᵀ`. A product with a probe of this `size` has this `error`."""

    h: Array
    a: Array
    sign: Array
    error: Array
    size: Array

    def misfits(self, precision: float) -> Array:
        """For the forms of many rows, how many are wrong."""
        # A sure class leaves only rounding of its own, so a row is measured beside the typical one too.
        return jnp.sum(~(self.error <= np.sqrt(precision) * (self.size + self.size.mean())))


def outer_form(times_hessian: Callable[[Array], Array], outputs: int) -> OuterForm:
    thirds = (np.arange(outputs) % 3 == np.arange(3)[:, None]).astype(float)
    # Outside its third of the outputs, each product is sign * a * S, where S is that third's sum of a.
    products = [times_hessian(jnp.asarray(third)) for third in thirds]
    ab, ac, bc = ((products[j] * thirds[k]).sum() for j, k in [(0, 1), (0, 2), (1, 2)])
    sign = jnp.sign(ab) * jnp.sign(ac) * jnp.sign(bc)
    first = jnp.sqrt(jnp.abs(ab)) * jnp.sqrt(jnp.abs(ac / bc))
    sums = [jnp.where(sign != 0, each, 1) for each in (first, sign * ab / first, sign * ac / first)]

    def by_third(arrays: list[Array], shift: int = 0) -> Array:
        return thirds[-shift] * arrays[0] + thirds[1 - shift] * arrays[1] + thirds[2 - shift] * arrays[2]

    a = by_third([product * (sign / total) for product, total in zip(products, sums, strict=True)], shift=1)
    h = by_third(products) - sign * a * (by_third(sums) - a)

    probe = np.random.default_rng(0).normal(size=outputs)
    found, expected = (
        times_hessian(jnp.asarray(probe)),
        h * probe + sign * a * ((a * probe).sum() - a * probe),
    )
    return OuterForm(h, a, sign, jnp.abs(expected - found).sum(), jnp.abs(found).sum())
