import importlib
from pathlib import Path

import jax
import numpy as np
import pytest
from scipy import integrate, optimize
from sklearn.linear_model import GammaRegressor, LogisticRegression
from sklearn.metrics import log_loss


@pytest.fixture
def script(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "experiments")
    monkeypatch.chdir(tmp_path)
    return importlib.import_module


def figures():
    return sorted(path.stem for path in Path("figures").glob("*.png"))


def test_the_tour(script, capsys):
    costs = script("tour").main(step_sizes=250, side=8)
    printed = " ".join(capsys.readouterr().out.split())
    assert "1 0.05 0.45 1.81 13.40 -0.55 1.64 3.36" in printed
    assert "converges: 0.1715; 2 / h at the minimum: 0.1715" in printed
    assert min(costs, key=costs.get) == "boosting this loss"
    assert figures() == ["boosting", "paths", "step_sizes", "taylor"]


def test_the_notes_four_ways_agree(script):
    searches, runs = script("lecture_note").main()
    found = [*(search.theta for search in searches), runs["Newton's method"].theta]
    np.testing.assert_allclose(found, (np.sqrt(34) - 4) / 6, atol=0.006)


def test_the_likelihood_fit_and_its_bootstrap(script):
    likelihood = script("likelihood")
    result, errors = likelihood.main(resamples=60)
    X, y = likelihood.read_data()
    referee = GammaRegressor(alpha=0, solver="newton-cholesky", tol=1e-12).fit(X, y)
    np.testing.assert_allclose([result.theta[name] for name in likelihood.FEATURES], referee.coef_, rtol=1e-6)
    np.testing.assert_allclose([errors[name] / result.standard_errors[name] for name in errors], 1, atol=0.35)


@pytest.mark.filterwarnings("ignore:.C. was deprecated")
def test_the_tuned_penalty_is_best_for_scikit_learn_too(script):
    tuned, (X, X_held, y, y_held) = script("tune_penalty").main(features=10)

    def held_out(log_penalty):
        model = LogisticRegression(
            C=np.exp(-log_penalty), fit_intercept=False, solver="newton-cholesky", tol=1e-12
        )
        return log_loss(y_held, model.fit(X, y).predict_proba(X_held))

    below, at, above = (held_out(float(tuned.theta) + shift) for shift in (-0.05, 0, 0.05))
    assert min(below, above) > at == pytest.approx(tuned.loss)


def test_both_kinds_of_boosting_learn_and_differ(script):
    first, second = (
        f.history["validation"][-1] for f in script("gradient_or_newton").main(rounds=30).values()
    )
    assert first != second
    assert max(first, second) < 0.25
    assert figures() == ["gradient_or_newton"]


def test_prediction_intervals_cover_and_follow_the_spread(script):
    coverage, correlation = script("prediction_intervals").main(rows=2000)
    assert coverage == pytest.approx(0.9, abs=0.04)
    assert correlation > 0.9


def test_the_ode_fit_is_scipys(script):
    ode_fit = script("ode_fit")
    fit, counts = ode_fit.main(), ode_fit.simulate()

    def logs(_, birth, predation, death, conversion, *first):
        def slopes(t, n):
            return n * [birth - predation * n[1], conversion * n[0] - death]

        return np.log(
            integrate.solve_ivp(slopes, (0, 20), first, "DOP853", ode_fit.YEARS, rtol=1e-11, atol=1e-11).y.T
        ).ravel()

    theta, covariance = optimize.curve_fit(logs, None, np.log(counts).ravel(), ode_fit.START)
    np.testing.assert_allclose(fit.theta, theta, rtol=1e-4)
    np.testing.assert_allclose(fit.standard_errors, np.sqrt(covariance.diagonal()), rtol=1e-3)


def test_halleys_step_triples_the_digits(script):
    halley = script("halley")
    newton, third = (np.abs(result.trace.theta - halley.MINIMUM) for result in halley.main().values())
    h = 8 + 12 * halley.MINIMUM
    assert newton[3] / newton[2] ** 2 == pytest.approx(12 / (2 * h), rel=0.05)
    assert third[2] / third[1] ** 3 == pytest.approx((12 / (2 * h)) ** 2, rel=0.15)


def test_the_garch_fit_is_slsqps(script):
    garch = script("garch")
    calm, explosive = garch.main()
    returns = garch.simulate(0.05, 0.28, 0.75)
    loss = jax.jit(
        lambda x: garch.negative_log_likelihood(dict(zip(explosive.names, x, strict=True)), returns) / 1e3
    )
    limit = optimize.LinearConstraint([name != "omega" for name in explosive.names], ub=1)
    referee = optimize.minimize(
        loss,
        [0.8 if name == "beta" else 0.1 for name in explosive.names],
        method="SLSQP",
        bounds=[(0.01, 1)] * 3,
        constraints=limit,
        tol=1e-13,
    )
    np.testing.assert_allclose(list(explosive.theta.values()), referee.x, rtol=1e-4)
    assert explosive.multipliers[0] < 0 == calm.multipliers[0]


def test_the_lasso_path_is_scikit_learns(script):
    path, referee = script("lasso_path").main()
    assert path.success.all()
    np.testing.assert_allclose(path.theta, referee, rtol=1e-5, atol=0)
