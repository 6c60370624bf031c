"""CUTEst's constrained problems of at most 30 variables and 100 constraints, beside IPOPT and SLSQP.

    python experiments/benchmarks/cutest_constrained.py RESULTS_FOLDER [--solvers taylorjax ...] [--seed 1]

IPOPT needs cyipopt, which pip builds on conda-forge's ipopt. Every solver has JAX's derivatives and its default
tolerances, and no solver's status counts towards what is solved. Results are kept in the folder; delete a file to
measure again.
"""

import argparse
import json
import warnings
from pathlib import Path

import cutest
import jax
import numpy as np
import scipy.optimize
from jax.flatten_util import ravel_pytree

import taylorjax as tj

SETS = {
    "_constrained_minimisation": "constrained_minimisation_problems",
    "_quadratic_problems": "constrained_quadratic_problems",
}
# As a share of the terms involved: how far a constraint may be broken, and how much of the gradient may be left.
FEASIBLE, STATIONARY = 1e-6, 1e-5
# A feasible point with a loss below this shows that the problem is unbounded.
BOTTOMLESS = -1e12
# Its loss is a Python loop over the data, which takes us over ten minutes to compile.
LEFT_OUT = "HS105"


class Case(cutest.Case):
    def __init__(self, problem, seed):
        super().__init__(problem, 0)
        noise = np.random.default_rng(seed).normal(size=(2, self.start.size))
        moved = self.start * np.exp(0.1 * noise[0]) + 0.1 * noise[1] * (self.start == 0)
        self.start = np.clip(moved, self.lower, self.upper) if seed else self.start
        counts = [
            sum(x.size for x in jax.tree.leaves(part))
            for part in jax.eval_shape(problem.constraint, self.start)
        ]
        self.rows = lambda y: ravel_pytree(problem.constraint(y))[0].astype(float)
        self.ceiling = np.repeat([0, np.inf], counts)  # every row is at least 0
        self.values, self.jacobian = (_on_host(f) for f in (self.rows, jax.jacfwd(self.rows)))
        self.curvature = _on_host(jax.hessian(lambda y, u, share: share * self.loss(y) + u @ self.rows(y)))


def _on_host(fn):
    jitted = jax.jit(fn)
    return lambda *args: np.array(jitted(*args))


def run_taylorjax(case):
    box = {"lower": case.lower, "upper": case.upper} if case.bounded else {}
    result = tj.minimize(case.loss, case.start, **box, constraints=tj.Constraint(case.rows, 0, case.ceiling))
    return result.theta, result.success, f"{result.status} after {result.steps}"


def run_slsqp(case, start=None, **options):
    kinds = {"eq": case.ceiling == 0, "ineq": case.ceiling > 0}
    found = scipy.optimize.minimize(
        case.value_and_gradient,
        case.start if start is None else start,
        jac=True,
        method="SLSQP",
        bounds=scipy.optimize.Bounds(case.lower, case.upper),
        constraints=[
            {"type": kind, "fun": lambda x, i=i: case.values(x)[i], "jac": lambda x, i=i: case.jacobian(x)[i]}
            for kind, i in kinds.items()
            if i.any()
        ],
        options={"maxiter": cutest.MAX_STEPS, **options},
    )
    return found.x, found.success, ""


def run_ipopt(case):
    import cyipopt

    class Callbacks:
        objective = staticmethod(lambda x: case.value_and_gradient(x)[0])
        gradient = staticmethod(lambda x: case.value_and_gradient(x)[1])
        constraints = staticmethod(case.values)
        jacobian = staticmethod(lambda x: case.jacobian(x).ravel())
        hessian = staticmethod(lambda x, u, share: case.curvature(x, u, share)[np.tril_indices(len(x))])

    sizes, floor = (len(case.start), len(case.ceiling)), np.zeros_like(case.ceiling)
    solver = cyipopt.Problem(*sizes, Callbacks(), case.lower, case.upper, floor, case.ceiling)
    solver.add_option("print_level", 0)
    solver.add_option("sb", "yes")
    x, report = solver.solve(case.start)
    return x, report["status"] in (0, 1), ""


SOLVERS = {"taylorjax": run_taylorjax, "IPOPT": run_ipopt, "SLSQP": run_slsqp}


def referee(case, x):
    """The loss, whether x is feasible, and whether multipliers of the right signs cancel its gradient."""
    (loss, g), c, jacobian = case.value_and_gradient(x), case.values(x), case.jacobian(x)
    if not all(np.isfinite(each).all() for each in (x, loss, g, c, jacobian)):
        return np.inf, False, False
    size = np.maximum(np.abs(x), 1)
    slack = FEASIBLE * np.maximum(np.abs(jacobian) @ np.abs(x), 1)
    feasible = np.all((c >= -slack) & (c <= case.ceiling + slack))
    eye, near = np.eye(len(x)), 10 * FEASIBLE * size
    pushes = [
        jacobian[c <= 10 * slack],
        -jacobian[case.ceiling == 0],
        eye[x <= case.lower + near],
        -eye[x >= case.upper - near],
    ]
    pushes = np.vstack([*pushes, 0 * x]) * size
    pushes /= np.maximum(np.abs(pushes).max(1, keepdims=True), 1e-300)
    left = scipy.optimize.nnls(pushes.T, g * size, maxiter=10_000)[1]
    return loss, bool(feasible), bool(left <= STATIONARY * max(np.linalg.norm(g * size), 1))


def measure(solver, case):
    x, success, note = SOLVERS[solver](case)
    x = np.clip(np.asarray(x), case.lower, case.upper)
    loss, feasible, stationary = referee(case, x)
    return {
        "loss": loss,
        "feasible": feasible,
        "stationary": stationary,
        "success": bool(success),
        "note": note,
    }


def report(results):
    """Solved: feasible, and either a KKT point or as low as any solver's feasible point."""
    names = results["taylorjax"]
    best = {
        name: min(
            (r[name]["loss"] for r in results.values() if r.get(name, {}).get("feasible")), default=np.inf
        )
        for name in names
    }
    unbounded = [name for name in names if best[name] < BOTTOMLESS]
    print(f"{len(names) - len(unbounded)} problems, and {len(unbounded)} unbounded: {' '.join(unbounded)}")
    print(f"{'solver':12}{'unsolved':>9}{'false success':>15}{'success when unbounded':>24}")
    for solver, rows in results.items():
        missed = [
            name
            for name, r in rows.items()
            if name in names
            and name not in unbounded
            and not (r["feasible"] and (r["stationary"] or r["loss"] <= best[name] + cutest.gap(best[name])))
        ]
        claimed = [
            sum(rows[name]["success"] for name in group if name in rows) for group in (missed, unbounded)
        ]
        print(f"{solver:12}{len(missed):9}{claimed[0]:15}{claimed[1]:24}   {' '.join(missed)}")
    for name, row in names.items():
        if not row["success"] or name in unbounded:
            print(f"  {name}: {row['note']}, loss {row['loss']:.7g}, best {best[name]:.7g}")


def load_problems():
    return {
        name: problem
        for name, problem in cutest.load_problems(SETS, most_variables=30).items()
        if name != LEFT_OUT
        and sum(x.size for x in jax.tree.leaves(jax.eval_shape(problem.constraint, problem.y0))) <= 100
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--solvers", nargs="+", choices=SOLVERS, default=list(SOLVERS))
    parser.add_argument(
        "--seeds", nargs="+", type=int, default=[0], help="other than 0: move the standard starts"
    )
    options = parser.parse_args(argv)
    options.folder.mkdir(parents=True, exist_ok=True)
    files = {
        (seed, solver): options.folder / f"{solver}-{seed}.json"
        for seed in options.seeds
        for solver in SOLVERS
    }
    results = {key: json.loads(file.read_text()) if file.exists() else {} for key, file in files.items()}
    warnings.simplefilter("ignore")
    for name, problem in load_problems().items():
        for (seed, solver), rows in results.items():
            if solver in options.solvers and name not in rows:
                rows[name] = measure(solver, Case(problem, seed))
                files[seed, solver].write_text(json.dumps(rows, indent=0))
        jax.clear_caches()
    for seed in options.seeds:
        print(f"\nseed {seed}")
        report({solver: results[seed, solver] for solver in SOLVERS})


if __name__ == "__main__":
    main()
