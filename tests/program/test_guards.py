"""Derivatives that exist though plain autodiff gives NaN. The truth is the same loss without the entries at fault."""

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
import pytest
from jax import lax
from jax.experimental.ode import odeint
from jax.scipy.special import xlogy

import taylorjax as tj
from taylorjax.program.derivatives import differentiable
from taylorjax.program.freezing import freeze

DOSE = np.array([0, 0.5, 1, 2, 0, 4, 9])
GAPS = np.where(DOSE == 0, np.nan, DOSE)
with np.errstate(divide="ignore"):
    LOG_DOSE = np.log(DOSE)


def in_a_scan(term):
    return lambda p, x: lax.scan(lambda total, x: (total + term(p, x), None), 0.0, x)[0]


def hill(p, x):
    return 1 / (1 + (x / p[0]) ** p[1])


# Each is a sum over x, whose terms at a dose of zero are constant.
TERMS = {
    "hill": hill,
    "inverted": lambda p, x: p[0] / (1 + (p[0] / x) ** p[1]),
    "log-logistic": lambda p, x: jax.nn.sigmoid(p[1] * (jnp.log(x) - p[0])),
    "probit": lambda p, x: jax.scipy.stats.norm.cdf(p[1] * jnp.log(x / p[0])),
    "weibull": lambda p, x: jnp.exp(-((x * p[0]) ** p[1])),
    "root": lambda p, x: jnp.sqrt(p[0] * x + (p[1] * x) ** 2),
    "arrhenius": lambda p, x: p[0] * jnp.exp(-p[1] / x),
    "dead log": lambda p, x: jnp.where(x > 0, p[0] * jnp.log(p[1] * x), 0),
    "dead quotient": lambda p, x: jnp.where(x == 0, 1, jnp.sin(p[0] * x) / (p[1] * x)),
    "dead root": lambda p, x: jnp.where(x > 0.1, jnp.sqrt(x - p[0] / 10) * p[1], 0),
    "xlogy": lambda p, x: xlogy(x * p[0], x * p[1]),
    "modulus": lambda p, x: jnp.abs(x * (p[0] + 1j * p[1])),
    "jitted": jax.jit(hill),
    "scan": in_a_scan(hill),
    "cond": lambda p, x: lax.cond(p[0] > 0, hill, lambda p, x: p[0] * x, p, x),
}
P = jnp.array([1.3, 0.7])


def derivatives(fn):
    function = differentiable(freeze(fn, P))
    return jax.jit(lambda f: (jax.grad(f)(P), jax.jacfwd(f)(P), jax.hessian(f)(P)))(function)


def assert_derivatives(fn, clean):
    for found, truth in zip(derivatives(fn), (jax.grad, jax.grad, jax.hessian), strict=True):
        np.testing.assert_allclose(found, jax.jit(truth(clean))(P), rtol=1e-10, atol=1e-13, equal_nan=False)


@pytest.mark.parametrize("name", TERMS)
def test_a_dose_of_zero(name):
    def loss(x):
        return lambda p: jnp.sum(TERMS[name](p, jnp.asarray(x)))

    assert name == "modulus" or not np.isfinite(jax.jit(jax.hessian(loss(DOSE)))(P)).all()
    assert_derivatives(loss(DOSE), loss(DOSE[DOSE > 0]))


def test_gaps_and_infinities_in_the_data():
    def masked(y):
        return lambda p: jnp.sum(jnp.where(np.isnan(y), 0, ((y - p[0]) / p[1]) ** 2))

    def logistic(x):
        return lambda p: jnp.sum(jnp.tanh(p[1] * (x - p[0])))

    assert_derivatives(masked(GAPS), masked(DOSE[DOSE > 0]))
    assert_derivatives(logistic(LOG_DOSE), logistic(LOG_DOSE[DOSE > 0]))


def test_the_diagonal_of_distances():
    def distances(p):
        points = jnp.stack([DOSE[1:4] * p[0], DOSE[1:4] ** p[1]], axis=1)
        return points[:, None] - points

    i, j = np.triu_indices(3, 1)
    assert_derivatives(
        lambda p: jnp.linalg.norm(distances(p), axis=2).sum(),
        lambda p: 2 * jnp.linalg.norm(distances(p)[i, j], axis=1).sum(),
    )


@pytest.mark.parametrize(
    "fn",
    [
        lambda p: jnp.sqrt(p[0] - 1.3) ** 2,
        lambda p: jnp.exp(xlogy(p[1] / 0.7, p[0] - 1.3)),
        lambda p: jnp.exp(jnp.log(p[0] - 1.3) + p[1]),
        lambda p: jnp.sqrt(p[0] - 1.3),
    ],
)
def test_a_point_that_is_singular_by_chance_gets_no_made_up_derivative(fn):
    assert not any(np.isfinite(found).all() for found in derivatives(fn))


def test_fits_plainly_under_vmap_and_by_boosting():
    def fit(y):
        return tj.least_squares(lambda p, x: hill(p, x) - y, [1, 1], (DOSE,), covariance=True)

    y = hill(P, DOSE)
    for result in fit(y), jax.vmap(fit)(y[None]):
        assert (
            np.all(result.success) and np.allclose(result.theta, P) and np.isfinite(result.covariance).all()
        )

    def deviance(y, F):
        return jnp.where(y > 0, y * jnp.log(y / jnp.exp(F)), 0) - y + jnp.exp(F)

    forest = tj.boost(deviance, np.arange(8) // 4, [0, 0, 1, 3, 0, 4, 8, 4], rounds=200, max_depth=1)
    np.testing.assert_allclose(np.exp(forest.predict([0, 1])), [1, 4], rtol=1e-4)


def test_a_dose_of_zero_in_a_while_loop():
    def residuals(p):
        def add_half(carry):
            return carry[0] + 1, carry[1] + hill(p, DOSE) / 2

        return lax.while_loop(lambda carry: carry[0] < 2, add_half, (0, 0 * DOSE))[1] - hill(P, DOSE)

    fit = tj.least_squares(residuals, [1, 0.5])
    assert fit.success
    np.testing.assert_allclose(fit.theta, P, rtol=1e-7)


def by_diffrax(adjoint):
    def solve(field, start):
        term, steps = diffrax.ODETerm(lambda t, u, _: field(u)), diffrax.PIDController(1e-10, 1e-10)
        options = {"adjoint": adjoint, "stepsize_controller": steps, "throw": False}
        return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0, 1, 0.1, start, **options).ys[-1]

    return solve


SOLVERS = {
    "odeint": lambda field, start: odeint(lambda u, t: field(u), start, np.arange(2.0), rtol=1e-10)[-1],
    "forward": by_diffrax(diffrax.ForwardMode()),
    "adjoint": by_diffrax(diffrax.RecursiveCheckpointAdjoint()),
}


@pytest.mark.parametrize(
    ("solver", "term"), [("odeint", "hill"), ("forward", "dead log"), ("adjoint", "weibull")]
)
def test_a_dose_of_zero_inside_an_ode_solver(solver, term):
    rate = TERMS[term]
    y = np.exp(-rate(P, DOSE)) + 0.002 * np.cos(np.arange(7))
    truth = tj.least_squares(lambda p: jnp.exp(-rate(p, DOSE)) - y, [1, 0.5], covariance=True)
    fit = tj.least_squares(
        lambda p: SOLVERS[solver](lambda u: -rate(p, DOSE) * u, jnp.ones(7)) - y, [1, 0.5], covariance=True
    )
    assert truth.success and fit.success
    np.testing.assert_allclose(
        [fit.theta, fit.standard_errors], [truth.theta, truth.standard_errors], rtol=1e-4
    )


def test_a_hessian_that_is_nan_is_no_sign_of_a_limit():
    @jax.custom_jvp
    def square(x):
        return x**2

    square.defjvps(lambda tangent, _, x: tangent * (2 * x + jnp.sqrt(0 * x)))
    fit = tj.minimize(lambda t: jnp.sum(square(t - P)), [1, 1], method=tj.LBFGS())
    assert fit.status is tj.Status.STALLED and np.allclose(fit.theta, P)


def by_root_find(share):
    solver = optimistix.Newton(1e-12, 1e-12)
    return optimistix.root_find(lambda x, _: x**3 + x - share(), solver, jnp.ones(7), throw=False).value


def by_linear_solve(share):
    operator = lineax.FunctionLinearOperator(lambda x: (1 + share()) * x, jax.ShapeDtypeStruct((7,), float))
    return lineax.linear_solve(operator, jnp.ones(7), throw=False).value


def cardano(share):
    return 2 / 3**0.5 * jnp.sinh(jnp.arcsinh(1.5 * 3**0.5 * share) / 3)


@pytest.mark.parametrize(
    ("solve", "formula"), [(by_root_find, cardano), (by_linear_solve, lambda s: 1 / (1 + s))]
)
def test_a_dose_of_zero_inside_an_equation_solver(solve, formula):
    def fitted(model, y):
        fit = tj.least_squares(lambda p: model(p) - y, [1, 0.5], covariance=True)
        return fit.theta[0], fit.standard_errors

    y = formula(hill(P, DOSE)) + 0.002 * np.cos(np.arange(7))
    found, truth = (
        jax.value_and_grad(fitted, 1, has_aux=True)(model, y)
        for model in (lambda p: solve(lambda: hill(p, DOSE)), lambda p: formula(hill(p, DOSE)))
    )
    np.testing.assert_allclose(
        np.hstack(jax.tree.leaves(found)), np.hstack(jax.tree.leaves(truth)), 1e-5, 1e-9
    )
