"""Choose a ridge penalty by differentiating the held-out loss through the fit.

The data are scikit-learn's breast cancer set (Wolberg, Street and Mangasarian, 1995).
"""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_breast_cancer
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import scale

import taylorjax as tj
from taylorjax import plot


def main(features=30, folder=Path("figures")):
    folder.mkdir(exist_ok=True)
    X, y = load_breast_cancer(return_X_y=True)
    X_train, X_held, y_train, y_held = train_test_split(
        scale(X[:, :features]), y, test_size=0.5, random_state=0
    )

    def held_out_loss(log_penalty):
        def penalised(beta):
            return tj.losses.log_loss(y_train, X_train @ beta) + jnp.exp(log_penalty) * beta @ beta / 2

        return tj.losses.log_loss(y_held, X_held @ tj.minimize(penalised, np.zeros(features)).theta) / len(
            y_held
        )

    tuned = tj.minimize(held_out_loss, 4.0, method=tj.LBFGS(), tol=1e-5, trace=True)
    print(f"{tuned.message} Penalty {np.exp(tuned.theta):.4f} after {tuned.steps} steps.")
    print(f"Held-out log loss {tuned.loss:.5f}, down from {tuned.trace.loss[0]:.5f}.")
    ax = plot.path(held_out_loss, tuned, -3.0, 5.0)
    ax.set(xlabel="log penalty", ylabel="held-out log loss")
    ax.figure.savefig(folder / "tune_penalty.png", dpi=110)
    return tuned, (X_train, X_held, y_train, y_held)


if __name__ == "__main__":
    main()
