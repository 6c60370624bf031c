"""The package as a whole."""

import ast
from pathlib import Path

import taylorjax as tj

PACKAGE = Path(tj.__file__).parent


def test_every_public_name_loads():
    assert all(getattr(tj, name) is not None for name in tj.__all__)


def test_minimising_needs_neither_numba_nor_any_extra(run_script):
    printed = run_script(
        """
        import sys, taylorjax as tj
        print(round(float(tj.minimize(lambda x: (x - 3) ** 2, 0).theta), 6))
        print(*sorted({"numba", "sklearn", "pandas", "matplotlib", "shap", "xgboost"} & set(sys.modules)))
        """
    )
    assert printed.split() == ["3.0"]


def test_imports_run_one_way_and_stay_out_of_jaxs_private_modules():
    for file in PACKAGE.rglob("*.py"):
        nodes = list(ast.walk(ast.parse(file.read_text())))
        imported = [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        imported += [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
        banned = ("jax._src", "taylorjax.boosting") if file.parent.name == "optimize" else ("jax._src",)
        assert [name for name in imported if name.startswith(banned)] == [], file


def test_numba_kernels_stay_in_bounds(run_script):
    printed = run_script(
        """
        import os, sys, numpy as np, pandas as pd, taylorjax as tj
        # A kernel called from XLA cannot raise, so its errors arrive here.
        sys.unraisablehook = lambda error: (print(error.exc_value, file=sys.stderr), os._exit(1))
        random = np.random.default_rng(0)
        for rows, columns, depth in [(1, 1, 1), (9, 3, 9), (4099, 70, 3), (33_000, 65, 3)]:
            X = pd.DataFrame(random.normal(size=(rows, columns))).mask(random.random((rows, columns)) < 0.1)
            X["few"], X["many"] = (random.integers(levels, size=rows).astype(str) for levels in (5, 256))
            y = random.normal(size=rows)
            forest = tj.boost(tj.losses.squared_error, X, y, rounds=2, max_depth=depth, subsample=0.9, monotone={0: 1})
            print(np.mean((forest.predict(X) - y) ** 2) <= 1.01 * y.var())
        """,
        NUMBA_BOUNDSCHECK="1",
    )
    assert printed.split() == ["True"] * 4
