"""Blocks, samples and shards change the work, and not the answer."""

import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm

import taylorjax as tj
from taylorjax.program import derivatives

ROWS = 90_001
rng = np.random.default_rng(1)
X = np.column_stack([np.ones(ROWS), rng.normal(size=(ROWS, 4))])
Y = 1.0 * (rng.logistic(size=ROWS) < X @ [-1, 1, 0.5, 0, -2])


def logistic(theta, row):
    return jnp.logaddexp(0, row[0] @ theta) - row[1] * (row[0] @ theta)


def check(X, y, start=0.0, groups=None, **options):
    fit = tj.fit(logistic, np.zeros(5) + start, (X, y), clusters=groups, **options)
    robust = {} if groups is None else {"cov_type": "cluster", "cov_kwds": {"groups": groups}}
    referee = sm.Logit(y, X).fit(disp=0, tol=1e-12, **robust)
    assert fit.success
    np.testing.assert_allclose(fit.theta, referee.params, rtol=1e-7)
    np.testing.assert_allclose([*fit.standard_errors, fit.loss], [*referee.bse, -referee.llf], rtol=1e-6)
    return fit


def test_the_sample_takes_the_first_steps():
    fit = check(X, Y, trace=True, max_steps=30)
    assert fit.trace.delta[2] < 1e-2 * fit.trace.delta[1]
    assert check(X, Y, fit.theta).steps <= 1
    check(X, Y, groups=np.arange(ROWS) // 7)
    check(X, Y, method=tj.NewtonCG())


@pytest.mark.parametrize("kind", ["sorted", "periodic", "rare", "seen once", "far"])
def test_the_sample_cannot_mislead(kind):
    x, y, order = X.copy(), Y.copy(), np.lexsort([X[:, 1], Y])
    if kind == "sorted":
        x, y = x[order], y[order]
    elif kind == "periodic":
        x[:, 3] = np.arange(ROWS) % 10 == 3
    elif kind != "far":
        x[:, 3] = np.isin(np.arange(ROWS), rng.choice(ROWS, 6 if kind == "rare" else 25, replace=False))
        y[x[:, 3] == 1] = np.arange(x[:, 3].sum()) % 2
    check(x, y, 30.0 * (kind == "far"))


def test_bounds_constraints_and_derivatives_in_blocks():
    def whole(theta, x):
        return jax.vmap(logistic, (None, 0))(theta, (x, Y)).sum()

    options = {"upper": 0.8, "constraints": tj.Constraint(lambda t: t @ t, upper=4)}
    for given in {"upper": 0.8}, options:
        fit, referee = (
            tj.fit(logistic, np.zeros(5), (X, Y), **given),
            tj.minimize(whole, np.zeros(5), X, **given),
        )
        assert fit.success and referee.success
        np.testing.assert_allclose(fit.theta, referee.theta, rtol=1e-6)
    theta, slope = jax.value_and_grad(lambda c: tj.fit(logistic, np.zeros(5), (c * X, Y)).theta[1])(1.0)
    assert slope == pytest.approx(-theta)


def test_memory_does_not_grow_with_the_rows():
    def scratch(run, rows):
        shapes = jax.ShapeDtypeStruct((rows, 30), float), jax.ShapeDtypeStruct((rows,), float)
        return jax.jit(run).lower(*shapes).compile().memory_analysis().temp_size_in_bytes

    def fit(x, y):
        return tj.fit(logistic, np.zeros(30), (x, y), covariance="sandwich").covariance

    rows = 20_000_000
    assert scratch(fit, rows) < 0.25 * rows * 31 * 8

    def least_squares(x, y):
        return tj.least_squares(
            lambda t: jnp.exp(t[x[:, 0].astype(int)]) - y, np.zeros(1000), covariance=True
        )

    assert scratch(least_squares, 3_000_000) < 0.05 * 3_000_000 * 1000 * 8


def test_least_squares_without_its_jacobian(monkeypatch):
    monkeypatch.setattr(derivatives, "ENTRIES_AT_ONCE", 2 * 777)
    x, y = X[:777], Y[:777]
    fit, referee = tj.least_squares(lambda t: x @ t - y, np.zeros(5), covariance=True), sm.OLS(y, x).fit()
    np.testing.assert_allclose(fit.theta, referee.params, rtol=1e-8)
    np.testing.assert_allclose(fit.covariance, referee.cov_params(), rtol=1e-8)


FIT = """
    import jax, jax.numpy as jnp, numpy as np, taylorjax as tj
    rng = np.random.default_rng(0)
    x, firm, weights = rng.normal(size=(200_003, 3)), rng.integers(50, size=200_003), rng.integers(3, size=200_003)
    y = x @ [1, 2, 3] + rng.normal(size=50)[firm]
    def fit(rows, **options):
        loss = lambda t, row: jnp.log(jnp.cosh(row[0] @ t - row[1]))
        result = tj.fit(loss, np.zeros(3), (x[rows], y[rows]), weights[rows], firm[rows], **options)
        return np.hstack([result.status, result.theta, result.standard_errors, result.bic])
"""


def test_two_devices(run_script):
    source = """
    for rows in slice(None), slice(101):
        np.testing.assert_allclose(fit(rows, devices=2), one := fit(rows), rtol=1e-7)
        print(one[0])
    """
    assert run_script(FIT + source, JAX_NUM_CPU_DEVICES="2").split() == ["0.0"] * 2


def test_two_hosts(run_script):
    source = """
    rows = np.argsort(firm)[:80_000] if rank == 0 else np.argsort(firm)[80_000:]
    np.testing.assert_allclose(fit(rows), alone := fit(slice(None), devices=jax.local_devices()), rtol=1e-7)
    x[0, 0], weights[0] = np.nan, 1
    try:
        fit(slice(rank, 10))
    except ValueError as error:
        print(alone[0], "at row 0" in str(error))
    """
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def host(rank):
        join = f"""
    import jax
    jax.distributed.initialize({address!r}, 2, rank := {rank}, coordinator_bind_address={address!r})"""
        return run_script(join + FIT + source).split()[-2:]

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(host, range(2))) == [["0.0", "True"]] * 2


def test_single_precision_with_coefficients_near_zero(run_script):
    source = """
        import jax.numpy as jnp, numpy as np, taylorjax as tj
        for seed in range(5):
            rng = np.random.default_rng(seed)
            x = rng.normal(size=(200_000, 8))
            data = x, x[:, 0] > rng.logistic(size=len(x))
            loss = lambda t, row: jnp.logaddexp(0, row[0] @ t) - row[1] * (row[0] @ t)
            print(tj.fit(loss, np.zeros(8), data, covariance=False, max_steps=20).status)
    """
    assert run_script(source, JAX_ENABLE_X64="0").split() == ["CONVERGED"] * 5
