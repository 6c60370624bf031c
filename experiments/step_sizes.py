"""Where gradient descent stops converging on the note's cubic: found by a sweep, predicted by 2 / h."""

from pathlib import Path

import numpy as np
from lecture_note import loss
from matplotlib import pyplot

import taylorjax as tj
from taylorjax import plot


def descend(nu, start=1.0, steps=1000):
    return tj.minimize(loss, start, method=tj.GradientDescent(nu), max_steps=steps)


def main(step_sizes=2500, side=150, folder=Path("figures")):
    folder.mkdir(exist_ok=True)
    nu = np.linspace(0, 0.25, step_sizes + 1)[1:]
    line = tj.sweep(descend, nu=nu)
    # Near the boundary descent is slow, so look there again with more patience.
    near = nu[line.results.success].max() + np.linspace(0, 0.003, 121)
    found = near[tj.sweep(lambda nu: descend(nu, steps=200_000), nu=near).results.success].max()
    predicted = 2 / tj.expand(loss, line.best.theta).derivatives[2]
    print(line)
    print(f"Fewest steps: {line.best.steps} at ν = {line.best.nu:.4f}")
    print(f"Largest ν that converges: {found:.4f}; 2 / h at the minimum: {predicted:.4f}")

    plane = tj.sweep(descend, nu=np.linspace(0.002, 0.3, side), start=np.linspace(-2, 1.5, side))
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    left.axvline(predicted, color="black", linestyle=":", label=f"2 / h = {predicted:.4f}")
    plot.sweep(line, ax=left).set(xlabel="step size ν", title="Gradient descent from θ = 1")
    left.legend(loc="upper center", bbox_to_anchor=(0.36, 1), frameon=False, markerscale=2.5)
    plot.sweep(plane, "nu", "start", ax=right).set(xlabel="step size ν", title="From any start")
    figure.savefig(folder / "step_sizes.png", dpi=110)
    return found, predicted


if __name__ == "__main__":
    main()
