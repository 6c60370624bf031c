"""Prediction intervals from one loss with two outputs: the mean and the log of the deviation."""

from pathlib import Path

import jax.numpy as jnp
import numpy as np
from matplotlib import pyplot

import taylorjax as tj

Z_90 = 1.6449


def normal(y, F):
    mean, log_deviation = F
    return ((y - mean) / jnp.exp(log_deviation)) ** 2 / 2 + log_deviation


def truth(x):
    return np.sin(x) + x / 3, 0.1 + 0.5 * np.sin(x / 3) ** 2


def sample(rows, seed):
    random = np.random.default_rng(seed)
    x = np.sort(random.uniform(0, 10, rows))
    return x, random.normal(*truth(x))


def main(rows=5000, folder=Path("figures")):
    folder.mkdir(exist_ok=True)
    forest = tj.boost(normal, *sample(rows, seed=0), outputs=2, max_depth=3)
    x, y = sample(2000, seed=1)
    mean, log_deviation = forest.predict(x).T
    margin = Z_90 * np.exp(log_deviation)
    coverage = np.mean(np.abs(y - mean) < margin)
    print(f"{forest}\nThe 90% intervals hold {coverage:.1%} of new observations.")

    figure, ax = pyplot.subplots(figsize=(6, 4), layout="constrained")
    ax.plot(x, y, ".", color="0.6", markersize=2, label="new observations")
    ax.fill_between(x, mean - margin, mean + margin, alpha=0.3, label="90% interval")
    ax.plot(x, mean, label="mean")
    true_mean, true_deviation = truth(x)
    for sign, label in ((-1, "true interval"), (1, None)):
        ax.plot(x, true_mean + sign * Z_90 * true_deviation, "k--", linewidth=0.8, label=label)
    ax.set(xlabel="x", ylabel="y")
    ax.legend(frameon=False)
    figure.savefig(folder / "prediction_intervals.png", dpi=110)
    return coverage, np.corrcoef(margin, true_deviation)[0, 1]


if __name__ == "__main__":
    main()
