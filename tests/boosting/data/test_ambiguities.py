"""Inputs that would otherwise give a wrong model without a word."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from jax.scipy import stats

import taylorjax as tj

GROUP = np.arange(2000) % 2
SQUARED = tj.losses.squared_error


def test_a_shape_whose_best_constant_is_infinite_is_still_learnt():
    def zero_inflated(y, F):
        extra = jax.nn.sigmoid(F[1])
        return -jnp.log(extra * (y == 0) + (1 - extra) * stats.poisson.pmf(y, jnp.exp(F[0])))

    # One group has too many zeros, but the other has none, so pooled they have too few.
    y = np.where(GROUP, 1, np.tile([0, 0, 0, 0, 0, 2, 3, 3, 4, 3], 100).repeat(2))
    y = np.append(y, np.ones(2000))
    forest = tj.boost(zero_inflated, np.append(GROUP, np.ones(2000)), y, outputs=2, rounds=200, max_depth=1)
    assert -10 < forest.start[1] < -2
    assert jax.nn.sigmoid(forest.predict([0])[0, 1]) == pytest.approx(0.468, abs=0.01)


def test_a_loss_whose_domain_ends_at_zero_finds_its_start():
    y = np.random.default_rng(0).gamma(5, 20 + 40 * GROUP)
    forest = tj.boost(
        lambda y, F: -stats.gamma.logpdf(y, F[0], scale=F[1]), GROUP, y, outputs=2, rounds=200, max_depth=1
    )
    np.testing.assert_allclose(forest.predict([0, 1]).prod(1), [100, 300], rtol=0.05)


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (["01", "02"], [1, 2]),
        (["1.0", "2.0"], [1.0, 2.0]),
        (pd.Categorical([0.1, 0.2]), np.float32([0.1, 0.2])),
    ],
)
def test_a_number_finds_the_category_that_spells_it(trained, given):
    forest = tj.boost(SQUARED, pd.DataFrame({"code": trained}).iloc[GROUP], GROUP, rounds=100)
    np.testing.assert_allclose(forest.predict(pd.DataFrame({"code": given})), [0, 1], atol=1e-3)


def test_records_match_by_name():
    forest = tj.boost(SQUARED, pd.DataFrame({"a": GROUP, "b": 5}), GROUP, rounds=100)
    np.testing.assert_allclose(forest.predict([{"b": 5, "a": 0}, {"a": 1}]), [0, 1], atol=1e-3)


def test_ambiguous_calls_are_refused():
    X, y = pd.DataFrame({"a": GROUP}), pd.Series(GROUP)
    rising = tj.boost(SQUARED, X, y, rounds=3)
    assert tj.boost(SQUARED, X, y, rounds=1, start=rising, monotone={"a": 1}).rounds == 4
    codes = tj.boost(SQUARED, pd.DataFrame({"a": np.where(GROUP, "01", "001")}), y, rounds=1)
    for call, message in [
        (lambda: tj.boost(tj.losses.poisson, X, y, start=rising), "identity link"),
        (lambda: tj.boost(SQUARED, X, y, start=rising, monotone={"a": -1}), "not monotone in 'a'"),
        (lambda: tj.boost(SQUARED, X, y[::-1]), "index in another order"),
        (lambda: tj.boost(lambda y, F: jnp.where((F > 0) == y, 0.0, 1.0), X, y), "no gradient"),
        (lambda: codes.predict(X), "'001', '01'"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
