"""With many outputs, h and the start come without forming each row's Hessian."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import taylorjax as tj
from taylorjax.boosting.kernels import IN_JAX
from taylorjax.boosting.train import compiled
from taylorjax.boosting.train.criterion import trace_loss
from taylorjax.boosting.train.objective import RowObjective
from taylorjax.boosting.train.state import HELD_OUT, Rows
from taylorjax.boosting.tree.growth import Plan
from taylorjax.losses.loss import as_loss


@pytest.mark.parametrize(
    ("loss", "fits"),
    [
        (lambda y, F: jax.nn.logsumexp(F) - F[y], True),
        (lambda y, F: jnp.sum(jnp.cosh(F / 50)) + (jnp.sum(jnp.sin(F)) - y) ** 2, True),
        (lambda y, F: jnp.sum((F - y) ** 4), True),
        (lambda y, F: jnp.sum(jnp.diff(F) ** 2) + F[y] ** 2, False),
        (lambda y, F: (F[0] - F[3] - y) ** 2 + jnp.sum(F**2), False),
    ],
)
def test_h_and_the_mean_hessian_are_jaxs(loss, fits):
    random = np.random.default_rng(0)
    # Some rows are sure of their class, to the point of underflow.
    F, y = random.normal(size=(60, 11)) * np.geomspace(0.1, 500, 60)[:, None], random.integers(11, size=60)
    objective = RowObjective(*trace_loss(as_loss(loss), y.astype(float), 11))
    g, H = jax.vmap(jax.grad(loss, 1))(y, F), jax.vmap(jax.hessian(loss, 1))(y, F)
    assert (objective.in_outer_form(F.T)[3] == 0) == fits
    np.testing.assert_allclose(objective.evaluate(F.T)[2].T, np.einsum("ijj->ij", H), rtol=1e-7, atol=1e-9)
    weight, ids = random.uniform(size=60), np.where(np.arange(60) % 5, 0, HELD_OUT)
    found = compiled.moments(
        Plan(IN_JAX, 1, False, False, None), None, Rows(objective, weight, ids), F.T, np.zeros(11)
    )
    terms = np.stack([H, H * H, g[:, :, None] * H, g[:, :, None] ** 2 + 0 * H], axis=2)
    np.testing.assert_allclose(found, np.tensordot(weight * (ids == 0), terms, 1), rtol=1e-7, atol=1e-9)


def test_the_start_of_many_uneven_classes_is_their_shares():
    y = np.random.default_rng(0).geometric(0.12, 4000).clip(max=30) - 1
    forest = tj.boost(tj.losses.softmax, np.zeros(4000), y, rounds=0)
    np.testing.assert_allclose(forest.predict_response(np.zeros(1))[0], np.bincount(y) / 4000, rtol=1e-8)


def test_many_quantiles_start_at_numpys_and_each_learns_as_it_would_alone():
    random = np.random.default_rng(0)
    X, levels = random.uniform(size=(3001, 2)), np.linspace(0.04, 0.96, 12)
    y = 50 + 3 * X[:, 0] + (1 + X[:, 1]) * random.normal(size=3001)
    forest = tj.boost(tj.losses.quantile(levels), X, y, rounds=20, max_depth=3)
    np.testing.assert_allclose(forest.start, np.quantile(y, levels, method="inverted_cdf"), rtol=1e-6)
    for output in 0, 7:
        alone = tj.boost(loss := tj.losses.quantile(levels[output]), X, y, rounds=20, max_depth=3).history[
            "train"
        ]
        assert loss(y, forest.predict(X)[:, output]) / 3001 == pytest.approx(
            alone[-1], abs=0.1 * (alone[0] - alone[-1])
        )


def test_the_first_rounds_of_many_rare_classes_do_not_overshoot():
    random = np.random.default_rng(0)
    X = random.normal(size=(6000, 6))
    y = (X @ random.normal(size=(6, 100)) / 2 + random.gumbel(size=(6000, 100))).argmax(1)
    forest = tj.boost(tj.losses.softmax, X[:3000], y[:3000], outputs=100, rounds=5, min_leaf=5)
    chances = [forest.predict_response(X[3000:], trees=n)[np.arange(3000), y[3000:]] for n in (0, 5)]
    assert np.log(chances[1]).mean() > np.log(chances[0]).mean()
