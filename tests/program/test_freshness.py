"""A call sees the loss as it is now, wherever it keeps its numbers, and JAX's caches do not grow for it."""

import gc
import threading
import types

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import taylorjax as tj
from taylorjax.inputs.copies import aligned_zeros
from taylorjax.program.freezing import freeze

RATE = 1.0
settings = types.ModuleType("settings")


class Model:
    shared = 1.0

    def __init__(self):
        self.own, self.table = 1.0, np.ones(2)

    def step(self, total, _):
        return total + RATE * self.own * self.shared * self.table[1] * settings.rate, None


def value(fn):
    return float(jax.jit(lambda f: f(0.0))(freeze(fn, 0.0)))


def test_every_place_that_a_scan_can_read(monkeypatch):
    model, settings.rate = Model(), 1.0
    step = model.step

    def total(x):
        return lax.scan(step, x, None, 3)[0]

    changes = [
        lambda: monkeypatch.setitem(globals(), "RATE", 2.0),
        lambda: monkeypatch.setattr(Model, "shared", 2.0),
        lambda: setattr(model, "own", 2.0),
        lambda: setattr(settings, "rate", 2.0),
        lambda: model.table.fill(2),
    ]
    assert value(total) == 3
    for count, change in enumerate(changes, 1):
        change()
        assert value(total) == 3 * 2**count


@pytest.mark.parametrize(
    "nest",
    [
        jax.jit,
        jax.checkpoint,
        lambda add: lambda x: lax.cond(x == 0, add, add, x),
        lambda add: lambda x: lax.while_loop(jnp.logical_not, add, x),
        lambda add: lambda x, body=(lambda _, x: add(x)): lax.fori_loop(0, 1, body, x),
    ],
)
@pytest.mark.parametrize("picklable", [True, False])
def test_every_kind_of_nesting(nest, picklable):
    state = {"rate": 1.0, "other": None if picklable else threading.Lock()}
    fn = nest(lambda x: x + state["rate"])
    assert value(fn) == 1
    state["rate"] = 5.0
    assert value(fn) == 5


def test_a_loop_inside_a_derivative_rule():
    slope = [1.0]

    def step(total, _):
        return total + slope[0], None

    fn = jax.custom_jvp(lambda x: x**2)
    fn.defjvp(lambda x, t: (x[0] ** 2, lax.scan(step, 0.0, None, 2)[0] * x[0] * t[0]))
    assert tj.minimize(fn, 1.0, tol=0, max_steps=0).gradient == 2
    slope[0] = 4.0
    assert tj.minimize(fn, 1.0, tol=0, max_steps=0).gradient == 8


@pytest.mark.parametrize(
    "entry",
    [
        lambda loss: tj.minimize(loss, 0),
        lambda loss: tj.minimize(loss, 0, method=tj.Optax(optax.adam, learning_rate=0.1), max_steps=1),
        lambda loss: tj.grid_search(loss, 0, 1, 2),
    ],
)
def test_calls_with_new_data_leave_nothing_in_jaxs_caches(entry):
    def step(level, y):
        return jnp.where(y > 0, level + y, level), None

    def fit(y):
        entry(lambda x: jnp.logaddexp(x, -x) + (lax.scan(step, x, y)[0] - 9) ** 2)

    counts = []
    for _ in range(3):
        for y in np.random.default_rng(len(counts)).normal(size=(60, 5)):
            fit(y)
        gc.collect()
        counts.append(len(gc.get_objects()))
    assert counts[2] - counts[1] < 60 * 50  # a new context for each call leaves several hundred objects


def noisy(draw):
    return lambda x: jnp.sum((x - draw()) ** 2)


def test_numpy_randomness_is_refused_every_time_and_a_seeded_draw_is_not():
    generator = np.random.default_rng(0)
    assert tj.minimize(lambda x: jnp.sum((x - np.random.default_rng(0).random(3)) ** 2), 0).success

    def step(total, _):
        return total + np.random.normal(), None

    def batch(x):
        return jnp.sum((x - generator.random(3)) ** 2)

    for loss in batch, batch, noisy(np.random.rand), lambda x: lax.scan(step, x, None, 2)[0] ** 2:
        with pytest.raises(ValueError, match="random numbers"):
            tj.minimize(loss, 0)
    with pytest.raises(ValueError, match="random numbers"):
        tj.boost(lambda y, F: (y - F + generator.normal()) ** 2, [0, 1], [0, 1])


def test_results_that_are_kept_keep_their_data(monkeypatch):
    monkeypatch.setattr("taylorjax.search.grid.KEPT_LOSSES", 1)
    closed, passed = np.ones(10**6), aligned_zeros((16,), float)

    def loss(x, passed):
        return jnp.mean((x - closed) ** 2) + passed.sum()

    model, grid = tj.expand(loss, 0.0, args=(passed,)), tj.grid_search(loss, 0, 1, 2, (passed,))
    closed[:], passed[:] = 3, 1
    assert model(0.0) == 1 and grid.losses.tolist() == [1, 0]
