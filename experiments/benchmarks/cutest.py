"""CUTEst's unconstrained and bounded problems of at most 100 variables, beside scipy and optimistix.

    python experiments/benchmarks/cutest.py RESULTS_FOLDER [--solvers taylorjax ...] [--seed 1]

Every solver has JAX's derivatives and its default tolerances (optimistix has none, and gets 1e-8). Results
are kept in the folder, one file a solver; a run skips what is there, so delete a file to measure again.
"""

import argparse
import functools
import importlib
import importlib.util
import json
import sys
import warnings
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import scipy.optimize

import taylorjax as tj

MAX_STEPS = 2000  # for scipy
UNCONSTRAINED_ONLY = ("BFGS", "Newton-CG", "trust-exact", "optimistix")
SOLVERS = ("taylorjax", "L-BFGS-B", "SLSQP", "trust-constr", *UNCONSTRAINED_ONLY)


SETS = {
    "_unconstrained_minimisation": "unconstrained_minimisation_problems",
    "_bounded_minimisation": "bounded_minimisation_problems",
    "_quadratic_problems": "bounded_quadratic_problems",
}


def load_problems(sets=SETS, most_variables=100):
    # The package's own __init__ builds its constrained problems too, which takes over a minute.
    for name in ("sif2jax", "sif2jax.cutest"):
        sys.modules[name] = importlib.util.module_from_spec(importlib.util.find_spec(name))
    vars(sys.modules["sif2jax"]).update(
        {
            k: v
            for k, v in vars(importlib.import_module("sif2jax._problem")).items()
            if k.startswith("Abstract")
        }
    )
    problems = {}
    for module, name in sets.items():
        for problem in getattr(importlib.import_module(f"sif2jax.cutest.{module}"), name):
            if not problem.name.startswith(("DMN", "DIAMON")) and variables(problem) <= most_variables:
                problems[problem.name] = problem
    return problems


def variables(problem):
    try:
        return jax.eval_shape(lambda: problem.y0).size
    except TypeError:  # this start is computed with Python control flow
        return problem.y0.size


class Case:
    """One problem from one start, with compiled derivatives for scipy and for the referee."""

    def __init__(self, problem, seed):
        args, start = problem.args, np.asarray(problem.y0, float)
        self.loss = lambda y: problem.objective(y, args)
        bounds = getattr(problem, "bounds", None) or (-np.inf, np.inf)
        self.lower, self.upper = (np.broadcast_to(np.asarray(b, float), start.shape) for b in bounds)
        self.bounded = bool(np.isfinite([self.lower, self.upper]).any())
        if seed:
            noise = np.random.default_rng(seed).normal(size=(2, start.size))
            start = start * np.exp(0.3 * noise[0]) + 0.1 * noise[1] * (start == 0)
        self.start = np.clip(start, self.lower, self.upper)
        self._gradient, self._hessian = (
            jax.jit(jax.value_and_grad(self.loss)),
            jax.jit(jax.hessian(self.loss)),
        )

    def value_and_gradient(self, x):
        value, gradient = self._gradient(x)
        return float(value), np.array(gradient)

    def hessian(self, x):
        return np.array(self._hessian(x))


def run_taylorjax(case):
    box = {"lower": case.lower, "upper": case.upper} if case.bounded else {}
    result = tj.minimize(case.loss, case.start, **box)
    return result.theta, result.success, f"{result.status} after {result.steps}"


def run_optimistix(case):
    import optimistix as optx

    solver = optx.BFGS(rtol=1e-8, atol=1e-8)
    found = optx.minimise(
        lambda y, _: case.loss(y), solver, jnp.asarray(case.start), max_steps=10_000, throw=False
    )
    return found.value, found.result == optx.RESULTS.successful, ""


def run_scipy(method, case, start=None, **options):
    found = scipy.optimize.minimize(
        case.value_and_gradient,
        case.start if start is None else start,
        jac=True,
        hess=case.hessian if method in ("Newton-CG", "trust-exact", "trust-constr") else None,
        bounds=scipy.optimize.Bounds(case.lower, case.upper) if case.bounded else None,
        method=method,
        options={"maxiter": MAX_STEPS, **options},
    )
    return found.x, found.success, ""


def is_strict_minimum(case, x):
    """A positive definite Hessian among the free variables, and a Newton step that changes nothing."""
    (value, g), h = case.value_and_gradient(x), case.hessian(x)
    slack = 1e-8 * np.maximum(np.abs(x), 1e-3)
    free = ~(((x <= case.lower + slack) & (g > 0)) | ((x >= case.upper - slack) & (g < 0)))
    free &= case.lower < case.upper
    g, h = g[free], h[np.ix_(free, free)]
    if not free.any():
        return True
    if not np.isfinite(h).all() or np.diag(h).min() <= 0:
        return False
    scale = np.sqrt(np.diag(h))
    scaled = h / np.outer(scale, scale)
    if np.linalg.eigvalsh(scaled)[0] < 1e-13:
        return False
    step = np.linalg.solve(scaled, g / scale) / scale
    return bool(g @ step <= gap(value) and np.all(np.abs(step) <= 1e-3 * np.maximum(np.abs(x[free]), 1e-3)))


def gap(loss):
    """Losses that differ by less than this count as equal."""
    return 1e-6 * abs(loss) + 1e-8


def measure(solver, case):
    runs = {"taylorjax": run_taylorjax, "optimistix": run_optimistix}
    try:
        x, success, note = runs.get(solver, functools.partial(run_scipy, solver))(case)
    except (ValueError, TypeError, np.linalg.LinAlgError) as error:
        return {
            "loss": np.inf,
            "success": False,
            "strict": False,
            "improvable": False,
            "note": repr(error)[:99],
        }
    x = np.clip(np.asarray(x), case.lower, case.upper)
    loss = case.value_and_gradient(x)[0]
    strict, improvable = bool(np.isfinite(loss)) and is_strict_minimum(case, x), False
    if success and not strict:
        polished = run_scipy("L-BFGS-B", case, x, ftol=0, gtol=0, maxiter=200)[0]
        improvable = not case.value_and_gradient(polished)[0] >= loss - gap(loss)
    loss = loss if np.isfinite(loss) else np.inf
    return {"loss": loss, "success": bool(success), "strict": strict, "improvable": improvable, "note": note}


def report(results):
    """Solved: the best loss of any solver, or a strict local minimum.

    False success: claimed, not solved, and a local search from there goes lower.
    """
    ours = results["taylorjax"]
    best = {name: min(rows[name]["loss"] for rows in results.values() if name in rows) for name in ours}
    for title, bounded in (("unconstrained", False), ("bounded", True)):
        names = [name for name, row in ours.items() if row["bounded"] == bounded]
        print(f"\n{len(names)} {title} problems\n{'solver':14}{'unsolved':>9}{'false success':>15}")
        for solver, rows in results.items():
            rows = {name: rows[name] for name in names if name in rows}
            missed = [n for n, r in rows.items() if not (r["strict"] or r["loss"] <= best[n] + gap(best[n]))]
            false = [n for n in missed if rows[n]["success"] and rows[n]["improvable"]]
            if rows:
                print(f"{solver:14}{len(missed):9}{len(false):15}")
            if solver == "taylorjax":
                for name in missed:
                    row = rows[name]
                    print(f"    {name}: {row['note']}, loss {row['loss']:.6g}, best {best[name]:.6g}")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=SOLVERS)
    parser.add_argument("--seed", type=int, default=0, help="other than 0: perturb the standard starts")
    parser.add_argument("--only", nargs="+", help="names of problems")
    options = parser.parse_args(argv)
    options.folder.mkdir(parents=True, exist_ok=True)
    files = {solver: options.folder / f"{solver}-{options.seed}.json" for solver in SOLVERS}
    results = {
        solver: json.loads(file.read_text()) if file.exists() else {} for solver, file in files.items()
    }
    warnings.simplefilter("ignore")
    jax.config.update("jax_enable_x64", True)
    for name, problem in load_problems().items():
        if options.only and name not in options.only:
            continue
        case = Case(problem, options.seed)
        for solver in options.solvers:
            if name not in results[solver] and not (case.bounded and solver in UNCONSTRAINED_ONLY):
                results[solver][name] = measure(solver, case) | {"bounded": case.bounded}
                files[solver].write_text(json.dumps(results[solver], indent=0))
    report(results)


if __name__ == "__main__":
    main()
