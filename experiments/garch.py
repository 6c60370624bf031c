"""A GARCH(1, 1) fit that is kept stationary by the constraint alpha + beta ≤ 1."""

import jax
import jax.numpy as jnp
import numpy as np

import taylorjax as tj


def simulate(omega, alpha, beta, days=2000):
    returns, variance = np.random.default_rng(0).normal(size=days), 1.0
    for day in range(days):
        returns[day] *= variance**0.5
        variance = omega + alpha * returns[day] ** 2 + beta * variance
    return returns


def negative_log_likelihood(theta, returns):
    def day(variance, today):
        following = theta["omega"] + theta["alpha"] * today**2 + theta["beta"] * variance
        return following, (jnp.log(2 * jnp.pi * variance) + today**2 / variance) / 2

    return jax.lax.scan(day, jnp.mean(returns[:20] ** 2), returns)[1].sum()


def persistence(theta):
    return theta["alpha"] + theta["beta"]


def main():
    fits = []
    for title, truth in (
        ("Calm: alpha + beta = 0.95", (0.05, 0.1, 0.85)),
        ("Explosive: 1.03", (0.05, 0.28, 0.75)),
    ):
        fit = tj.minimize(
            negative_log_likelihood,
            {"omega": 0.1, "alpha": 0.1, "beta": 0.8},
            args=(simulate(*truth),),
            lower=0,
            constraints=tj.Constraint(persistence, upper=1),
            covariance=True,
        )
        print(f"{title}\n{fit.summary()}")
        print(f"persistence {persistence(fit.theta):.6f}, multiplier {fit.multipliers[0]:.1f}\n")
        fits.append(fit)
    return fits


if __name__ == "__main__":
    main()
