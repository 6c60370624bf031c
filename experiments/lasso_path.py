"""The lasso's path on scikit-learn's diabetes data: one loss with an `abs`, and `vmap` over its penalty."""

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_diabetes
from sklearn.linear_model import lasso_path

import taylorjax as tj

data = load_diabetes()
X, y = data.data, data.target - data.target.mean()


def fit(penalty):
    return tj.minimize(lambda b: jnp.mean((y - X @ b) ** 2) / 2 + penalty * jnp.abs(b).sum(), np.zeros(10))


def main():
    penalties = np.geomspace(3, 0.003, 40)
    path = jax.vmap(fit)(penalties)
    for penalty, beta in zip(penalties[::4], np.asarray(path.theta[::4]), strict=True):
        print(f"{penalty:7.4f}", *np.array(data.feature_names)[beta != 0])

    referee = lasso_path(X, y, alphas=penalties, tol=1e-14, max_iter=10**6)[1].T
    print(f"{path.success.sum()} of {len(penalties)} converged")
    print("The zeros are scikit-learn's:", np.array_equal(path.theta == 0, referee == 0))
    print(f"Largest difference: {np.abs(path.theta - referee).max():.1e}")
    return path, referee


if __name__ == "__main__":
    main()
