"""NIST's 27 certified nonlinear regressions, each from its two starts, beside scipy and optimistix.

python experiments/benchmarks/nist.py FOLDER_OF_DAT_FILES [--perturbed 10]
"""

import argparse
import functools
import re
import warnings
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import scipy.optimize
from jax.numpy import arctan, cos, exp, pi, sin

import taylorjax as tj


def _rational(degree):
    def model(b, x):
        above = sum(b[k] * x**k for k in range(degree + 1))
        return above / (1 + sum(b[degree + k] * x**k for k in range(1, degree + 1)))

    return model


def _enso(b, x):
    cycles = (12, b[1], b[2]), (b[3], b[4], b[5]), (b[6], b[7], b[8])
    return b[0] + sum(c * cos(2 * pi * x / period) + s * sin(2 * pi * x / period) for period, c, s in cycles)


def _gauss(b, x):
    return b[0] * exp(-b[1] * x) + sum(b[k] * exp(-((x - b[k + 1]) ** 2) / b[k + 2] ** 2) for k in (2, 5))


MODELS = {
    "Bennett5": lambda b, x: b[0] * (b[1] + x) ** (-1 / b[2]),
    **dict.fromkeys(["BoxBOD", "Misra1a"], lambda b, x: b[0] * (1 - exp(-b[1] * x))),
    **dict.fromkeys(["Chwirut1", "Chwirut2"], lambda b, x: exp(-b[0] * x) / (b[1] + b[2] * x)),
    "DanWood": lambda b, x: b[0] * x ** b[1],
    "ENSO": _enso,
    "Eckerle4": lambda b, x: b[0] / b[1] * exp(-0.5 * ((x - b[2]) / b[1]) ** 2),
    **dict.fromkeys(["Gauss1", "Gauss2", "Gauss3"], _gauss),
    **dict.fromkeys(["Hahn1", "Thurber"], _rational(3)),
    "Kirby2": _rational(2),
    **dict.fromkeys(
        ["Lanczos1", "Lanczos2", "Lanczos3"], lambda b, x: sum(b[k] * exp(-b[k + 1] * x) for k in (0, 2, 4))
    ),
    "MGH09": lambda b, x: b[0] * (x**2 + x * b[1]) / (x**2 + x * b[2] + b[3]),
    "MGH10": lambda b, x: b[0] * exp(b[1] / (x + b[2])),
    "MGH17": lambda b, x: b[0] + b[1] * exp(-x * b[3]) + b[2] * exp(-x * b[4]),
    "Misra1b": lambda b, x: b[0] * (1 - (1 + b[1] * x / 2) ** -2),
    "Misra1c": lambda b, x: b[0] * (1 - (1 + 2 * b[1] * x) ** -0.5),
    "Misra1d": lambda b, x: b[0] * b[1] * x / (1 + b[1] * x),
    "Nelson": lambda b, x: b[0] - b[1] * x[0] * exp(-b[2] * x[1]),
    "Rat42": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)),
    "Rat43": lambda b, x: b[0] / (1 + exp(b[1] - b[2] * x)) ** (1 / b[3]),
    "Roszman1": lambda b, x: b[0] - b[1] * x - arctan(b[2] / (x - b[3])) / pi,
}


class Problem(NamedTuple):
    name: str
    x: np.ndarray
    y: np.ndarray
    starts: np.ndarray
    certified: np.ndarray
    errors: np.ndarray

    def residuals(self, b):
        return MODELS[self.name](b, jax.numpy.asarray(self.x)) - self.y


def read(folder, name):
    lines = (Path(folder) / f"{name}.dat").read_text().splitlines()
    table = np.array([line.split()[2:] for line in lines if re.match(r"\s*b\d+ *=", line)], float).T
    y, *x = np.loadtxt(lines[60:]).T
    return Problem(name, np.squeeze(x), np.log(y) if name == "Nelson" else y, table[:2], table[2], table[3])


def digits(found, certified):
    """The number of leading digits on which the worst entry agrees."""
    error = np.max(np.abs(np.asarray(found) / certified - 1))
    return -np.log10(max(error, 1e-11)) if np.isfinite(error) else 0.0


def scipy_solver(problem, **tolerances):
    residuals, jacobian = jax.jit(problem.residuals), jax.jit(jax.jacfwd(problem.residuals))

    def solve(start):
        found = scipy.optimize.least_squares(
            lambda b: np.asarray(residuals(b)), start, lambda b: np.asarray(jacobian(b)), **tolerances
        )
        return found.x, found.success

    return solve


def optimistix_solver(problem):
    import optimistix as optx

    solver, residuals = optx.LevenbergMarquardt(rtol=1e-8, atol=1e-8), lambda b, _: problem.residuals(b)

    def solve(start):
        found = optx.least_squares(residuals, solver, jax.numpy.asarray(start), max_steps=10_000, throw=False)
        return found.value, found.result == optx.RESULTS.successful

    return solve


def our_solver(problem):
    def solve(start):
        result = tj.least_squares(problem.residuals, start, covariance=True)
        return result.theta, result.success

    return solve


TIGHT = {"ftol": 1e-15, "xtol": 1e-15, "gtol": 1e-15, "max_nfev": 10_000}
SOLVERS = {
    "taylorjax": our_solver,
    "scipy": scipy_solver,
    "scipy 1e-15": functools.partial(scipy_solver, **TIGHT),
    "optimistix 1e-8": optimistix_solver,
}


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--perturbed", type=int, default=0, help="random starts to add around each of NIST's")
    options = parser.parse_args(argv)
    warnings.simplefilter("ignore")
    rng = np.random.default_rng(0)
    reached, reached_perturbed = dict.fromkeys(SOLVERS, 0), dict.fromkeys(SOLVERS, 0)
    print(f"{'digits':12}{'errors':>8}" + "".join(f"{name:>17}" for name in SOLVERS))
    for name in sorted(MODELS):
        problem = read(options.folder, name)
        solvers = {label: make(problem) for label, make in SOLVERS.items()}
        for number, start in enumerate(problem.starts, 1):
            errors = tj.least_squares(problem.residuals, start, covariance=True).standard_errors
            row = f"{name:10}{number:2}{digits(errors, problem.errors):8.1f}"
            others = start * np.exp(0.2 * rng.normal(size=(options.perturbed, start.size)))
            for label, solve in solvers.items():
                theta, success = solve(start)
                reached[label] += digits(theta, problem.certified) >= 6
                row += f"{digits(theta, problem.certified):16.1f}{' ' if success else '!'}"
                # Terms may come out in another order, so other starts are judged by the sum of squares.
                best = np.sum(problem.residuals(problem.certified) ** 2) * (1 + 1e-8) + 1e-20
                reached_perturbed[label] += sum(
                    np.sum(problem.residuals(solve(s)[0]) ** 2) <= best for s in others
                )
            print(row, flush=True)
    print(f"{'6 digits, of 54':20}" + "".join(f"{count:16} " for count in reached.values()))
    if options.perturbed:
        title = f"perturbed, of {54 * options.perturbed}"
        print(f"{title:20}" + "".join(f"{int(count):16} " for count in reached_perturbed.values()))
    print("! marks a run that reported failure; 'errors' is the digits of taylorjax's standard errors.")


if __name__ == "__main__":
    main()
