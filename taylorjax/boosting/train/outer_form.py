"""A row's Hessian as a diagonal plus one outer product, found from four products with it.

Softmax has that form, as has any loss whose outputs meet in a single sum, or not at all. Its diagonal then costs in
proportion to the outputs, where a product for each would cost their square. Arrays are (outputs, rows).
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array


class OuterForm(NamedTuple):
    """Off its diagonal `h`, a row's Hessian is `sign * a aᵀ`."""

    h: Array
    a: Array
    sign: Array
    fits: Array  # for each row, whether that is so


def outer_form(times_hessian: Callable[[Array], Array], outputs: int, precision: float) -> OuterForm:
    """`times_hessian` multiplies every row's Hessian by one vector of the outputs."""
    third = np.arange(outputs) % 3
    members = (third == np.arange(3)[:, None]).astype(float)
    # Outside its third of the outputs, each product is sign * a * S, where S is that third's sum of a.
    products = [times_hessian(jnp.asarray(member)) for member in members]
    ab, ac, bc = (products[j][k::3].sum(0) for j, k in [(0, 1), (0, 2), (1, 2)])
    sign = jnp.sign(ab) * jnp.sign(ac) * jnp.sign(bc)
    first = jnp.sqrt(jnp.abs(ab)) * jnp.sqrt(jnp.abs(ac / bc))
    sums = [jnp.where(sign != 0, each, 1) for each in (first, sign * ab / first, sign * ac / first)]

    def by_third(arrays: list[Array], shift: int = 0) -> Array:
        return jnp.select([third[:, None] == (each - shift) % 3 for each in range(3)], arrays)

    a = by_third([product * (sign / total) for product, total in zip(products, sums, strict=True)], shift=1)
    h = by_third(products) - sign * a * (by_third(sums) - a)

    probe = np.random.default_rng(0).normal(size=(outputs, 1))
    found, along = times_hessian(jnp.asarray(probe[:, 0])), (a * probe).sum(0)
    error = jnp.abs(h * probe + sign * a * (along - a * probe) - found).sum(0)
    # A sure class leaves only rounding of its own, so a row is measured beside the typical one too.
    size = jnp.abs(found).sum(0)
    return OuterForm(h, a, sign, error <= np.sqrt(precision) * (size + size.mean()))
