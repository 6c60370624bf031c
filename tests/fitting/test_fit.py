"""The loss of one observation, with statsmodels as the referee."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
import statsmodels.api as sm

import taylorjax as tj

rng = np.random.default_rng(0)
FIRM = rng.integers(25, size=300)
X = np.column_stack([np.ones(300), rng.normal(size=(300, 2))])
Y = rng.poisson(np.exp(X @ [0.5, 0.4, -0.3] + 0.5 * rng.normal(size=25)[FIRM]))
COUNTS = rng.integers(4, size=300)
FRAME = pd.DataFrame({"one": 1, "a": X[:, 1], "b": X[:, 2], "y": Y, "firm": [f"firm {i}" for i in FIRM]})
START = np.zeros(3)


def poisson(theta, row):
    x, y = row
    return jnp.exp(x @ theta) - y * (x @ theta) + jax.scipy.special.gammaln(y + 1)


def by_name(theta, row):
    return poisson(theta, (row[["one", "a", "b"]], row.y))


def agree(fit, referee, rtol=1e-7):
    assert np.all(fit.success)
    np.testing.assert_allclose(fit.theta, referee.params, rtol=rtol)
    np.testing.assert_allclose(fit.covariance, referee.cov_params(), rtol=10 * rtol)


def glm(rows=slice(None), weights=None, **options):
    return sm.GLM(Y[rows], X[rows], sm.families.Poisson(), var_weights=weights).fit(tol=1e-13, **options)


def test_errors_and_criteria():
    fit, referee = tj.fit(poisson, START, (X, Y)), glm()
    agree(fit, referee)
    np.testing.assert_allclose([fit.aic, fit.bic], [referee.aic, referee.bic_llf])
    assert "300 observations" in fit.summary() and f"AIC {referee.aic:.8g}" in fit.summary()
    agree(tj.fit(poisson, START, (X, Y), covariance="sandwich"), glm(cov_type="HC0"))
    agree(tj.fit(by_name, START, FRAME, clusters="firm"), glm(cov_type="cluster", cov_kwds={"groups": FIRM}))


def test_whole_weights_are_copies_and_fractions_are_sampling_weights():
    rows = np.repeat(np.arange(300), COUNTS)
    spoilt = np.where(COUNTS[:, None] > 0, X, np.nan)
    fit = tj.fit(poisson, START, (spoilt, Y), COUNTS, covariance="sandwich")
    agree(fit, glm(rows, cov_type="HC0"))
    np.testing.assert_allclose(fit.bic, glm(rows).bic_llf)
    clustered = glm(rows, cov_type="cluster", cov_kwds={"groups": FIRM[rows]})
    agree(tj.fit(poisson, START, (X, Y), COUNTS, FIRM), clustered)
    shares = (1 + COUNTS) / 7
    agree(tj.fit(poisson, START, (X, Y), shares, covariance="sandwich"), glm(weights=shares, cov_type="HC0"))


def test_data_as_people_hold_it():
    polars = pytest.importorskip("polars")
    junk = FRAME.assign(gaps=np.nan, when=pd.Timestamp("2020-01-01"), y=FRAME.y.astype("Int8")).iloc[:, ::-1]
    boxed = FRAME.assign(a=FRAME.a.astype(object))
    tables = (
        junk,
        boxed,
        polars.DataFrame(FRAME.to_dict("list")),
        FRAME.to_dict("list"),
        FRAME.to_dict("records"),
    )
    fits = [tj.fit(by_name, START, table) for table in tables] + [tj.fit(jax.jit(by_name), START, junk)]
    fits.append(tj.fit(lambda t, row: poisson(t, (row[:3], row[3])), START, np.column_stack([X, Y])))
    fits.append(
        tj.fit(lambda t, r: poisson(t, (r["X"], r["y"])), START, {"X": FRAME.iloc[:, :3], "y": FRAME.y})
    )
    for fit in fits:
        agree(fit, glm())


def test_an_index_stays_whole_and_missing_cells_can_be_meant():
    def by_firm(means, row, unit):
        return jnp.where(jnp.isnan(row["y"]), 0, (means[row["firm"]] * unit - row["y"]) ** 2)

    y = np.where(COUNTS > 0, Y, np.nan)
    fit = tj.fit(by_firm, np.ones(25), {"firm": FIRM, "y": y}, args=2)
    np.testing.assert_allclose(2 * fit.theta, pd.Series(y).groupby(FIRM).mean(), atol=1e-12)
    with pytest.raises(IndexError):
        tj.fit(by_firm, np.ones(24), {"firm": FIRM, "y": y}, args=2)


def with_cell(name, value):
    return FRAME.assign(
        **{name: FRAME[name].astype(type(value) if value != value else object).mask(FRAME.index == 7, value)}
    )


@pytest.mark.parametrize(
    ("loss", "data", "options", "message"),
    [
        (by_name, with_cell("b", np.nan), {}, r"\['b'\] is NaN or missing at row 7"),
        (lambda t, r: t @ t + (r.b > 0) * t[0], with_cell("b", np.nan), {}, "at row 7"),
        (poisson, (with_cell("b", np.nan).iloc[:, :3], Y), {}, "at row 7, column 'b'"),
        (by_name, with_cell("a", "oops"), {}, "oops"),
        (by_name, FRAME.drop(columns="a"), {}, "asks for 'a'"),
        (lambda t, row: row.firm * t[0], FRAME, {}, "holds labels"),
        (lambda t, x: (x @ t - Y) ** 2, X, {}, "one number for its one row"),
        (lambda t, _: jnp.sum((X @ t - Y) ** 2), X, {}, "does not use its row"),
        (poisson, (X, Y[1:]), {}, "same number of rows"),
        (poisson, (X[:0], Y[:0]), {}, "no rows"),
        (poisson, (FRAME.iloc[:, :3], FRAME.y[::-1]), {}, "another order"),
        (by_name, FRAME, {"clusters": FRAME.firm[::-1]}, "another order"),
        (by_name, FRAME, {"clusters": "one"}, "one label"),
        (by_name, FRAME, {"clusters": FIRM[1:]}, "299 rows"),
        (by_name, FRAME, {"weights": "w"}, "no such column"),
        (by_name, FRAME, {"weights": -COUNTS}, "not negative"),
        (by_name, FRAME, {"weights": 0 * COUNTS}, "all zero"),
        (by_name, FRAME, {"covariance": "robust"}, "sandwich"),
        (by_name, FRAME, {"batch_size": 10}, "batch_size is for"),
    ],
)
def test_bad_input_is_named(loss, data, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tj.fit(loss, START, data, **options)


def test_under_jit_vmap_and_grad():
    def clustered(weights, firms):
        return tj.fit(poisson, START, (X, Y), weights, firms)

    lanes = jax.jit(jax.vmap(clustered))(
        np.stack([1 + 0 * COUNTS, COUNTS, -COUNTS]), np.stack([FIRM * 3] * 3)
    )
    agree(jax.tree.map(lambda x: x[0], lanes), glm(cov_type="cluster", cov_kwds={"groups": FIRM}))
    np.testing.assert_allclose(lanes.covariance[1], clustered(COUNTS, FIRM).covariance, rtol=1e-7)
    assert lanes.status[2] == tj.Status.BAD_START
    influence, referee = jax.grad(lambda w: tj.fit(poisson, START, (X, Y), w).theta[1])(np.ones(300)), glm()
    np.testing.assert_allclose(influence, referee.resid_response * (X @ referee.cov_params()[1]), atol=1e-9)


def test_constraints_bounds_and_kinks():
    opposite = tj.Constraint(lambda t: t[1] + t[2], 0, 0)
    fit = tj.fit(poisson, START, (X, Y), clusters=FIRM, constraints=[opposite, opposite], upper=5)
    basis = np.array([[1, 0], [0, 1], [0, -1]])
    referee = sm.Poisson(Y, X @ basis).fit(disp=0, cov_type="cluster", cov_kwds={"groups": FIRM})
    np.testing.assert_allclose(fit.theta, basis @ referee.params, rtol=1e-7)
    np.testing.assert_allclose(fit.covariance, basis @ referee.cov_params() @ basis.T, rtol=1e-6)
    np.testing.assert_allclose(fit.aic, referee.aic)

    def pinball(q, x):
        return jnp.where(x > q, 0.3 * (x - q), 0.7 * (q - x))

    quantile = tj.fit(pinball, 0, X[:, 1], COUNTS)
    assert quantile.success
    assert quantile.theta == pytest.approx(
        np.quantile(np.repeat(X[:, 1], COUNTS), 0.3, method="inverted_cdf")
    )


def test_minibatches():
    def run(method, **options):
        return tj.fit(poisson, START, (X, Y), method=method, **options)

    descent, short = tj.GradientDescent(1e-4), {"tol": 0, "max_steps": 3}
    agree(run(descent, batch_size=16), glm())
    np.testing.assert_allclose(
        run(tj.Optax(optax.adam, learning_rate=0.01), batch_size=32).theta, glm().params, 1e-5
    )
    np.testing.assert_allclose(run(descent, batch_size=300, **short).theta, run(descent, **short).theta)
    first, again, other = (run(descent, batch_size=16, seed=seed, **short) for seed in (1, 1, 2))
    assert first.loss == again.loss != other.loss < run(descent, **short).loss


def test_new_data_does_not_compile_and_nothing_is_stale(compilations):
    def loss(mean, x):
        return (mean - factor * x) ** 2

    factor = 2.0
    tj.fit(loss, 1, X[:, 1])
    factor = 3.0
    with compilations() as compiled:
        assert tj.fit(loss, 1, X[:, 2]).theta.item() == pytest.approx(3 * X[:, 2].mean())
    assert compiled == []
