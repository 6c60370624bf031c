"""The lecture note: its four tables, its four ways to minimise the cubic, and its pictures."""

from pathlib import Path

from matplotlib import pyplot

import taylorjax as tj
from taylorjax import plot

LOWER, UPPER = -2.0, 1.5


def loss(theta):
    return 2 - 3 * theta + 4 * theta**2 + 2 * theta**3


def tables():
    """Print the note's tables, and return the run behind each."""
    runs = {f"Gradient descent, ν = {nu}": (tj.GradientDescent(nu), 20) for nu in (0.01, 0.1, 0.2)}
    runs["Newton's method"] = tj.Newton(damping=0), 10
    results = {}
    for title, (method, steps) in runs.items():
        results[title] = tj.minimize(loss, 1.0, method=method, tol=0, max_steps=steps, trace=True)
        print(f"{title}\n{results[title].trace}\n")
    return results


def draw(results, folder):
    figure, (left, right) = pyplot.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
    plot.approximations(loss, 1.0, LOWER, UPPER, ax=left).set_title("Taylor approximations")
    for title, result in results.items():
        plot.convergence(result, label=title, ax=right).set_title("The gradient at each step")
    figure.savefig(folder / "taylor.png", dpi=110)

    figure, grid = pyplot.subplots(2, 2, figsize=(9, 6), sharex=True, sharey=True, layout="constrained")
    for ax, (title, result) in zip(grid.flat, results.items(), strict=True):
        plot.path(loss, result, LOWER, UPPER, ax=ax).set_title(title)
        ax.label_outer()
    figure.savefig(folder / "paths.png", dpi=110)


def main(evaluations=15, folder=Path("figures")):
    folder.mkdir(exist_ok=True)
    print(tj.expand(loss, 1.0, order=4))
    searches = tj.grid_search(loss, LOWER, UPPER, 351), tj.surrogate_search(loss, LOWER, UPPER, evaluations)
    print(*searches, sep="\n", end="\n\n")
    results = tables()
    draw(results, folder)
    return searches, results


if __name__ == "__main__":
    main()
