"""Every speed benchmark on the CPU, one after another. Run it on an otherwise idle machine.

    python experiments/benchmarks/speed.py [--tabular FOLDER] [--nist FOLDER]

Each part gets a process of its own, so that first calls are first calls.
"""

import argparse
import platform
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

PACKAGES = [
    "jax",
    "numba",
    "xgboost",
    "lightgbm",
    "scikit-learn",
    "catboost",
    "scipy",
    "optimistix",
    "optax",
    "diffrax",
    "glum",
    "iminuit",
]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tabular", help="the folder of real tables")
    parser.add_argument("--nist", help="the folder of NIST's nonlinear regression files")
    folders = vars(parser.parse_args())
    print(
        f"Python {platform.python_version()},",
        ", ".join(f"{name} {version(name)}" for name in PACKAGES),
        flush=True,
    )
    for script, data in [
        ("speed_boost", "tabular"),
        ("speed_sparse_ranking", None),
        ("speed_minimize", "nist"),
        ("speed_sweep", None),
        ("speed_ode", None),
        ("speed_fit", None),
    ]:
        options = [f"--{data}", folders[data]] if folders.get(data) else []
        subprocess.run([sys.executable, Path(__file__).with_name(f"{script}.py"), *options], check=True)


if __name__ == "__main__":
    main()
