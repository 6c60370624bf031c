"""Gradient descent at 10,000 step sizes on a real likelihood: `tj.sweep` against optimistix under `vmap`.

The likelihood is a ridge logistic regression on scikit-learn's wine data. Each library runs in a
fresh process, so that the first call includes tracing and compiling.
"""

import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

MAX_STEPS, PENALTY = 1000, 0.03
# The two libraries read a tolerance differently. These give about the same error, which is reported.
OUR_TOLERANCE, THEIR_TOLERANCE = 1e-5, 5e-8


def problem():
    import jax.numpy as jnp
    from sklearn.datasets import load_wine
    from sklearn.preprocessing import scale

    X, y = load_wine(return_X_y=True)
    X = np.column_stack([np.ones(len(y)), scale(X)])
    y = (y == 1).astype(float)

    def loss(theta, args=None):
        F = X @ theta
        return jnp.mean(jnp.logaddexp(0, F) - y * F) + PENALTY * theta @ theta / 2

    return loss, np.zeros(X.shape[1])


def with_taylorjax(loss, start):
    import taylorjax as tj

    def descend(nu):
        return tj.minimize(loss, start, method=tj.GradientDescent(nu), tol=OUR_TOLERANCE, max_steps=MAX_STEPS)

    def solve(step_sizes):
        results = tj.sweep(descend, nu=step_sizes).results
        return results.theta, results.success

    return solve


def with_optimistix(loss, start):
    import jax
    import optimistix

    def descend(nu):
        solver = optimistix.GradientDescent(nu, rtol=THEIR_TOLERANCE, atol=THEIR_TOLERANCE)
        solution = optimistix.minimise(loss, solver, start, max_steps=MAX_STEPS, throw=False)
        return solution.value, solution.result == optimistix.RESULTS.successful

    return jax.jit(jax.vmap(descend))


def measure(library, lanes, warm):
    import jax
    from scipy import optimize

    jax.config.update("jax_enable_x64", True)
    loss, start = problem()
    solve = {"taylorjax": with_taylorjax, "optimistix": with_optimistix}[library](loss, start)
    seconds = []
    for _ in range(1 + warm):
        began = time.perf_counter()
        theta, success = map(np.asarray, solve(np.geomspace(0.1, 10, lanes)))
        seconds.append(time.perf_counter() - began)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    optimum = optimize.minimize(
        loss, start, jac=jax.grad(loss), hess=jax.hessian(loss), method="trust-exact", tol=1e-12
    ).x
    return {
        "first call, s": seconds[0],
        "warm call, s": seconds[1] if warm else np.nan,
        "peak memory, MiB": peak,
        "lanes converged": int(success.sum()),
        "median error of those": float(np.median(np.abs(theta[success] - optimum).max(1))),
    }


def main(lanes=10_000, warm=True):
    """Print the measurements, and return them as {library: {measure: value}}."""
    rows = {}
    for library in ("taylorjax", "optimistix"):
        with ProcessPoolExecutor(1, mp_context=multiprocessing.get_context("spawn")) as process:
            rows[library] = process.submit(measure, library, lanes, warm).result()
    ours, theirs = rows.values()
    print(f"{f'{lanes:,} step sizes':24}{'taylorjax':>12}{'optimistix':>12}{'ratio':>8}")
    for name in ours:
        print(f"{name:24}{ours[name]:12.4g}{theirs[name]:12.4g}{theirs[name] / ours[name]:8.2f}")
    return rows


if __name__ == "__main__":
    main()
