"""The package as a whole."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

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


def test_a_jit_that_is_the_first_to_use_the_package_traces_once(run_script):
    printed = run_script(
        """
        import jax, taylorjax as tj
        @jax.jit
        def slope(x):
            print("traced")
            return tj.expand(lambda t: t**3, x, 2).derivatives[1]
        print(slope(1.0), slope(2.0))
        """
    )
    assert printed.split() == ["traced", "3.0", "12.0"]


# From the bottom up. A module belongs to the longest name here that it starts with.
LAYERS = """
    extras forks progress program inputs losses
    optimize.control optimize.linalg.dense optimize.rows optimize.problem optimize.linalg optimize.verdict
    optimize.methods optimize
    fitting search expansion
    boosting.tree boosting.kernels boosting.data boosting.options boosting.shape boosting.model
    boosting.train boosting.judge boosting estimators plot
""".split()  # noqa: SIM905
SOURCES = {
    ".".join(file.relative_to(PACKAGE).with_suffix("").parts).removesuffix(".__init__"): file.read_text()
    for file in PACKAGE.rglob("*.py")
    if file != PACKAGE / "__init__.py"
}


def imports(source):
    """The full name of everything that is imported anywhere, under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0)
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            yield from (prefix + alias.name for alias in node.names)


def longest_prefix(name, prefixes):
    return max((prefix for prefix in prefixes if f"{name}.".startswith(f"{prefix}.")), key=len)


def own_imports(module):
    names = [
        name.removeprefix("taylorjax.") for name in imports(SOURCES[module]) if name.startswith("taylorjax")
    ]
    return {longest_prefix(name, SOURCES) for name in names}


def test_imports_run_one_way():
    graph = {module: own_imports(module) for module in SOURCES}
    assert "program.freezing" in graph["optimize.problem"] and len(graph) > 100
    graphlib.TopologicalSorter(graph).prepare()
    height = {module: LAYERS.index(longest_prefix(module, LAYERS)) for module in SOURCES}
    assert [(a, b) for a in graph for b in graph[a] if height[b] > height[a]] == []
    solver = ("optimize", "fitting", "search")
    assert [
        (a, b) for a in graph for b in graph[a] if a.startswith("boosting") and b.startswith(solver)
    ] == []


@pytest.mark.parametrize(
    ("pattern", "homes"),
    [
        (r"\.(jaxpr|eqns|aval)\b|jax\.extend", "program."),
        (r"core\.Tracer", "program.tracing"),
        (r"CpuKernels|PortableKernels|import numba|from numba", "boosting.kernels"),
    ],
)
def test_only_one_place_knows(pattern, homes):
    found = [module for module, source in SOURCES.items() if re.search(pattern, source)]
    assert found and [module for module in found if not module.startswith(homes)] == []


def test_jaxs_private_modules_are_left_alone():
    assert [module for module, source in SOURCES.items() if "jax._src" in source] == []


def test_numba_kernels_stay_in_bounds(run_script):
    printed = run_script(
        """
        import numpy as np, pandas as pd, taylorjax as tj
        from scipy import sparse
        random = np.random.default_rng(0)
        for rows, columns, depth in [(1, 1, 1), (9, 3, 9), (4099, 70, 3), (33_000, 65, 3)]:
            X = pd.DataFrame(random.normal(size=(rows, columns))).mask(random.random((rows, columns)) < 0.1)
            X["few"], X["many"] = (random.integers(levels, size=rows).astype(str) for levels in (5, 256))
            y = random.normal(size=rows)
            forest = tj.boost(tj.losses.squared_error, X, y, rounds=2, max_depth=depth, subsample=0.9, monotone={0: 1})
            print(np.mean((forest.predict(X) - y) ** 2) <= 1.01 * y.var())
        X, y = sparse.random_array((3000, 300), density=0.03, rng=0, format="csr"), random.normal(size=3000)
        X.data[::9] = np.nan
        forest = tj.boost(tj.losses.squared_error, X, y, rounds=2, max_depth=9, subsample=0.9)
        print(np.mean((forest.predict(X) - y) ** 2) < y.var())
        """,
        NUMBA_BOUNDSCHECK="1",
    )
    assert printed.split() == ["True"] * 5
