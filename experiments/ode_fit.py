"""Fit a predator-prey model, an ODE with six parameters, to noisy yearly counts. The counts are simulated."""

import diffrax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import taylorjax as tj

YEARS = np.arange(21.0)
NAMES = ["birth", "predation", "death", "conversion", "prey at 0", "predators at 0"]
TRUTH = pd.Series([0.55, 0.028, 0.8, 0.024, 33, 6], NAMES)
START = pd.Series([0.7, 0.035, 0.7, 0.02, 30, 5], NAMES)
TOLERANCE = 1e-8


def lotka_volterra(t, logs, theta):
    """On the log scale, no trial can make a population negative."""
    prey, predators = jnp.exp(logs)
    return jnp.stack([theta[0] - theta[1] * predators, theta[3] * prey - theta[2]])


def log_populations(theta, adjoint=diffrax.ForwardMode()):  # noqa: B008
    """Forward mode suits few parameters. Without `throw=False`, one wild trial would end the whole fit."""
    return diffrax.diffeqsolve(
        diffrax.ODETerm(lotka_volterra),
        diffrax.Tsit5(),
        t0=YEARS[0],
        t1=YEARS[-1],
        dt0=0.1,
        y0=jnp.log(theta[4:]),
        args=theta,
        saveat=diffrax.SaveAt(ts=YEARS),
        stepsize_controller=diffrax.PIDController(TOLERANCE, TOLERANCE),
        adjoint=adjoint,
        throw=False,
    ).ys


def simulate(seed=0):
    noise = np.random.default_rng(seed).normal(0, 0.15, (len(YEARS), 2))
    return np.exp(log_populations(TRUTH.to_numpy()) + noise)


def residuals(theta, counts):
    return log_populations(theta) - jnp.log(counts)


def main():
    fit = tj.least_squares(residuals, START, args=(simulate(),), covariance=True)
    print(fit.summary())
    print("\nErrors over standard errors:", np.round((fit.theta - TRUTH.to_numpy()) / fit.standard_errors, 2))
    return fit


if __name__ == "__main__":
    main()
