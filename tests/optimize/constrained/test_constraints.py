"""Constraints. The truth is a closed form, a published optimum, or a linear programme's."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.optimize
import scipy.special
import statsmodels.api as sm

import taylorjax as tj
from taylorjax import Constraint, Status

SUMS_TO_ONE = Constraint(jnp.sum, 1, 1)


def nearest(x, target):
    return jnp.sum((x - target) ** 2)


def test_hock_and_schittkowskis_problem_71_at_any_scale():
    rng = np.random.default_rng(0)

    def solve(of_loss, first, second, units):
        def loss(y):
            x = y * units
            return of_loss * (x[0] * x[3] * x[:3].sum() + x[2])

        limits = [
            Constraint(lambda y: first * jnp.prod(y * units), lower=25 * first),
            Constraint(lambda y: second * jnp.sum((y * units) ** 2), 40 * second, 40 * second),
        ]
        return tj.minimize(
            loss, np.array([1, 5, 5, 1]) / units, lower=1 / units, upper=5 / units, constraints=limits
        )

    for scales in 10 ** rng.uniform(-12, 12, (12, 7)):
        fit = solve(*scales[:3], scales[3:])
        assert fit.success and fit.violation < 1e-7 * scales[1:3].max()
        np.testing.assert_allclose(fit.theta * scales[3:], [1, 4.7429996, 3.8211500, 1.3794083], rtol=1e-7)
        np.testing.assert_allclose(
            np.array(fit.multipliers) * scales[1:3] / scales[0], [0.55229366, -0.16146857], 1e-6
        )


def test_linear_programmes_also_degenerate_and_unbounded():
    rng, seen = np.random.default_rng(0), set()
    for case in range(45):
        A, b, c = rng.normal(size=(12, 5)), rng.uniform(size=12), rng.normal(size=5)
        c = -A[0] if case % 3 == 1 else c  # a whole face is optimal
        b[: 7 * (case % 3 == 2)] = 0  # more rows meet at the origin than it takes
        truth = scipy.optimize.linprog(c, A, b, bounds=(None, None))
        fit = tj.minimize(
            jnp.dot, rng.normal(size=5), (c,), constraints=Constraint(lambda x, A=A: A @ x, upper=b)
        )
        seen.add(fit.status)
        assert fit.success == truth.success
        if truth.success:
            assert fit.loss == pytest.approx(truth.fun, abs=1e-8) and (fit.multipliers[0] <= 0).all()
            np.testing.assert_allclose(fit.multipliers[0] @ A, c, atol=1e-6)
    assert Status.DIVERGED in seen


def test_a_stationary_point_on_the_sphere_is_left_for_the_least_eigenvalue():
    A = np.random.default_rng(0).normal(size=(4, 4))
    values, vectors = np.linalg.eigh(A + A.T)
    for start in np.zeros(4), *vectors.T, np.full(4, 1e3):
        fit = tj.minimize(lambda x: x @ (A + A.T) @ x, start, constraints=Constraint(lambda x: x @ x, 1, 1))
        assert fit.success
        np.testing.assert_allclose([fit.loss, *fit.multipliers], values[0], rtol=1e-8)


def test_a_loss_that_falls_faster_than_any_penalty_rises():
    fit = tj.minimize(lambda x: -jnp.exp(x**2), 0.1, constraints=Constraint(lambda x: x, -1, 2))
    assert fit.success and fit.theta == pytest.approx(2, rel=1e-8)


@pytest.mark.parametrize("copies", [1, 3])
def test_multinomial_shares_and_their_errors_with_a_constraint_given_again(copies):
    counts = np.array([12, 30, 7, 51])
    limits = [Constraint(lambda p, k=k: 10.0**k * p.sum(), 10.0**k, 10.0**k) for k in range(copies)]
    fit = tj.minimize(
        lambda p: -counts @ jnp.log(p), np.ones(4), lower=0, constraints=limits, covariance=True
    )
    shares = counts / 100
    np.testing.assert_allclose(fit.theta, shares, rtol=1e-8)
    np.testing.assert_allclose(fit.covariance, (np.diag(shares) - np.outer(shares, shares)) / 100, rtol=1e-6)
    assert np.array(fit.multipliers) @ 10.0 ** np.arange(copies) == pytest.approx(-100)
    assert "active constraints held" in fit.message


def test_errors_on_a_curved_constraint_are_those_of_a_parametrisation():
    data = np.array([2.0, 1.0])
    on_circle = tj.minimize(
        nearest, [1, 0], (data,), constraints=Constraint(lambda x: x @ x, upper=1), covariance=True
    )
    variance_of_angle = 1 / (2 * np.linalg.norm(data))
    np.testing.assert_allclose(
        on_circle.standard_errors, np.sqrt(variance_of_angle * np.array([1, 4]) / 5), rtol=1e-7
    )


def test_restricted_least_squares_with_a_fixed_value_and_an_idle_constraint():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(40, 4)), rng.normal(size=40)
    limits = [Constraint(lambda b: b[:3].sum(), 1, 1), Constraint(lambda b: b[0] - b[1], upper=50)]
    fit = tj.least_squares(
        lambda b: X @ b - y,
        [0, 0, 0, 2],
        fixed=[False, False, False, True],
        constraints=limits,
        covariance=True,
    )
    referee = sm.OLS(y - X[:, 2] - 2 * X[:, 3], X[:, :2] - X[:, 2:3]).fit()
    np.testing.assert_allclose(
        [fit.theta[:2], fit.standard_errors[:2]], [referee.params, referee.bse], rtol=1e-7
    )
    assert fit.theta[3] == 2 and fit.multipliers[1] == 0 and fit.degrees_of_freedom == 38


def test_pytrees_and_lists_come_back_in_their_shapes():
    def rows(t):
        return {"sum": t["a"] + t["b"][0], "each": [t["b"][0], t["b"][1]]}

    limit = Constraint(rows, lower={"sum": 2}, upper={"each": [None, -1]})
    fit = tj.minimize(lambda t: t["a"] ** 2 + t["b"] @ t["b"], {"a": 0, "b": [0, 0]}, constraints=limit)
    np.testing.assert_allclose(
        [fit.multipliers[0]["sum"], *fit.multipliers[0]["each"]], [2, 0, -2], atol=1e-7
    )
    plain = tj.minimize(lambda x: x**2, 1, constraints=[])
    assert plain.multipliers == () and plain.violation == 0


def test_constraints_that_contradict_each_other_or_the_bounds():
    for limits, upper in (
        ([Constraint(jnp.sum, 2), Constraint(jnp.sum, upper=1)], None),
        ([SUMS_TO_ONE], 0.25),
    ):
        fit = tj.minimize(nearest, [3, -1], (0.0,), upper=upper, constraints=limits, covariance=True)
        assert fit.status is Status.INFEASIBLE and "Infeasible" in fit.message
        assert 0.49 < fit.violation < 1 and np.isnan([*fit.multipliers, *fit.standard_errors]).all()


def test_a_run_that_is_out_of_steps_shows_the_users_own_loss():
    options = {"constraints": Constraint(lambda x: x @ x, 1, 1), "trace": True, "max_steps": 3}
    fit = tj.minimize(nearest, [5, -4], (np.array([1.0, 2.0]),), **options)
    assert fit.status is Status.MAX_STEPS and len(fit.trace) == 4
    np.testing.assert_allclose(fit.trace.loss, ((fit.trace.theta - np.array([1, 2])) ** 2).sum(1))
    np.testing.assert_allclose(fit.trace.delta[1:], -np.diff(fit.trace.loss))
    assert fit.violation == pytest.approx(abs(fit.theta @ fit.theta - 1))


def projected(target, radius, slope):
    """On the ellipse x² + (slope · y)² ≤ radius², with z kept above a bound that it presses on."""
    limit = Constraint(lambda x: x[0] ** 2 + (slope * x[1]) ** 2, upper=radius**2)
    return tj.minimize(nearest, np.ones(3), (target,), lower=[None, None, radius], constraints=[limit, limit])


def test_lanes_each_get_their_own_verdict_with_and_without_jit():
    def solve(total):
        return tj.minimize(
            nearest, np.zeros(2), (np.array([0.0, 1.0]),), upper=2, constraints=Constraint(jnp.sum, total, 9)
        )

    for run in jax.vmap(solve), jax.jit(jax.vmap(solve)):
        fits = run(np.array([0, 2, 5, 10.0]))
        assert list(fits.status) == [Status.CONVERGED, Status.CONVERGED, Status.INFEASIBLE, Status.BAD_START]
        np.testing.assert_allclose(fits.multipliers[0][:2], [0, 1], atol=1e-7)


def test_derivatives_by_the_data_the_limits_and_the_constraints_own_numbers():
    def outputs(x):
        fit = projected(x[:3], x[3], x[4])
        return jnp.array([*fit.theta, fit.loss, sum(fit.multipliers), *fit.gradient])

    x, jitted = jnp.array([2, 1.5, -1, 0.8, 1.7]), jax.jit(outputs)
    differences = np.array([(jitted(x + step) - jitted(x - step)) / 2e-4 for step in 1e-4 * np.eye(5)]).T
    np.testing.assert_allclose(jax.jacrev(outputs)(x), differences, atol=2e-5)


def test_the_multiplier_is_the_losss_derivative_by_the_limit_also_to_second_order():
    def least(total):
        return tj.minimize(
            lambda x: jnp.sum(jnp.exp(x)), np.zeros(2), constraints=Constraint(jnp.sum, total, total)
        )

    slope = jax.grad(lambda total: least(total).loss)
    found = least(1.0).multipliers[0], slope(1.0), 2 * jax.grad(slope)(1.0)
    np.testing.assert_allclose(found, np.exp(0.5), rtol=1e-7)


def test_new_numbers_compile_nothing(compilations):
    projected(np.array([2, 1.5, -1]), 0.8, 1.7)
    with compilations() as compiled:
        assert projected(np.array([2.1, 1.4, -1]), 0.9, 1.6).success
    assert compiled == []


def test_single_precision():
    target = np.float32([1, -2, 2])
    fit = tj.minimize(
        nearest, np.zeros(3, np.float32), (target,), constraints=Constraint(lambda x: x @ x, upper=1)
    )
    assert fit.success and fit.theta.dtype == np.float32
    np.testing.assert_allclose(fit.theta, target / 3, rtol=2e-5)


def budget(x):
    return x[:2]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (
            {"constraints": [SUMS_TO_ONE, Constraint(budget, [0, 2], 1)]},
            ValueError,
            r"\[1\] \(budget\).*entry 1",
        ),
        ({"constraints": Constraint(budget, np.nan)}, ValueError, r"\[0\] \(budget\)"),
        (
            {"constraints": Constraint(budget, [0, 0, 0])},
            ValueError,
            r"lower limit of constraints\[0\] \(budget\)",
        ),
        ({"constraints": Constraint(budget)}, ValueError, r"\(budget\) has no limit"),
        (
            {"constraints": Constraint(lambda x: x[0] > 1, 1)},
            TypeError,
            r"constraints\[0\] must return float",
        ),
        ({"constraints": Constraint(lambda x: x[3], 1)}, IndexError, r"constraints\[0\]"),
        (
            {"constraints": {"type": "eq", "fun": budget}},
            TypeError,
            r"constraints\[0\] must be tj.Constraint",
        ),
        (
            {"constraints": Constraint(budget, 0), "method": tj.GradientDescent(0.1)},
            ValueError,
            r"honour.*budget",
        ),
        (
            {"constraints": Constraint(budget, 0), "method": tj.Newton(damping=0)},
            ValueError,
            r"honour.*budget",
        ),
        ({"constraints": Constraint(budget, 0), "tol": 0}, ValueError, "tol must be above 0"),
    ],
)
def test_bad_constraints_are_refused_by_name(options, error, message):
    with pytest.raises(error, match=message):
        tj.minimize(nearest, np.ones(3), (0.0,), **options)


def test_a_constraint_that_is_nan_at_the_start_is_named():
    fit = tj.minimize(nearest, [-1, 1], (0.0,), constraints=[SUMS_TO_ONE, Constraint(jnp.log, upper=1)])
    assert fit.status is Status.BAD_START and "constraints[1] (log) is nan" in fit.message


def test_a_norm_may_start_at_zero():
    fit = tj.minimize(
        nearest, [0, 0], (np.array([3.0, 4.0]),), constraints=Constraint(jnp.linalg.norm, upper=1)
    )
    assert fit.success and np.allclose(fit.theta, [0.6, 0.8])


def test_a_small_gap_between_two_dates():
    later = Constraint(lambda t: t[1] - t[0], lower=0.1)
    fit = tj.minimize(nearest, [1.6e9, 1.6e9], (1.6e9,), constraints=later)
    assert fit.success
    np.testing.assert_allclose(fit.theta - 1.6e9, [-0.05, 0.05], rtol=1e-3)


def test_limits_with_thetas_labels_in_another_order_are_refused():
    start = pd.Series([1.0, 2.0], ["a", "b"])
    with pytest.raises(ValueError, match=r"constraints\[0\].*another order"):
        tj.minimize(nearest, start, (0.0,), constraints=Constraint(budget, start[::-1]))


def test_a_sweep_over_a_limit_reports_the_multiplier():
    swept = tj.sweep(
        lambda total: tj.minimize(nearest, [1, 1], (0.0,), constraints=Constraint(jnp.sum, total)),
        total=[-1, 3],
    )
    np.testing.assert_allclose(swept.to_frame()[["multipliers.0", "violation"]], [[0, 0], [3, 0]], atol=1e-7)


def test_constraints_and_kinks_lower_for_cuda_with_no_host_callback():
    def solve(y):
        return tj.minimize(lambda t: jnp.abs(t - y).sum(), np.zeros(3), constraints=SUMS_TO_ONE).theta

    module = jax.export.export(jax.jit(jax.vmap(solve)), platforms=["cuda"])(np.ones((4, 3))).mlir_module()
    assert "stablehlo.while" in module and all(
        call.startswith("cu") for call in re.findall(r"custom_call @(\w+)", module)
    )


def test_a_steep_loss_that_drags_theta_over_the_constraints_hump_is_brought_back():
    hump = tj.Constraint(lambda x: x * jnp.exp(-x / 2), upper=0.5)
    result = tj.minimize(lambda x: -jnp.exp(4 * x), 0.1, upper=4, constraints=hump)
    assert result.success and result.theta == pytest.approx(-2 * scipy.special.lambertw(-0.25).real)
