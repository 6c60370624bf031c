"""What any result offers: tables, intervals, derived quantities and tests."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import statsmodels.api as sm
from scipy import optimize

import taylorjax as tj

rng = np.random.default_rng(0)
X = np.column_stack([np.ones(60), rng.normal(size=(60, 2))])
Y = rng.poisson(np.exp(X @ [1, 0.3, 0.1])).astype(float)
START = {"z": 0, "<b>&": {"slope": [0], "other": 0}}
NAMES = ["z", "<b>&.slope[0]", "<b>&.other"]


def flat(theta):
    return jnp.stack([theta["z"], theta["<b>&"]["slope"][0], theta["<b>&"]["other"]])


def poisson(theta, y=Y):
    return jnp.sum(jnp.exp(X @ flat(theta)) - y * (X @ flat(theta)))


def residuals(theta):
    return X @ flat(theta) - Y


MODELS = [
    (tj.minimize, poisson, sm.Poisson(Y, X).fit(disp=0)),
    (tj.least_squares, residuals, sm.OLS(Y, X).fit()),
]


@pytest.mark.parametrize(("solve", "fn", "referee"), MODELS)
def test_tables_are_statsmodels_in_the_users_order(solve, fn, referee):
    result = solve(fn, START)
    frame, columns = result.to_frame(0.9), (referee.params, referee.bse, referee.tvalues, referee.pvalues)
    assert list(frame.index) == result.names == NAMES and list(result.theta["<b>&"]) == ["slope", "other"]
    np.testing.assert_allclose(frame, np.column_stack([*columns, referee.conf_int(0.1)]), rtol=1e-5)
    np.testing.assert_allclose(list(map(flat, result.intervals(0.9))), referee.conf_int(0.1).T, rtol=1e-6)
    np.testing.assert_allclose(
        result.to_frame(covariance=True).loc[NAMES, NAMES], referee.cov_params(), rtol=1e-6
    )
    traced = solve(fn, START, covariance=True, trace=True, max_steps=50)
    np.testing.assert_allclose(traced.covariance, referee.cov_params(), rtol=1e-6)
    np.testing.assert_allclose(traced.trace.to_frame()[NAMES].iloc[-1], referee.params, rtol=1e-6)
    contrast, truth = (
        result.derived(lambda t: {"sum": flat(t) @ np.array([1, -2, 0])}),
        referee.t_test([1, -2, 0]),
    )
    np.testing.assert_allclose(
        [x["sum"] for x in contrast], [truth.effect.item(), truth.sd.item()], rtol=1e-6
    )


def test_lanes_and_traces():
    def run(y):
        result = tj.least_squares(lambda t: X @ flat(t) - y, START, covariance=True)
        return result, result.intervals()[1]["z"], result.derived(lambda t: t["z"] ** 2).standard_error

    lanes, upper, error = jax.jit(jax.vmap(run))(np.outer(np.arange(1, 201), Y))
    one = MODELS[1][2]
    np.testing.assert_allclose(
        [upper, lanes.intervals()[1]["z"]], [one.conf_int()[0, 1] * np.arange(1, 201)] * 2
    )
    np.testing.assert_allclose(error[0], 2 * one.params[0] * one.bse[0])
    np.testing.assert_allclose(lanes.derived(lambda t: t["z"] ** 2).standard_error, error)
    np.testing.assert_allclose(lanes.to_frame().loc[1].standard_error, 2 * one.bse)
    assert "200 CONVERGED" in repr(lanes) and len(repr(lanes).splitlines()) < 10
    assert f"{200 * one.params[0]:.6g}" in repr(lanes)
    with pytest.raises(ValueError, match="covariance=True"):
        jax.vmap(lambda y: tj.minimize(poisson, START, y))(Y[None]).intervals()


def test_a_notebooks_table_keeps_names_as_text():
    page = tj.minimize(poisson, START, covariance=True)._repr_html_()
    assert "<th>&lt;b&gt;&amp;.other</th>" in page and f"<td>{MODELS[0][2].bse[0]:.6g}</td>" in page


def test_later_changes_to_the_data_do_not_reach_a_result():
    for rows in 10, 20_000:
        x = rng.normal(size=rows)
        error, kept = (x @ x) ** -0.5, x.copy()
        results = [tj.minimize(lambda t, x=x: jnp.sum((t * x - 1) ** 2) / 2, 1)]
        results.append(tj.minimize(lambda t, x: jnp.sum((t * x - 1) ** 2) / 2, 1, x))
        x[1] += 100
        assert tj.minimize(lambda t, x: jnp.sum((t - x) ** 2), 1, x).theta == pytest.approx(
            kept.mean() + 100 / rows
        )
        np.testing.assert_allclose([r.to_frame().standard_error.item() for r in results], error)


def test_results_share_their_data_and_pickle_without_it():
    x = rng.normal(size=123_457)
    results = [tj.minimize(lambda t, x, k=k: jnp.sum((t - k * x) ** 2), 1, x) for k in (1.0, 2.0, 3.0)]
    assert sum(array.shape == x.shape for array in jax.live_arrays()) == 1
    assert len(pickled := pickle.dumps(results[1])) < 10_000
    assert pickle.loads(pickled).theta == pytest.approx(2 * x.mean())


def test_a_derived_error_is_unknown_only_if_it_has_to_be():
    result = tj.minimize(lambda t: jnp.sum((t - np.array([1, -1, 2])) ** 2) / 2, np.ones(3), lower=0)
    np.testing.assert_allclose(
        result.derived(lambda t: [t[0] * t[2], t[0] + t[1]]).standard_error, [5**0.5, np.nan]
    )


def test_likelihood_ratios():
    held = {"<b>&": True}
    for solve, fn, large in MODELS:
        small = type(large.model)(Y, X[:, :1]).fit(disp=0)
        test = tj.likelihood_ratio(solve(fn, START, fixed=held), solve(fn, START))
        p_value = large.f_pvalue if solve is tj.least_squares else large.llr_pvalue
        np.testing.assert_allclose(test, [2 * (large.llf - small.llf), 2, p_value], rtol=1e-6)
    redundant = tj.minimize(lambda t: poisson(t[0] | {"z": t[0]["z"] + t[1]}), (START, 0))
    assert tj.likelihood_ratio(tj.minimize(poisson, START, fixed=held), redundant).df == 2


def test_ratios_that_would_mislead_are_refused():
    def fit(y=Y, **options):
        return tj.fit(lambda t, y: (y - t[0]) ** 2 / 2 + (t[1] - y) ** 4, [1, 1], y, **options)

    small, large = fit(fixed=[True, False]), fit()
    pairs = {
        "more free parameters": (large, small),
        "different numbers": (small, fit(Y[1:])),
        "converged": (small, fit(max_steps=1)),
        "fits worse": (small, fit(3 * Y)),
        "not χ²": (small, fit(covariance="sandwich")),
        "no likelihood": (small, tj.least_squares(residuals, START)),
    }
    for message, pair in pairs.items():
        with pytest.raises(ValueError, match=message):
            tj.likelihood_ratio(*pair)


T = np.linspace(0, 4, 12)
ERRORS = 0.05 + T / 50
DECAY = 3 * np.exp(-T) + ERRORS * rng.normal(size=12)


@pytest.mark.parametrize("sigma", [ERRORS, 0.1, np.outer(ERRORS, ERRORS) * 0.5 ** np.abs(T - T[:, None])])
def test_known_errors_are_curve_fits(sigma):
    fit = tj.least_squares(lambda p: p[0] * jnp.exp(-p[1] * T) - DECAY, [1, 2], sigma=sigma, covariance=True)
    theta, covariance, found, *_ = optimize.curve_fit(
        lambda t, a, k: a * np.exp(-k * t), T, DECAY, [1, 2], sigma, True, full_output=True, ftol=1e-14
    )
    np.testing.assert_allclose(fit.theta, theta, rtol=1e-6)
    np.testing.assert_allclose(fit.covariance, covariance, rtol=1e-5)
    np.testing.assert_allclose(fit.intervals()[1] - fit.theta, 1.959964 * fit.standard_errors, rtol=1e-6)
    assert f"χ² = {found['fvec'] @ found['fvec']:.6g} with 10 degrees of freedom" in fit.summary()


@pytest.mark.parametrize(
    ("sigma", "message"),
    [(ERRORS[1:], "shaped like"), (T, "0.0 for residual 0"), (np.ones((12, 12)), "definite")],
)
def test_bad_errors_are_refused(sigma, message):
    with pytest.raises(ValueError, match=message):
        tj.least_squares(lambda p: p - DECAY, 1, sigma=sigma)


def test_a_covariance_that_is_first_needed_inside_jit():
    result = tj.minimize(lambda t: 2 * (t - 1) ** 2, 0)
    assert jax.jit(lambda k: result.derived(lambda t: k * t).standard_error)(3.0) == pytest.approx(1.5)
    assert result.to_frame().standard_error.item() == pytest.approx(0.5)
