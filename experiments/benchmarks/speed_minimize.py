"""Time the optimiser beside its peers: interleaved, on the same cores, at equal answers.

python experiments/benchmarks/speed_minimize.py [--nist FOLDER] [--cases small_fits --lanes 100000]
"""

import argparse
import functools
import time
import warnings
from pathlib import Path

import constrained_cases
import jax
import minimize_cases as cases
import numpy as np

import taylorjax as tj

CASES = [
    "plain_call",
    "small_fits",
    "many_starts",
    "many_starts_3",
    "many_starts_5",
    "many_starts_12",
    "many_starts_40",
    "bounded_starts",
    "curve_fits",
    "large_fit",
    "small_problem",
    "nist_fits",
    "many_parameters",
    "portfolios",
    "portfolios_30",
    "one_portfolio",
    "quantile_regression",
    "logistic_lasso",
]


def clock(call):
    began = time.perf_counter()
    losses = np.asarray(call())
    return time.perf_counter() - began, losses


def measure(calls, repeats):
    """Each solver's first time, best warm time, and the share of its answers that match the best."""
    first = {name: clock(call) for name, call in calls.items()}
    warm = {name: [] for name in calls}
    for turn in range(repeats):
        for name, call in calls.items():
            # A call of many seconds is repeated once only, and one of microseconds many times.
            if turn == 0 or warm[name][0] < 2:
                count = 20 if turn and warm[name][0] < 0.01 else 1
                warm[name] += [clock(call)[0] for _ in range(count)]
    best = np.nanmin([losses for _, losses in first.values()], axis=0)
    return {
        name: (seconds, min(warm[name]), np.mean(losses <= best + 1e-6 * np.abs(best) + 1e-8))
        for name, (seconds, losses) in first.items()
    }


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--lanes", type=int, help="how many runs the vmapped cases make")
    parser.add_argument("--nist", type=Path, help="the folder of NIST's .dat files")
    parser.add_argument("--skip", nargs="+", default=[], help="leave out peers whose names hold these words")
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args(argv)
    warnings.simplefilter("ignore")
    lanes = {"lanes": options.lanes} if options.lanes else {}
    makers = {
        "small_fits": functools.partial(cases.small_fits, **lanes),
        "many_starts": functools.partial(cases.many_starts, **lanes),
        **{
            f"many_starts_{size}": functools.partial(cases.many_starts, size=size, **{"lanes": count} | lanes)
            for size, count in ((3, 5000), (5, 5000), (12, 1000), (40, 100))
        },
        "portfolios": functools.partial(constrained_cases.portfolios, **lanes),
        "portfolios_30": functools.partial(constrained_cases.portfolios, assets=30, **lanes),
        "nist_fits": functools.partial(cases.nist_fits, options.nist),
    }
    # Imports and JAX's own start-up are nobody's first call.
    import optimistix

    jax.jit(jax.numpy.sin)(1.0)
    tj.Newton(), tj.minimize
    print(f"jax {jax.__version__} on {jax.devices()[0].device_kind}, optimistix {optimistix.__version__}")
    print(f"{'':32}{'first':>10}{'warm':>13}{'ratio':>8}{'best answer':>13}")
    for case in options.cases:
        if case == "nist_fits" and options.nist is None:
            print("nist_fits: skipped, since it needs --nist")
            continue
        calls = (vars(cases) | vars(constrained_cases) | makers)[case]()
        calls = {name: call for name, call in calls.items() if not any(word in name for word in options.skip)}
        rows = measure(calls, options.repeats)
        peers = [warm for name, (_, warm, _) in rows.items() if not name.startswith("taylorjax")]
        print(case)
        for name, (first, warm, share) in rows.items():
            ratio = min(peers, default=np.nan) / warm
            print(f"  {name:30}{first:8.2f} s{1e3 * warm:10.2f} ms{ratio:7.1f}x{share:13.1%}", flush=True)


if __name__ == "__main__":
    main()
