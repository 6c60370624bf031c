import contextlib
import os
import subprocess
import sys
import textwrap

import jax
import pytest

import taylorjax  # noqa: F401 (turns on double precision before any test makes an array)

os.environ["MPLBACKEND"] = "agg"
_compiled = []
jax.monitoring.register_event_duration_secs_listener(
    lambda event, _, **details: event.endswith("backend_compile_duration") and _compiled.append(details)
)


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
