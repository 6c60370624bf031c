"""Timed problems with constraints or kinks, in the form of `minimize_cases`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import taylorjax as tj


def _markets(count, assets):
    """Covariances from three factors and each asset's own noise, and expected returns."""
    rng = np.random.default_rng(0)
    loadings = 0.1 * rng.normal(0.5, 1, size=(count, assets, 3))
    own = rng.uniform(0.1, 0.3, size=(count, assets, 1)) ** 2 * np.eye(assets)
    return loadings @ loadings.mT + own, rng.normal(0.06, 0.03, size=(count, assets))


def _ours(covariance, returns):
    """The long-only portfolio of least variance whose return is at least the upper quartile of the assets'."""
    wanted, even = jnp.quantile(returns, 0.75), jnp.full(len(returns), 1 / len(returns))
    limits = [tj.Constraint(jnp.sum, 1, 1), tj.Constraint(lambda w: w @ returns, lower=wanted)]
    return tj.minimize(lambda w: w @ covariance @ w, even, lower=0, constraints=limits).loss


def _slsqp(covariance, returns):
    """With derivatives by hand, and the loosest tolerance at which the answers are equal."""
    wanted, ones = np.quantile(returns, 0.75), np.ones(len(returns))
    limits = [
        {"type": "eq", "fun": lambda w: w.sum() - 1, "jac": lambda w: ones},
        {"type": "ineq", "fun": lambda w: w @ returns - wanted, "jac": lambda w: returns},
    ]
    return scipy.optimize.minimize(
        lambda w: (w @ (slope := covariance @ w), 2 * slope),
        ones / len(ones),
        jac=True,
        method="SLSQP",
        bounds=scipy.optimize.Bounds(0, np.inf),
        constraints=limits,
        tol=1e-10,
    ).fun


def portfolios(lanes=1000, assets=10):
    markets = _markets(lanes, assets)
    return {
        "taylorjax": functools.partial(jax.jit(jax.vmap(_ours)), *markets),
        "taylorjax, no jit": functools.partial(jax.vmap(_ours), *markets),
        "scipy SLSQP": lambda: list(map(_slsqp, *markets)),
    }


def one_portfolio(assets=10):
    market = [each[0] for each in _markets(1, assets)]
    return {
        "taylorjax": functools.partial(jax.jit(_ours), *market),
        "taylorjax, no jit": functools.partial(_ours, *market),
        "scipy SLSQP": functools.partial(_slsqp, *market),
    }


def quantile_regression(rows=10_000, columns=20, level=0.9):
    import statsmodels.api as sm
    from sklearn.linear_model import QuantileRegressor

    rng = np.random.default_rng(0)
    X = np.column_stack([np.ones(rows), rng.normal(size=(rows, columns - 1))])
    y = X @ rng.normal(size=columns) + (1 + np.abs(X[:, 1])) * rng.standard_t(4, rows)

    def loss(beta, X, y, xp=jnp):
        residuals = y - X @ beta
        return xp.sum(xp.maximum(level * residuals, (level - 1) * residuals))

    simplex = QuantileRegressor(quantile=level, alpha=0, fit_intercept=False, solver="highs-ipm")
    return {
        "taylorjax": lambda: tj.minimize(loss, np.zeros(columns), (X, y)).loss,
        "statsmodels": lambda: loss(sm.QuantReg(y, X).fit(level).params, X, y, np),
        "scikit-learn": lambda: loss(simplex.fit(X, y).coef_, X, y, np),
    }


def logistic_lasso(rows=10_000, columns=50, penalty=0.005):
    from skglm import SparseLogisticRegression

    rng = np.random.default_rng(0)
    X = rng.normal(size=(rows, columns)) + 0.5 * rng.normal(size=(rows, 1))
    y = 1.0 * (rng.logistic(size=rows) < X[:, :10] @ rng.normal(size=10))

    def loss(beta, X, y, xp=jnp):
        return xp.mean(xp.logaddexp(0, score := X @ beta) - y * score) + penalty * xp.abs(beta).sum()

    model = SparseLogisticRegression(alpha=penalty, fit_intercept=False, tol=1e-6)
    return {
        "taylorjax": lambda: tj.minimize(loss, np.zeros(columns), (X, y)).loss,
        "skglm": lambda: loss(model.fit(X, y).coef_[0], X, y, np),
    }
