"""Profile intervals, against MINOS and closed forms."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from iminuit import Minuit
from jax.scipy.special import gammaln
from scipy import optimize, stats

import taylorjax as tj

CHI2 = stats.chi2.ppf(0.95, 1)


def ends(result, level=0.95):
    return np.array([jax.tree.leaves(end) for end in result.intervals(level, "profile")]).reshape(2, -1).T


def extreme_value(theta, x):
    t = 1 + theta[2] * (x - theta[0]) / theta[1]
    return jnp.log(theta[1]) + (1 + 1 / theta[2]) * jnp.log(t) + t ** (-1 / theta[2])


@pytest.mark.parametrize("seed", range(3))
def test_minos_agrees_where_the_support_moves(seed):
    x = stats.genextreme.rvs(-0.3, 10, 2, size=40, random_state=seed)
    fit = tj.fit(extreme_value, [x.mean(), x.std(), 0.1], x)
    referee = Minuit(
        jax.jit(lambda t: jnp.nan_to_num(extreme_value(t, x).sum(), nan=1e6)), np.array(fit.theta)
    )
    referee.errordef, referee.errors, referee.tol = 0.5, np.array(fit.standard_errors), 1e-4
    margins = [(error.lower, error.upper) for error in referee.migrad().minos(cl=0.95).merrors.values()]
    np.testing.assert_allclose(ends(fit) - fit.theta[:, None], margins, rtol=3e-3)


def test_coverage_is_nominal_where_walds_is_not():
    def gamma(theta, x):
        return -jax.scipy.stats.gamma.logpdf(x, 2.0, scale=theta)

    covered = []
    for x in np.random.default_rng(0).gamma(2.0, 3.0, (600, 3)):
        fit = tj.fit(gamma, 1, x)
        covered.append(
            [low < 3 < high for low, high in (fit.intervals(0.95, m) for m in ("profile", "wald"))]
        )
    profile, wald = np.mean(covered, axis=0)
    assert abs(profile - 0.95) < 0.025 and wald < 0.91


def test_linear_least_squares_gives_the_t_interval():
    x = np.vander(np.arange(6.0), 3)
    for options in {}, {"sigma": 0.3}, {"method": tj.LBFGS()}:
        fit = tj.least_squares(lambda t: x @ t - np.cos(np.arange(6)), np.ones(3), **options)
        np.testing.assert_allclose(fit.intervals(0.9, "profile"), fit.intervals(0.9), rtol=1e-6)


def test_bounds_fixed_values_and_the_edge_of_the_domain():
    def loss(t):
        return jnp.sum((t - np.array([0.5, -1, 7, 1])) ** 2) / 2 + 0 * jnp.sqrt(t[3]) / t[3] ** 0.5

    fit = tj.minimize(loss, [1, 1, 3, 2], lower=[0, 0, None, None], fixed=[False, False, True, False])
    z = CHI2**0.5
    expected = [[0, 0.5 + z], [0, (1 + CHI2) ** 0.5 - 1], [3, 3], [0, 1 + z]]
    np.testing.assert_allclose(ends(fit), expected, atol=1e-4)


def test_constraints():
    counts = np.array([3, 10, 27])
    sums_to_one = tj.Constraint(jnp.sum, 1, 1)
    fit = tj.minimize(lambda p: -counts @ jnp.log(p), np.ones(3) / 3, lower=0, constraints=sums_to_one)
    for count, found in zip(counts, ends(fit), strict=True):
        np.testing.assert_allclose(
            2 * (stats.binom.logpmf(count, 40, count / 40) - stats.binom.logpmf(count, 40, found)),
            CHI2,
            rtol=1e-3,
        )
    disc = tj.minimize(lambda t: t @ t / 2, [0.1, 0.2], constraints=tj.Constraint(lambda t: t @ t, upper=1))
    np.testing.assert_allclose(ends(disc), [[-1, 1]] * 2, atol=1e-4)


def test_ends_are_open_where_the_profile_never_rises():
    def poisson(t):  # no event in one group, and a parameter that does nothing but cancel another
        return 5 * jnp.exp(t[0]) + jnp.exp(t[1] + t[2]) - 4 * (t[1] + t[2])

    found = ends(tj.minimize(poisson, np.zeros(3)))
    np.testing.assert_allclose(
        found, [[-np.inf, np.log(CHI2 / 10)], [-np.inf, np.inf], [-np.inf, np.inf]], 1e-4
    )

    def fading(t):
        return (1 / t - 1) ** 2 / 2

    np.testing.assert_allclose(
        ends(tj.minimize(fading, 2, lower=0.01)), [[1 / (1 + CHI2**0.5), np.inf]], 1e-4
    )


def test_a_kink_has_a_profile_though_no_standard_error():
    x = np.random.default_rng(0).laplace(size=31)
    fit = tj.fit(lambda m, x: jnp.abs(x - m), 0, x)

    def rise(m):
        return 2 * (np.abs(x - m).sum() - float(fit.loss)) - CHI2

    expected = [optimize.brentq(rise, float(fit.theta), far) for far in (-9, 9)]
    np.testing.assert_allclose(ends(fit), [expected], atol=1e-3)


def test_sandwich_errors_widen_the_profile():
    x = 5 * np.random.default_rng(0).normal(size=50)
    fit = tj.fit(lambda m, x: (x - m) ** 2 / 2, 1, x, covariance="sandwich")
    np.testing.assert_allclose(ends(fit), [x.mean() + np.array([-1, 1]) * x.std() * (CHI2 / 50) ** 0.5], 1e-6)


def test_no_interval_from_a_fit_that_is_not_the_minimum():
    def wells(t):
        return (t**2 - 1) ** 2 + t / 2

    with pytest.raises(ValueError, match="lower loss"):
        tj.minimize(wells, 1).intervals(method="profile")
    assert np.isnan(ends(tj.minimize(wells, 5, max_steps=1))).all()
    with pytest.raises(ValueError, match="plain call"):
        jax.vmap(lambda start: tj.minimize(wells, start, covariance=True))(np.ones(2)).intervals(
            method="profile"
        )


def test_noise_far_out_neither_ends_an_interval_nor_shows_a_better_fit():
    def negative_binomial(theta, y):
        size = jnp.exp(theta[0])
        ways = gammaln(y + size) - gammaln(size)
        return -(ways + size * jnp.log(size / (size + theta[1])) + y * jnp.log(theta[1] / (size + theta[1])))

    samples = np.random.default_rng(1).poisson(4, (40, 200))
    excess = samples.var(1) / samples.mean(1) - 1
    # So little that the Poisson limit fits about as well.
    for y in samples[(excess > 0) & (excess < 0.08)]:
        fit = tj.fit(negative_binomial, [0, 1], y)
        (low, high), mean = ends(fit)[0], y.mean()
        found = stats.nbinom.logpmf(y, np.exp(low), 1 / (1 + mean / np.exp(low))) + gammaln(y + 1)
        assert high == np.inf and 2 * (-found.sum() - fit.loss) == pytest.approx(CHI2, rel=1e-3)


def test_a_loss_that_rounds_too_much_is_refused():
    with pytest.raises(ValueError, match="float64"):
        tj.minimize(lambda t: 1e8 + t**2, np.float32(1)).intervals(method="profile")
