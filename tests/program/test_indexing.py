"""JAX reads the last entry for an index past the end. A fit that depends on that is refused."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import taylorjax as tj
from taylorjax.inputs.arguments import freeze_with_args, one_vector
from taylorjax.inputs.theta import read_theta

GROUP = np.arange(30) % 3


def by_scan(m, group):
    return lax.scan(lambda _, g: (None, m[g]), None, group)[1]


@pytest.mark.parametrize(
    "means",
    [
        lambda m, group: m[group],
        by_scan,
        lambda m, group: m[jnp.arange(3)[group]],
        jax.jit(lambda m, group: jnp.outer(m, jnp.ones(2))[group, 0]),
        jax.vmap(lambda m, g: m[g], (None, 0)),
    ],
)
def test_groups_numbered_from_one(means):
    def fit(group):
        return tj.least_squares(lambda m, group: means(m, group) - GROUP, np.zeros(3), (group,))

    np.testing.assert_allclose(fit(GROUP).theta, [0, 1, 2], atol=1e-9)
    with pytest.raises(IndexError, match="past the end"):
        fit(GROUP + 1)
    assert jax.vmap(fit)(np.stack([GROUP, GROUP + 1])).status.tolist() == [
        tj.Status.CONVERGED,
        tj.Status.BAD_START,
    ]


@pytest.mark.parametrize(
    "entry", [tj.minimize, tj.expand, lambda loss, theta: tj.grid_search(loss, theta, 2 + theta, 2)]
)
def test_a_parameter_that_theta_lacks(entry):
    with pytest.raises(IndexError):
        entry(lambda t: (t[0] - 1) ** 2 + (t[1] - 2) ** 2 + t[2] ** 2, np.zeros(2))


@pytest.mark.parametrize(
    "means",
    [
        lambda m, group: m.at[group].get(mode="clip"),
        lambda m, group: jnp.where(group < 2, m[group], m[1]),
        lambda m, group: jnp.interp(group, jnp.arange(2.0), m),
        lambda m, group: m[jnp.minimum(group, 1) - 2],
    ],
)
def test_a_read_that_is_meant_or_discarded_is_fine(means):
    function, _, in_range = freeze_with_args(means, read_theta([0, 0])[0], (GROUP,), one_vector, np.zeros(2))
    assert in_range and function(jnp.array([5.0, 7.0]))[:3].tolist() == [5, 7, 7]
