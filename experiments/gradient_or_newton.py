"""Gradient boosting against Newton boosting: the same trees, rate and loss, with and without h.

The data are scikit-learn's handwritten digits (Alpaydin and Kaynak, 1998); the task is odd against even.
"""

from pathlib import Path

from sklearn.datasets import load_digits

import taylorjax as tj
from taylorjax import plot


def main(rounds=300, folder=Path("figures")):
    folder.mkdir(exist_ok=True)
    X, digit = load_digits(return_X_y=True)
    forests, ax = {}, None
    for order, name in ((1, "gradient"), (2, "Newton")):
        forest = tj.boost(
            tj.losses.log_loss, X, digit % 2, rounds=rounds, max_depth=4, validation=0.3, order=order
        )
        print(f"{name:>8}: {forest}")
        forests[name], ax = forest, plot.learning_curves(forest, label=name, ax=ax)
    ax.set(yscale="log", ylabel="mean log loss")
    ax.figure.savefig(folder / "gradient_or_newton.png", dpi=110)
    return forests


if __name__ == "__main__":
    main()
