import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.scipy.stats import binom, multivariate_normal, norm

import taylorjax as tj

# New cases of bovine pleuropneumonia in 15 herds over four periods (Lesnoff et al., 2004), which lme4 ships as cbpp.
CASES = np.array(
    [
        [2, 3, 8, 2, 5, 3, 8, 12, 2, 1, 0, 2, 1, 11, 1],
        [3, 1, 2, 0, 0, 0, 1, 0, 0, 1, 5, 1, 2, 0, 1],
        [4, 1, 0, 2, 0, 0, 3, 0, 0, 0, 3, 0, 0, 0, 1],
        [0, 0, 2, 0, 1, 1, 0, 0, 0, 2, 1, 0, 0, 0, 0],
    ]
).T
SIZES = np.array(
    [
        [14, 22, 22, 10, 18, 17, 16, 34, 9, 22, 25, 10, 21, 19, 19],
        [12, 18, 16, 10, 25, 17, 10, 0, 6, 22, 27, 8, 24, 2, 15],
        [9, 21, 16, 9, 24, 18, 9, 0, 8, 18, 22, 6, 19, 3, 15],
        [5, 0, 20, 6, 4, 20, 5, 0, 6, 22, 22, 5, 23, 2, 15],
    ]
).T


def test_lme4s_cbpp_fit():
    def herd(theta, row):
        def joint(u):
            chance = jax.nn.sigmoid(theta["period"] + theta["sd"] * u)
            return -binom.logpmf(row["cases"], row["size"], chance).sum() - norm.logpdf(u)

        return tj.laplace(joint, 0)

    fit = tj.fit(herd, {"period": np.zeros(4), "sd": 1}, {"cases": CASES, "size": SIZES}, lower={"sd": 0})
    assert fit.success
    np.testing.assert_allclose([-fit.loss, fit.theta["sd"]], [-92.03, 0.642], atol=4e-3)
    first = fit.derived(lambda theta: theta["period"][0])
    np.testing.assert_allclose(first, [-1.398, 0.231], atol=2e-3)


@pytest.mark.parametrize("size", [1, 3, 10, 30])
def test_a_gaussian_integral_is_exact_with_its_derivatives(size):
    random = np.random.default_rng(size)
    Z, y = random.normal(size=(6, size)), random.normal(size=6)

    def joint(u, sd):
        return -norm.logpdf(y, Z @ u, sd[0]).sum() - norm.logpdf(u, 0, sd[1]).sum()

    def found(sd):
        return tj.laplace(joint, np.zeros(size), sd)

    def exact(sd):
        return -multivariate_normal.logpdf(y, 0 * y, sd[0] ** 2 * np.eye(6) + sd[1] ** 2 * Z @ Z.T)

    for derivative in (lambda f: f), jax.hessian:
        sd = jnp.array([0.7, 1.3])
        np.testing.assert_allclose(jax.jit(derivative(found))(sd), derivative(exact)(sd), rtol=1e-9)


def test_stirlings_formula_to_the_third_derivative():
    def found(n):
        return tj.laplace(lambda u: jnp.exp(u["log"]) - n * u["log"], {"log": 0})

    def stirling(n):
        return n - n * jnp.log(n) + jnp.log(n / (2 * np.pi)) / 2

    n = jnp.array([1e-3, 1, 7.5, 1e6])
    for _ in range(4):
        np.testing.assert_allclose(jax.jit(jax.vmap(found))(n), jax.vmap(stirling)(n), rtol=1e-8)
        found, stirling = jax.grad(found), jax.grad(stirling)


def test_no_mode_gives_nan():
    for joint in (lambda u: -(u**2)), (lambda u: u), (lambda u: jnp.exp(-u)):
        assert np.isnan(tj.laplace(joint, 1))
    with pytest.raises(ValueError, match="u0 must be finite"):
        tj.laplace(jnp.square, np.nan)
