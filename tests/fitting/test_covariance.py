import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm

import taylorjax as tj

rng = np.random.default_rng(0)
X = np.column_stack([np.ones(80), rng.normal(size=80), 1e3 * rng.normal(size=80)])
COUNTS = rng.poisson(np.exp(X @ [1, 0.5, 1e-4])).astype(float)


def poisson(theta, X, y):
    score = X @ theta["beta"]
    return jnp.sum(jnp.exp(score) - y * score)


def fit(X=X, lower=-np.inf, **options):
    return tj.minimize(poisson, {"beta": np.zeros(3)}, (X, COUNTS), lower=lower, covariance=True, **options)


def test_a_likelihood_agrees_with_statsmodels():
    result, referee = fit(), sm.Poisson(COUNTS, X).fit(disp=0)
    np.testing.assert_allclose(result.covariance, referee.cov_params(), rtol=1e-6)
    np.testing.assert_allclose(result.standard_errors["beta"], referee.bse, rtol=1e-6)
    line = next(line.split() for line in result.summary(0.9).splitlines() if "beta[1]" in line)
    expected = [referee.params[1], referee.bse[1], *referee.conf_int(0.1)[1]]
    np.testing.assert_allclose(np.array(line[1:], float), expected, rtol=1e-5)
    assert "not a mean" in result.summary()


def test_fixed_parameters_have_no_error_and_bounded_ones_an_unknown_one():
    referee = sm.Poisson(COUNTS, X[:, :2]).fit(disp=0)
    held = fit(fixed={"beta": [False, False, True]})
    np.testing.assert_allclose(held.standard_errors["beta"], [*referee.bse, 0], rtol=1e-6)
    bounded = fit(X * [1, 1, -1], lower={"beta": [None, None, 0]})
    np.testing.assert_allclose(bounded.standard_errors["beta"], [*referee.bse, np.nan], rtol=1e-6)
    assert bounded.success and "at a bound" in bounded.message


def test_no_errors_where_they_would_be_wrong():
    collinear = fit(np.column_stack([X[:, :2], X[:, 0] + 0.3 * X[:, 1]]))
    assert collinear.success and np.isnan(collinear.covariance).all() and "singular" in collinear.message
    unfinished = fit(max_steps=1)
    assert np.isnan(unfinished.covariance).all() and "did not converge" in unfinished.message


@pytest.mark.parametrize("units", [1e4, 1e-6])
def test_normal_errors_in_any_units(units):
    def loss(theta, data):
        return jnp.sum(jnp.log(theta[1]) + (data - theta[0]) ** 2 / (2 * theta[1] ** 2))

    data = COUNTS * units
    result = tj.minimize(loss, (0, 1), (data,), covariance=True)
    np.testing.assert_allclose(result.standard_errors, data.std() / np.sqrt([80, 160]), rtol=1e-6)


def test_least_squares_agrees_with_statsmodels():
    def fit(X, y):
        return tj.least_squares(lambda beta: X @ beta - y, np.zeros(3), covariance=True)

    result, referee = fit(X, COUNTS), sm.OLS(COUNTS, X).fit()
    np.testing.assert_allclose(result.theta, referee.params, rtol=1e-8)
    np.testing.assert_allclose(result.covariance, referee.cov_params(), rtol=1e-8)
    assert f"{referee.conf_int()[2, 0]:.6g}" in result.summary()
    saturated = fit(X[:3], COUNTS[:3])
    assert (
        saturated.success and np.isnan(saturated.covariance).all() and "more residuals" in saturated.message
    )


def test_a_redundant_pair_leaves_the_other_errors():
    doubled = X[:, [0, 1, 2, 2]] * [1, 1, 1, -7]
    counts = tj.minimize(poisson, {"beta": np.zeros(4)}, (doubled, COUNTS), covariance=True)
    line = tj.least_squares(lambda t: doubled @ t["beta"] - COUNTS, {"beta": np.zeros(4)}, covariance=True)
    for result, referee in (counts, sm.Poisson(COUNTS, X).fit(disp=0)), (line, sm.OLS(COUNTS, X).fit()):
        np.testing.assert_allclose(
            result.standard_errors["beta"], [*referee.bse[:2], np.nan, np.nan], rtol=1e-6
        )
        assert result.success and "for beta[2], beta[3]:" in result.message
