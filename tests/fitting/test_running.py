"""Compiling, batching, sharding, exporting and interrupting."""

import gc
import re
import signal
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import taylorjax as tj
from taylorjax.fitting import compiled

target = 1.5


def towards_target(x):
    return jnp.cosh(x - target)


def test_never_stale_and_never_compiled_again(compilations, monkeypatch):
    assert tj.minimize(towards_target, 0, method=tj.Newton(shrinkage=0.99)).theta == pytest.approx(1.5)
    monkeypatch.setitem(globals(), "target", -4)
    with compilations() as compiled:
        result = tj.minimize(towards_target, 1.0, method=tj.Newton(shrinkage=0.999), tol=1e-7, max_steps=77)
    assert result.theta == pytest.approx(-4) and not compiled
    with compilations() as compiled:
        tj.minimize(lambda x: towards_target(x) ** 3, 0)
    assert compiled


@pytest.mark.parametrize("make", [tj.GradientDescent, lambda rate: tj.Optax(optax.sgd, learning_rate=rate)])
def test_new_step_sizes_data_and_bounds_do_not_compile(make, compilations):
    def fit(rate, data, upper):
        return tj.minimize(lambda m, y: jnp.sum((y - m) ** 2), 0, (data,), make(rate), upper=upper).theta

    assert fit(0.1, np.array([1.0, 2.0]), 9) == pytest.approx(1.5)
    with compilations() as compiled:
        theta = fit(0.2, [5.0, 7.0], 5.5)
    assert theta == 5.5 and not compiled
    with compilations() as compiled:
        fit(0.02, np.ones(13), 9)
    assert compiled


def test_fits_leave_neither_data_nor_endless_solvers_behind():
    def fit(data):
        return tj.minimize(lambda m: jnp.sum((data - m) ** 2), 0)

    fit(jnp.ones(5))
    data = jnp.arange(5.0)
    watched, before = weakref.ref(data), len(jax.live_arrays())
    for _ in range(200):
        fit(data)
    del data
    gc.collect()
    assert watched() is None and len(jax.live_arrays()) <= before
    assert compiled._solver.cache_info().maxsize is not None


@pytest.mark.parametrize("rows", [3, 9000], ids=["one by one", "in chunks"])
def test_lanes_keep_their_own_data_status_and_trace(rows):
    data = np.random.default_rng(0).normal(size=(17, rows))
    data[4, 0] = np.nan

    def fit(y):
        loss = lambda m: jnp.sum((y - m) ** 2)  # noqa: E731
        return tj.minimize(loss, 1, method=tj.GradientDescent(0.4 / rows), max_steps=40, trace=True)

    result = jax.vmap(fit)(data)
    np.testing.assert_array_equal(result.status, np.where(np.arange(17) == 4, tj.Status.BAD_START, 0))
    np.testing.assert_allclose(np.delete(result.theta - data.mean(axis=1), 4), 0, atol=1e-8)
    lane = jax.tree.map(lambda leaf: leaf[-1], result)
    assert lane.trace.theta[lane.steps] == lane.theta and np.isnan(lane.trace.loss[lane.steps + 1 :]).all()
    assert len(str(lane.trace).splitlines()) == lane.steps + 2 and "16 CONVERGED" in repr(result)


def test_a_long_run_stops_on_ctrl_c():
    def run(steps):
        return tj.minimize(towards_target, 0, method=tj.GradientDescent(1e-12), tol=0, max_steps=steps)

    run(1)
    previous = signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    try:
        with pytest.raises(KeyboardInterrupt) as caught:
            run(2 * 10**9)
    finally:
        signal.signal(signal.SIGALRM, previous)
    frame = next(entry for entry in caught.traceback if entry.frame.code.raw is compiled._in_bursts.__code__)
    assert frame.locals["state"].steps < 2 * 10**9


@pytest.mark.parametrize("fit", [tj.minimize, tj.least_squares])
def test_lowers_for_cuda_with_no_host_callback(fit):
    def solve(y):
        return fit(lambda t: jnp.sum((t - y) ** 2), np.zeros(3), lower=0, covariance=True).standard_errors

    module = jax.export.export(jax.jit(jax.vmap(solve)), platforms=["cuda"])(np.ones((4, 3))).mlir_module()
    calls = re.findall(r"custom_call @(\w+)", module)
    assert "stablehlo.while" in module and calls and all(call.startswith("cu") for call in calls)


def test_sharded_data_in_single_precision(run_script):
    printed = run_script(
        """
        import jax, jax.numpy as jnp, numpy as np, taylorjax as tj

        rows = jax.NamedSharding(jax.sharding.Mesh(np.array(jax.devices()), "rows"), jax.P("rows"))
        X = np.random.default_rng(0).normal(size=(1000, 2))
        data = jax.device_put((X, np.exp(X @ [0.5, -0.25])), rows)

        def fit(X, y):
            return tj.minimize(lambda b, X, y: jnp.sum(jnp.exp(X @ b) - y * (X @ b)), [0, 0], (X, y))

        explicit = jax.NamedSharding(jax.make_mesh((2,), ("rows",)), jax.P("rows"))
        result = fit(*jax.device_put(data, explicit))
        program = jax.jit(fit).lower(*data).compile().as_text()
        assert "all-reduce" in program and "all-gather" not in program
        print(result.status, result.theta.dtype, *np.round(result.theta, 4))
        """,
        JAX_ENABLE_X64="0",
        JAX_NUM_CPU_DEVICES="2",
    )
    assert printed.split() == ["CONVERGED", "float32", "0.5", "-0.25"]
