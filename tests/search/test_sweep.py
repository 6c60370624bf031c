import io
import pickle
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import taylorjax as tj


def cubic(theta):
    return 2 - 3 * theta + 4 * theta**2 + 2 * theta**3


def descend(nu, start):
    return tj.minimize(cubic, start, method=tj.GradientDescent(nu), max_steps=300)


@pytest.fixture(scope="module")
def descents():
    return tj.sweep(descend, start=[1, -3, 0], nu=[0.001, 0.05, 0.08, 0.2])


def test_each_lane_is_the_single_run(descents):
    assert descents.results.theta.shape == descents.shape == (3, 4)
    for i, j in np.ndindex(3, 4):
        alone = descend(descents.grids["nu"][j], descents.grids["start"][i])
        assert (descents.results.status[i, j], descents.results.steps[i, j]) == (alone.status, alone.steps)
        assert descents.results.theta[i, j] == pytest.approx(alone.theta)


def test_best_ignores_failed_lanes_and_prefers_fewer_steps(descents):
    best, results = pickle.loads(pickle.dumps(descents)).best, descents.results
    assert results.loss.min() < best.loss == pytest.approx(1.5138451)
    assert best.nu == best["nu"] == best.settings["nu"] == 0.08
    assert best.result.steps == results.steps[results.success].min()
    with pytest.raises(ValueError, match=r"No lane succeeded.*12 DIVERGED"):
        _ = tj.sweep(descend, start=[-3, -4, -5], nu=[0.1, 0.2, 0.3, 0.4]).best
    assert tj.sweep(lambda x: jnp.log(x) ** 3, x=[-1.0, 0.0, 2.0, 0.5]).best.x == 0.5


def test_the_frame_is_tidy(descents):
    frame = descents.to_frame()
    assert list(frame) == ["start", "nu", "theta", "loss", "steps", "status", "success"]
    assert frame.query("start == -3").status.tolist() == ["DIVERGED"] * 4
    assert frame.set_index(["start", "nu"]).steps[0, 0.05] == descents.results.steps[2, 1]
    assert repr(descents) == "Sweep(3 start × 4 nu: 4 CONVERGED, 4 MAX_STEPS, 4 DIVERGED)"


def test_grids_of_vectors_pytrees_and_keys():
    def run(w, p, key):
        return {"w": w * p["a"], "loss": jax.random.uniform(key) + p["b"].sum()}

    keys = jax.random.split(jax.random.key(0), 5)
    swept = tj.sweep(run, w=[[1, 2], [3, 4]], p=[{"a": 1, "b": [0.0]}, {"a": 2.5, "b": [-1.0]}], key=keys)
    draws = jax.vmap(jax.random.uniform)(keys)
    np.testing.assert_allclose(swept.results["loss"][0], draws + np.array([[0], [-1]]))
    assert swept.best.index == (0, 1, draws.argmin())
    row = swept.to_frame().iloc[-1].drop("loss").to_dict()
    assert row == {
        "w[0]": 3,
        "w[1]": 4,
        "p.a": 2.5,
        "p.b[0]": -1,
        "key": 4,
        "result.w[0]": 7.5,
        "result.w[1]": 10,
    }


def test_a_million_lanes_keep_their_order():
    swept = tj.sweep(lambda a, b: 1009 * a + b, a=range(997), b=np.arange(1009))
    np.testing.assert_array_equal(swept.results.ravel(), np.arange(997 * 1009))


def test_new_values_neither_compile_nor_go_stale(descents, compilations):
    scale = [2.0]

    def run(x):
        return scale[0] * x

    assert tj.sweep(run, x=np.ones(100)).results[0] == 2
    scale[0] = 3.0
    with compilations() as compiled:
        assert tj.sweep(run, x=np.ones(110)).results[0] == 3
        tj.sweep(descend, start=[1, 0], nu=np.linspace(0.01, 0.1, 6))
    assert not compiled
    with compilations() as compiled:
        tj.sweep(run, x=np.ones((100, 13)))
    assert compiled


def test_under_jit_and_grad(monkeypatch):
    class Terminal(io.StringIO):
        def isatty(self):
            return True

    def total(c):
        return tj.sweep(lambda a, b: c * a * b, a=[1.0, 2.0], b=[c, 3.0]).results.sum()

    monkeypatch.setattr(sys, "stderr", Terminal())
    assert jax.jit(jax.grad(total))(5.0) == 3 * (2 * 5 + 3)
    assert jax.jit(lambda: tj.sweep(lambda a: -a, a=[1, 2]))().best.a == 2
    assert sys.stderr.getvalue() == ""


@pytest.mark.parametrize(
    ("run", "grids", "message"),
    [
        (descend, {}, "needs a grid"),
        (descend, {"nu": 0.1, "start": [1]}, "nu must be a list"),
        (descend, {"nu": [], "start": [1]}, "nu has no values"),
        (descend, {"nu": ["fast"], "start": [1]}, "nu must be numbers"),
        (descend, {"nu": [0.1, None], "start": [1]}, "nu must be numbers"),
        (descend, {"nu": [0.1], "start": [[1], [1, 2]]}, "start must .* shape"),
        (descend, {"nu": [0.1]}, "missing .* 'start'"),
        (descend, {"nu": range(10**5), "start": range(10**5)}, "10,000,000,000 lanes"),
        (descend, {"nu": [0.1], "start": [1], "devices": 1000}, "devices=1000"),
        (lambda a: a * jnp.ones(10**6), {"a": np.ones(10**5)}, "GiB"),
        (lambda a: None, {"a": [1]}, "must return"),
        (lambda a: 1 if a > 0 else 2, {"a": [1]}, "jnp.where"),
        (tj.boost, {"l2": [1.0]}, "GridSearchCV"),
        (lambda l2: tj.boost(tj.losses.squared_error, [1, 2], [1, 2], l2=l2), {"l2": [1.0]}, "GridSearchCV"),
    ],
)
def test_bad_input(run, grids, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tj.sweep(run, **grids)


def test_two_devices_float32_progress_and_ctrl_c(run_script):
    printed = run_script(
        """
        import io, os, signal, sys, threading
        import jax, numpy as np, taylorjax as tj

        # Both chunks must be in flight at once to pass the barrier.
        barrier = threading.Barrier(2, timeout=120)
        def meet(x):
            barrier.wait()
            return x
        def run(x):
            return jax.pure_callback(meet, jax.typeof(x), x, vmap_method="broadcast_all") * 2
        compiled = []
        jax.monitoring.register_event_duration_secs_listener(lambda event, _, **k: compiled.append(event))
        results = tj.sweep(run, x=np.arange(7.0), devices=2).results
        print(results.tolist(), results.dtype, sum(e.endswith("backend_compile_duration") for e in compiled))

        square = lambda t: (t - 0.25) ** 2
        print(tj.grid_search(square, 0, 1).theta, tj.expand(square, 1.25, 3).derivatives[2])
        print(abs(tj.surrogate_search(square, 0, 1, 10, "quadratic").theta - 0.25) < 1e-4)

        class Terminal(io.StringIO):
            def isatty(self):
                return True
            def write(self, text):
                if "lane" in text and "lane" not in self.getvalue():
                    threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
                return super().write(text)
        sys.stderr = Terminal()
        endless = lambda a, b: jax.lax.fori_loop(0, 1000, lambda _, x: jax.numpy.sin(x), a + b)
        try:
            tj.sweep(endless, a=np.ones(10**4), b=np.ones(10**4))
        except KeyboardInterrupt:
            print("stopped", "sweep" in sys.stderr.getvalue())
        """,
        JAX_NUM_CPU_DEVICES="2",
        JAX_ENABLE_X64="0",
    )
    assert printed.splitlines() == [
        "[0.0, 2.0, 4.0, 6.0, 8.0, 10.0, 12.0] float32 2",
        "0.25 2.0",
        "True",
        "stopped True",
    ]


def test_a_range_past_the_limit_is_refused_without_being_listed():
    with pytest.raises(ValueError, match="lanes; the limit"):
        tj.sweep(lambda s: s, s=range(10**15))
