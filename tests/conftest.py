import contextlib
import gc
import os
import subprocess
import sys
import textwrap

import jax
import numpy as np
import pandas as pd
import pytest

import taylorjax as tj

os.environ["MPLBACKEND"] = "agg"
_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **details: event.endswith("backend_compile_duration") and _compiled.append(details)
)


@pytest.fixture(autouse=True, scope="module")
def release_compiled_programs():
    """Each holds memory mappings, and the whole suite's would pass Linux's limit for one process."""
    yield
    if len(_compiled) > 100:
        _compiled.clear()
        jax.clear_caches()
        gc.collect()


@pytest.fixture(autouse=True)
def close_figures():
    yield
    if pyplot := sys.modules.get("matplotlib.pyplot"):
        pyplot.close("all")


@pytest.fixture
def compilations():
    """`with compilations() as compiled:` lists the programs that XLA compiles in the block."""

    @contextlib.contextmanager
    def watch():
        first, compiled = len(_compiled), []
        yield compiled
        compiled.extend(_compiled[first:])
        jax.jit(lambda x: x + 1)(0)
        assert len(_compiled) > first + len(compiled), "JAX no longer reports what it compiles"

    return watch


@pytest.fixture
def run_script():
    """Run Python source on the CPU in a fresh process with more environment variables, and return what it prints."""

    def run(source, **environment):
        command = [sys.executable, "-c", textwrap.dedent(source)]
        done = subprocess.run(
            command,
            env=os.environ | {"JAX_PLATFORMS": "cpu"} | environment,
            capture_output=True,
            text=True,
            timeout=240,
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def _table(rows, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": random.normal(size=rows),
            "gaps": np.where(random.random(rows) < 0.3, np.nan, random.integers(0, 4, rows)),
            "colour": pd.Categorical(random.choice(["red", "green", "a\nb", 'say "$"', None], rows)),
            "shop": pd.Categorical(random.integers(-5, 300, rows)),
        }
    )
    signal = (
        np.sin(2 * frame.age)
        + frame.gaps.isna() * (1 + frame.age)
        + frame.colour.isin(["red", "a\nb"])
        + frame.shop.astype(int) % 3 / 2
    )
    return frame, signal.to_numpy() + 0.3 * random.normal(size=rows)


@pytest.fixture(scope="session")
def table():
    """Numbers, missing cells, a few categories and many, with a target that depends on them all."""
    return _table(3000, 0)


@pytest.fixture(scope="session")
def forests(table):
    X, y = table
    options = {"rounds": 6, "max_depth": 4, "learning_rate": 0.3}
    first = tj.boost(tj.losses.squared_error, X[:2900], y[:2900], **options)
    classes = tj.boost(tj.losses.softmax, X, np.digitize(y, [0.7, 1.8]), **options)
    mixing = np.array([[1.0, 0.5, 0.0], [-0.25, 2.0, 1.0], [0.0, 0.3, 1.0]])
    return {
        "squared": first,
        "continued": tj.boost(tj.losses.squared_error, X, y, start=first, **options),
        "binary": tj.boost(tj.losses.log_loss, X, y > 1, **options),
        "classes": classes,
        "mixed": tj.Forest(**classes.__getstate__() | {"mixing": mixing, "link": "log"}),
        "no trees": tj.boost(tj.losses.squared_error, X, y, **options | {"rounds": 0}),
    }
