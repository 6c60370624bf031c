"""A method of your own: Halley's third-order step, beside Newton's, on the lecture note's cubic."""

import numpy as np

import taylorjax as tj

MINIMUM = (np.sqrt(34) - 4) / 6


def cubic(theta):
    return 2 - 3 * theta + 4 * theta**2 + 2 * theta**3


class Halley:
    """Newton's step with the curvature that the third derivative predicts halfway along it, for one parameter."""

    def init(self, problem, theta):
        return None

    def step(self, problem, memory, course):
        _, g, h, third = tj.expand(problem.loss, course.theta, order=3).along(np.ones(1))
        return tj.Step(problem.expand(course.theta), course.theta - g / (h - g * third / (2 * h)))


def main():
    """Print each step's distance from the minimum, and return the results by method."""
    methods = {"Newton": tj.Newton(damping=0), "Halley": Halley()}
    results = {name: tj.minimize(cubic, 1, method=method, trace=True) for name, method in methods.items()}
    for name, result in results.items():
        errors = "  ".join(f"{error:.1e}" for error in np.abs(result.trace.theta - MINIMUM))
        print(f"{name}: {result.status} after {result.steps} steps, with errors  {errors}")
    return results


if __name__ == "__main__":
    main()
