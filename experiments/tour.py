"""All three methods of the lecture note in one run. The figures go to figures/."""

from pathlib import Path

import jax.numpy as jnp
import lecture_note
import likelihood
import numpy as np
import step_sizes
from matplotlib import pyplot
from sklearn.datasets import load_diabetes
from sklearn.model_selection import train_test_split

import taylorjax as tj
from taylorjax import plot


def costly_to_underestimate(y, F):
    """Squared error, but predicting too little costs five times as much as predicting too much."""
    return jnp.where(y > F, 5.0, 1.0) * (y - F) ** 2 / 2


def boost_a_custom_loss(folder):
    X, y = load_diabetes(return_X_y=True, as_frame=True, scaled=False)
    X_train, X_test, y_train, y_test = train_test_split(X, y.to_numpy(), random_state=0)
    forest = tj.boost(costly_to_underestimate, X_train, y_train, max_depth=3)
    usual = tj.boost(tj.losses.squared_error, X_train, y_train, max_depth=3)
    predictions = {
        "the best constant": forest.predict(X_test, trees=0),
        "boosting squared error": usual.predict(X_test),
        "boosting this loss": forest.predict(X_test),
    }
    costs = {name: float(costly_to_underestimate(y_test, F).mean()) for name, F in predictions.items()}
    print(f"{forest}\n\nOn {len(y_test)} held-out patients:{'mean loss':>11}  underestimated")
    for name, F in predictions.items():
        print(f"{name:>25}{costs[name]:11.0f}{np.mean(y_test > F):16.0%}")

    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    plot.learning_curves(forest, ax=left).set_title("Choosing the number of rounds")
    plot.importance(forest, ax=right).set_title("What predicts the progress of diabetes")
    figure.savefig(folder / "boosting.png", dpi=110)
    return costs


def heading(text):
    print(f"\n{text}\n{'=' * len(text)}", flush=True)


def main(folder=Path("figures"), **sweep_sizes):
    folder.mkdir(exist_ok=True)
    heading("1. The note's tables: l(θ) = 2 − 3θ + 4θ² + 2θ³ from θ = 1")
    lecture_note.draw(lecture_note.tables(), folder)
    heading("2. Which step sizes converge?")
    step_sizes.main(folder=folder, **sweep_sizes)
    heading("3. Newton's method: a gamma regression of diabetes progression")
    likelihood.fit()
    heading("4. Newton boosting of a custom loss (the first run ever also compiles the kernels)")
    costs = boost_a_custom_loss(folder)
    print(f"\nThe figures are in {folder}/.")
    return costs


if __name__ == "__main__":
    main()
