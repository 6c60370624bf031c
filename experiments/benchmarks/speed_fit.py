"""`fit` on large GLMs, profile intervals and mixed models, from NumPy arrays and at equal answers.

    python experiments/benchmarks/speed_fit.py [--parts glm profile mixed] [--seed 0]

Each solver runs at the loosest tolerance that gives every coefficient to within a millionth of the largest.
"""

import argparse
import functools
import time
import warnings

import jax
import jax.numpy as jnp
import numpy as np
from glum import GeneralizedLinearRegressor
from iminuit import Minuit
from sklearn.linear_model import LogisticRegression, PoissonRegressor

import taylorjax as tj

ACCURACY = 1e-6
TOLERANCES = 10.0 ** -np.arange(4, 13)
REPEATS = 5


def timed(call):
    time.sleep(0.2)  # so that the last caller's threads have stopped spinning
    began = time.perf_counter()
    answer = np.asarray(call())
    return time.perf_counter() - began, answer


def race(title, ours, peers):
    """Prints the median of interleaved runs. No result is kept, so each of ours copies the data anew."""
    first = {name: timed(call)[0] for name, call in ours.items()}
    runs = [{name: timed(call)[0] for name, call in (ours | peers).items()} for _ in range(REPEATS)]
    medians = {name: np.median([run[name] for run in runs]) for name in runs[0]}
    print(title)
    for name, seconds in medians.items():
        ratio = f"{min(map(medians.get, peers)) / seconds:.1f}×, " if peers else ""
        remark = f"({ratio}first {first[name]:.2f} s)" if name in ours else ""
        print(f"  {name:32}{1e3 * seconds:8.1f} ms", remark, flush=True)
    return medians


def logistic(theta, row):
    score = row[0] @ theta
    return jnp.logaddexp(0, score) - row[1] * score


def poisson(theta, row):
    score = row[0] @ theta
    return jnp.exp(score) - row[1] * score


def simulate(loss, rows, columns, rng, rare=False):
    """An intercept, and columns with five common factors that are correlated by about a half."""
    X = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 5)) @ rng.uniform(0, 0.8, (5, columns))
    X[:, 0] = 1
    if rare:
        X[:, 1] = np.arange(rows) % (rows // 12) == 0
    score = X @ rng.normal(size=columns)
    score = (score - score.mean()) / score.std()
    return X, 1.0 * (score > rng.logistic(size=rows) if loss is logistic else rng.poisson(np.exp(score / 2)))


def glm(loss, X, y):
    def ours(**options):
        return tj.fit(loss, np.zeros(X.shape[1]), (X, y), **options).theta

    def scikit_learn(solver, tol):
        model = functools.partial(LogisticRegression, C=np.inf)
        model = model if loss is logistic else functools.partial(PoissonRegressor, alpha=0)
        return model(solver=solver, tol=tol, fit_intercept=False, max_iter=1000).fit(X, y).coef_.ravel()

    def glum(tol):
        family = "binomial" if loss is logistic else "poisson"
        return (
            GeneralizedLinearRegressor(family=family, fit_intercept=False, gradient_tol=tol).fit(X, y).coef_
        )

    truth = scikit_learn("newton-cholesky", 1e-12)

    def is_right(theta):
        return np.abs(theta - truth).max() <= ACCURACY * np.abs(truth).max()

    solvers = {
        f"scikit-learn, {name}": functools.partial(scikit_learn, name)
        for name in ("newton-cholesky", "lbfgs")
    }
    peers = {}
    for name, solve in (solvers | {"glum": glum}).items():
        last = None
        for tol in TOLERANCES:
            if is_right(theta := solve(tol)):
                peers[name] = functools.partial(solve, tol)
            if name in peers or (name.endswith("lbfgs") and np.array_equal(theta, last)):
                break
            last = theta
    first = timed(ours)[0]
    loosest = next(tol for tol in TOLERANCES if is_right(ours(tol=tol, covariance=False)))
    calls = {
        f"fit, tol={loosest:g}": functools.partial(ours, tol=loosest, covariance=False),
        "fit, default tol": functools.partial(ours, covariance=False),
        "fit, with standard errors too": ours,
    }
    race(f"{loss.__name__}, {len(X):,} × {X.shape[1]}; the very first call takes {first:.1f} s", calls, peers)
    assert is_right(ours())


def glms(rng):
    for loss in logistic, poisson:
        for shape in (100_000, 100), (1_000_000, 20):
            glm(loss, *simulate(loss, *shape, rng))
    print("With a dummy that is 1 in 12 rows:")
    glm(logistic, *simulate(logistic, 1_000_000, 20, rng, rare=True))
    glm(logistic, *simulate(logistic, 2000, 10, rng))


def profiles(rng):
    for rows in 200, 5000:
        data = simulate(logistic, rows, 10, rng)
        on_device = jax.device_put(data)

        def total(theta, data=on_device):
            return jax.vmap(logistic, (None, 0))(theta, data).sum()

        def ours(data=data):
            return tj.fit(logistic, np.zeros(10), data).intervals(method="profile")

        def minos(value=jax.jit(total), gradient=jax.jit(jax.grad(total))):  # noqa: B008
            fit = Minuit(
                lambda theta: float(value(theta)),
                np.zeros(10),
                grad=lambda theta: np.asarray(gradient(theta)),
            )
            fit.errordef = Minuit.LIKELIHOOD
            errors = fit.migrad().minos(cl=0.95).merrors.values()
            return np.transpose([(e.min + e.lower, e.min + e.upper) for e in errors])

        minos()
        race(f"A fit with profile intervals, {rows:,} × 10", {"fit": ours}, {"MINOS": minos})
        assert (np.abs(ours() - minos()) < 0.005 * np.ptp(minos(), axis=0)).all()


def mixed_models(rng):
    def group(theta, row):
        def joint(u):
            score = row["X"] @ theta["beta"] + theta["sd"] * u
            return jnp.sum(jnp.logaddexp(0, score) - row["y"] * score) - jax.scipy.stats.norm.logpdf(u)

        return tj.laplace(joint, 0)

    def fit(groups):
        X = rng.normal(size=(groups, 10, 3))
        y = X @ [1, -0.5, 0.2] + 0.8 * rng.normal(size=(groups, 1)) > rng.logistic(size=(groups, 10))

        def run():
            result = tj.fit(group, {"beta": np.zeros(3), "sd": 1}, {"X": X, "y": 1.0 * y})
            assert result.success and abs(abs(result.theta["sd"]) - 0.8) < 0.15
            return result.loss

        return run

    few, many = race(
        "A logistic mixed model", {f"{n:,} groups of 10": fit(n) for n in (1000, 10_000)}, {}
    ).values()
    print(f"  ten times the groups take {many / few:.1f} times as long")


PARTS = {"glm": glms, "profile": profiles, "mixed": mixed_models}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    for part in options.parts:
        PARTS[part](np.random.default_rng(options.seed))


if __name__ == "__main__":
    main()
