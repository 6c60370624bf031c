"""Whatever JAX can differentiate once is fitted, with standard errors. The truth is the same model in closed form."""

import functools

import diffrax
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
import pytest
import scipy.optimize
from jax import lax
from jax.experimental.ode import odeint
from scipy import special, stats

import taylorjax as tj

T = np.linspace(0.5, 8, 12)
Y = 9 / (1 + 8 * np.exp(-0.8 * T)) + 0.05 * np.cos(5 * T)


def closed_form(p, xp=jnp):
    return p[0] / (1 + (p[0] - 1) * xp.exp(-p[1] * T))


def growth(t, size, p):
    return p[1] * size * (1 - size / p[0])


def by_odeint(p):
    return odeint(lambda size, t, p: growth(t, size, p), 1.0, np.append(0, T), p, rtol=1e-10, atol=1e-10)[1:]


def by_diffrax(p, adjoint):
    options = {"saveat": diffrax.SaveAt(ts=T), "stepsize_controller": diffrax.PIDController(1e-10, 1e-10)}
    return diffrax.diffeqsolve(
        diffrax.ODETerm(growth), diffrax.Tsit5(), 0, 8, 0.1, 1.0, p, adjoint=adjoint, **options
    ).ys


def by_lineax(p):
    return lineax.linear_solve(lineax.MatrixLinearOperator(jnp.diag(1 / closed_form(p))), jnp.ones(12)).value


def by_optimistix(p):
    solver = optimistix.Newton(1e-12, 1e-12)
    return optimistix.root_find(
        lambda x, c: x**3 + x - c**3 - c, solver, jnp.full(12, 5.0), closed_form(p)
    ).value


def by_while_loop(p):
    c = closed_form(p)
    return lax.while_loop(
        lambda x: jnp.abs(x * x - c * c).max() > 1e-12, lambda x: (x + c * c / x) / 2, jnp.full(12, 50.0)
    )


@jax.custom_vjp
def outside_exp(x):
    return jax.pure_callback(np.exp, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


outside_exp.defvjp(
    lambda x: (outside_exp(x), x), lambda x, c: (jax.pure_callback(lambda x, c: np.exp(x) * c, c, x, c),)
)


@jax.custom_vjp
def plain_exp(x):
    return jnp.exp(x)


plain_exp.defvjp(lambda x: (jnp.exp(x), x), lambda x, cotangent: (jnp.exp(x) * cotangent,))


def through(exp):
    return lambda p: p[0] / (1 + (p[0] - 1) * exp(-p[1] * T))


MODELS = {
    "odeint": (by_odeint, True),
    "diffrax, reverse": (functools.partial(by_diffrax, adjoint=diffrax.RecursiveCheckpointAdjoint()), False),
    "diffrax, forward": (functools.partial(by_diffrax, adjoint=diffrax.ForwardMode()), True),
    "lineax": (by_lineax, True),
    "optimistix": (by_optimistix, True),
    "while_loop": (by_while_loop, True),
    "custom_vjp": (through(plain_exp), True),
    "callbacks": (through(outside_exp), False),
}


@pytest.mark.parametrize("name", MODELS)
def test_least_squares_and_a_second_call_that_does_not_compile(name, compilations):
    model, exact = MODELS[name]
    expected, covariance = scipy.optimize.curve_fit(
        lambda _, *p: closed_form(p, np), T, Y, [7, 1], xtol=1e-14
    )

    def fit(y):
        return tj.least_squares(lambda p, y: model(p) - y, [7, 1], (y,), covariance=True)

    with compilations() as first:
        fit(Y + 0.01)
    with compilations() as second:
        result = fit(Y)
    assert first and second == []
    assert result.success and result.exact_hessian == exact != ("differences" in result.message)
    np.testing.assert_allclose(result.theta, expected, rtol=1e-6)
    np.testing.assert_allclose(result.covariance, covariance, rtol=1e-4)


@pytest.mark.parametrize("name", ["while_loop", "custom_vjp", "callbacks"])
def test_hessians_and_derivatives_of_the_solution(name):
    def fit(model, shift):
        return tj.minimize(lambda p: jnp.sum((model(p) - Y - shift) ** 2), [7, 1], lower=0, covariance=True)

    found, expected = (fit(model, 0.0).covariance for model in (MODELS[name][0], closed_form))
    np.testing.assert_allclose(found, expected, rtol=1e-6)
    found, expected = (
        jax.grad(lambda s, m=m: fit(m, s).theta[1])(0.0) for m in (MODELS[name][0], closed_form)
    )
    np.testing.assert_allclose(found, expected, rtol=1e-6)


@pytest.mark.parametrize("method", [tj.Newton(), tj.NewtonCG(), tj.LBFGS()])
def test_a_special_function_with_one_derivative(method):
    edges, counts = np.array([0, 1, 2, 3, 5, 8, 40.0]), np.array([9, 24, 25, 29, 11, 2])

    def loss(t, xp=jnp, cdf=jax.scipy.special.gammainc):
        return -counts @ xp.log(xp.diff(cdf(t[0], edges[1:] * t[1]), prepend=0))

    expected = scipy.optimize.minimize(loss, [1, 1], (np, special.gammainc), "Nelder-Mead", tol=1e-12).x
    result = tj.minimize(loss, [1, 1], method=method, lower=0)
    assert result.success and not result.exact_hessian
    np.testing.assert_allclose(result.theta, expected, rtol=1e-6)


@pytest.mark.parametrize(("centre", "width"), [(0, 1), (1e-11, 1), (2e-9, 1e-9), (2024.5, 0.01), (3e8, 1e8)])
def test_differences_find_their_own_step(centre, width):
    def loss(x):
        z = (x - centre) / width
        return outside_exp(z) - z

    result = tj.minimize(loss, centre + width / 2, covariance=True)
    assert result.success and result.standard_errors == pytest.approx(width, rel=1e-4)


def test_differences_stay_within_the_bounds():
    seen = []

    @jax.custom_vjp
    def watched(x):
        return jax.pure_callback(lambda x: seen.append(np.array(x)) or x, x, x)

    watched.defvjp(lambda x: (watched(x), None), lambda _, c: (jax.pure_callback(lambda c: c, c, c),))
    result = tj.minimize(lambda x: jnp.sum(jnp.cosh(watched(x) - 3)), [1, 1], lower=1, upper=[2, 3.00001])
    assert result.success and not result.exact_hessian
    assert np.min(seen) >= 1 and (np.max(seen, 0) <= [2, 3.00001]).all()


@pytest.mark.parametrize(
    "exp",
    [
        plain_exp,
        lambda F: lax.while_loop(lambda s: s[1] < 2, lambda s: (s[0] * jnp.exp(F / 2), s[1] + 1), (1.0, 0))[
            0
        ],
    ],
)
def test_boosting_takes_the_same_losses(exp):
    def poisson(y, F):
        return exp(F) - y * F

    y, F = np.repeat([2.0, 7.0], 50), np.linspace(-1, 1, 100)
    np.testing.assert_allclose(tj.row_derivatives(poisson, y, F), [np.exp(F) - y, np.exp(F)])
    np.testing.assert_allclose(
        np.exp(tj.boost(poisson, y, y, rounds=150, max_depth=1).predict([2, 7])), [2, 7], 1e-4
    )


def test_boosting_a_shape_that_has_one_derivative():
    def loss(y, F):  # the time is known only to lie in a unit interval
        cdf = functools.partial(jax.scipy.special.gammainc, jnp.exp(F))
        return -jnp.log(cdf(y + 1.001) - cdf(y + 0.001))

    def referee(y, F):
        return -np.log(stats.gamma.cdf(y + 1.001, np.exp(F)) - stats.gamma.cdf(y + 0.001, np.exp(F)))

    y, F = np.arange(5.0), np.array([0, 0.5, 1, -0.3, 2])
    h = (referee(y, F + 1e-4) - 2 * referee(y, F) + referee(y, F - 1e-4)) / 1e-8
    np.testing.assert_allclose(tj.row_derivatives(loss, y, F)[1], h, rtol=1e-4)
    group = np.arange(2000) % 2
    times = np.floor(np.random.default_rng(0).gamma(2 + 4 * group))
    np.testing.assert_allclose(
        np.exp(tj.boost(loss, group, times, rounds=60, max_depth=1).predict([0, 1])), [2, 6], 0.05
    )


def test_searches_ask_for_no_derivative():
    def loss(x):
        return jax.pure_callback(lambda x: (x - 0.25) ** 2, x, x, vmap_method="broadcast_all")

    assert tj.grid_search(loss, 0, 1).theta == tj.sweep(loss, x=[0, 0.25, 1]).best.x == 0.25
    with pytest.raises(ValueError, match="neither in reverse nor in forward mode"):
        tj.minimize(loss, 0)


def test_complex_residuals_count_both_parts():
    w = np.linspace(0.1, 3, 15)
    z = 2 / (1 + 0.5j * w) + 0.01 * np.exp(7j * w)

    def residuals(p):
        return p[0] / (1 + 1j * w * p[1]) - z

    referee = scipy.optimize.least_squares(lambda p: residuals(p).view(float), [1, 1], xtol=1e-14, ftol=1e-14)
    result = tj.least_squares(residuals, [1, 1], covariance=True)
    assert result.success and result.degrees_of_freedom == 28
    np.testing.assert_allclose(result.theta, referee.x, rtol=1e-7)


def test_jaxs_newer_custom_vjp(run_script):
    source = """
        import taylorjax as tj, jax, jax.numpy as jnp, numpy as np
        from jax.experimental.ode import odeint
        compiled = []
        jax.monitoring.register_event_duration_secs_listener(lambda event, _, **k: compiled.append(event))
        def rule(a):
            fn = jax.custom_vjp(lambda x: x**2)
            fn.defvjp(lambda x: (x**2, x), lambda x, c: (a * x * c,))
            return fn
        print(*(tj.minimize(rule(a), 1.0, tol=0, max_steps=0).gradient for a in (3, 4)), tj.expand(rule(2), 1.0)(1.0))
        def fit():
            return tj.least_squares(lambda k: odeint(lambda s, t: -k * s, 1.0, np.arange(3.0)) - 0.5 ** np.arange(3), 1)
        fit(), compiled.clear()
        print(fit().theta, sum(event.endswith("backend_compile_duration") for event in compiled))
        rate = lambda p: 1 / (1 + (np.array([0, 1, 2, 4.0]) / p[0]) ** p[1])
        decay = lambda p: odeint(lambda s, t: -rate(p) * s, jnp.ones(4), np.arange(2.0), rtol=1e-10)[1]
        print(*tj.least_squares(lambda p: decay(p) - jnp.exp(-rate([2, 0.7])), [1, 0.5]).theta)
    """
    printed = np.array(run_script(source, JAX_CUSTOM_VJP3="1").split(), float)
    np.testing.assert_allclose(printed, [3, 4, 4, np.log(2), 0, 2, 0.7], rtol=1e-6)


def test_a_solver_with_a_loose_tolerance():
    def residuals(p, y):
        return (
            odeint(lambda size, t, p: growth(t, size, p), 1.0, np.append(0, T), p, rtol=1e-4, atol=1e-4)[1:]
            - y
        )

    for y in Y + np.random.default_rng(0).normal(0, 0.3, (8, 12)):
        expected = scipy.optimize.curve_fit(lambda _, *p: closed_form(p, np), T, y, [7, 1])[0]
        result = tj.least_squares(residuals, [7, 1], (y,))
        assert result.success and result.steps < 20
        np.testing.assert_allclose(result.theta, expected, rtol=2e-3)


def test_a_mutable_array():
    def loss(x):
        total = jax.new_ref(jnp.zeros(()))
        total[...] += jnp.exp(x) - 2 * x
        return total[...]

    result = tj.minimize(loss, 0, covariance=True)
    np.testing.assert_allclose([result.theta, result.covariance], [np.log(2), 0.5])


def test_products_with_parts_of_theta_have_the_hessian_of_autodiff():
    rng = np.random.default_rng(0)
    A, B, C = rng.normal(size=(7, 4)), rng.normal(size=(5, 7)), rng.normal(size=(7, 3, 11)).astype(np.float32)

    def loss(t):
        scores = A @ t[2:6] + t[6:] @ B + (C @ t).sum(1) + t[::2] @ B[np.arange(6) % 5] + t[:4] @ t[4:8]
        return jnp.sum(jnp.sin(scores + A[:, :2] @ t[:4].reshape(2, 2) @ t[9:]))

    theta = rng.normal(size=11)
    found = tj.minimize(loss, theta, trace=True, max_steps=0).trace.hessian[0]
    np.testing.assert_allclose(found, jax.hessian(loss)(theta), rtol=1e-10)
