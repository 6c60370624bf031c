"""A gamma regression by maximum likelihood, with standard errors from the Hessian and from a bootstrap.

The data are scikit-learn's diabetes set (Efron, Hastie, Johnstone and Tibshirani, 2004).
"""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes

import taylorjax as tj

FEATURES = ["age", "sex", "bmi", "bp", "s5"]


def negative_log_likelihood(theta, X, y):
    mean = jnp.exp(theta["intercept"] + sum(theta[name] * X[:, i] for i, name in enumerate(FEATURES)))
    return -jax.scipy.stats.gamma.logpdf(y, theta["shape"], scale=mean / theta["shape"]).sum()


def read_data():
    X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    return jnp.asarray(X[FEATURES].to_numpy()), jnp.asarray(y.to_numpy())


def fit():
    start = dict.fromkeys(FEATURES, 0.0) | {"intercept": 5.0, "shape": 1.0}
    result = tj.minimize(negative_log_likelihood, start, read_data(), lower={"shape": 0.01}, covariance=True)
    print(result.summary())
    return result


def main(resamples=1000):
    result, (X, y) = fit(), read_data()

    def refit(seed):
        rows = jax.random.randint(jax.random.key(seed), y.shape, 0, len(y))
        return tj.minimize(negative_log_likelihood, result.theta, (X[rows], y[rows]), lower={"shape": 0.01})

    refits = tj.sweep(refit, seed=range(resamples))
    errors = jax.tree.map(lambda values: np.std(values[refits.results.success], ddof=1), refits.results.theta)
    print(f"\n{refits}\n{'':>10} {'Hessian':>10} {'bootstrap':>10}")
    for name, error in errors.items():
        print(f"{name:>10} {result.standard_errors[name]:10.4g} {error:10.4g}")
    return result, errors


if __name__ == "__main__":
    main()
