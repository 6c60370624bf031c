"""The fit of experiments/ode_fit.py, with standard errors, beside scipy's least_squares with a jitted Jacobian.

    python experiments/benchmarks/speed_ode.py [--seed 0]

Both get the same residuals, for each of three ways of solving and differentiating the ODE.
"""

import argparse
import functools
import sys
from pathlib import Path

import diffrax
import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize
from jax.experimental.ode import odeint
from speed_minimize import measure

import taylorjax as tj

sys.path.append(str(Path(__file__).parents[1]))
import ode_fit


def by_odeint(theta):
    def slopes(logs, t, theta):
        return ode_fit.lotka_volterra(t, logs, theta)

    return odeint(
        slopes, jnp.log(theta[4:]), ode_fit.YEARS, theta, rtol=ode_fit.TOLERANCE, atol=ode_fit.TOLERANCE
    )


SOLVERS = {
    "diffrax, forward mode": (ode_fit.log_populations, jax.jacfwd),
    "diffrax, its default adjoint": (
        functools.partial(ode_fit.log_populations, adjoint=diffrax.RecursiveCheckpointAdjoint()),
        jax.jacrev,
    ),
    "odeint": (by_odeint, jax.jacrev),
}


def calls(solve, differentiate, counts):
    """Each gives the loss and the standard errors."""
    start = ode_fit.START.to_numpy()

    def residuals(theta, counts):
        return (solve(theta) - jnp.log(counts)).ravel()

    def ours(counts):
        fit = tj.least_squares(residuals, start, args=(counts,), covariance=True)
        return fit.loss, fit.standard_errors

    values, jacobian, jitted = jax.jit(residuals), jax.jit(differentiate(residuals)), jax.jit(ours)

    def theirs():
        fit = scipy.optimize.least_squares(values, start, jacobian, args=(counts,))
        variance = 2 * fit.cost / (counts.size - len(start))
        return fit.cost, np.sqrt(variance * np.linalg.inv(fit.jac.T @ fit.jac).diagonal())

    return {"taylorjax": lambda: ours(counts), "taylorjax under jit": lambda: jitted(counts), "scipy": theirs}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="of the simulated counts")
    counts = ode_fit.simulate(parser.parse_args(argv).seed)
    print(f"{'':24}{'first':>10}{'warm':>13}{'ratio':>8}{'same loss':>11}{'errors differ by':>18}")
    for name, solver in SOLVERS.items():
        jax.clear_caches()
        made = calls(*solver, counts)
        rows = measure({key: lambda call=call: call()[0] for key, call in made.items()}, repeats=5)
        print(name)
        for key, (first, warm, same) in rows.items():
            gap = np.abs(made[key]()[1] / made["scipy"]()[1] - 1).max()
            ratio = rows["scipy"][1] / warm
            print(
                f"  {key:22}{first:8.2f} s{1e3 * warm:10.2f} ms{ratio:7.1f}x{same == 1!s:>11}{gap:18.0e}",
                flush=True,
            )


if __name__ == "__main__":
    main()
