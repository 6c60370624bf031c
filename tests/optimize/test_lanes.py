"""The ways of running many lanes. The accelerator's works on any device."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import taylorjax as tj
from taylorjax.optimize import lanes


@pytest.mark.parametrize("method", [tj.Newton(), tj.GradientDescent(0.1)])
def test_finishing_stragglers_apart_changes_no_lane(method, monkeypatch):
    def run(start):
        result = tj.minimize(lambda x: 2 - 3 * x + 4 * x**2 + 2 * x**3, start, method=method, max_steps=60)
        return result.status, result.steps, jnp.clip(result.theta, -3, 3)

    starts = np.append(np.linspace(-2, 1.5, 99), np.nan)
    expected = np.array(jax.vmap(run)(np.append(0, starts)))[:, 1:]  # another size, so that JAX batches anew
    assert len(np.unique(expected[0])) >= 3
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(lanes, "_MANY_LANES", 50)
    monkeypatch.delattr(lanes.Batch, "in_chunks")
    status, steps, theta = jax.vmap(run)(starts)
    np.testing.assert_array_equal(status, expected[0])
    np.testing.assert_allclose(theta, expected[2], atol=1e-12)
    assert (
        np.abs(steps - expected[1]).sum() <= 2
    )  # batched arithmetic rounds differently, which may cost a step


@pytest.mark.parametrize(("backend", "rows"), [("cpu", 3000), ("gpu", 3001)])  # JAX batches each size anew
def test_lanes_that_step_in_chunks_end_as_they_do_alone(backend, rows, monkeypatch):
    y = np.random.default_rng(0).normal(1, 1, rows)

    def run(nu):
        return tj.minimize(
            lambda m: jnp.mean((y - m) ** 2) / 2, 0.0, method=tj.GradientDescent(nu), max_steps=200
        )

    alone = [run(nu) for nu in (0.01, 0.7, 2.0, 50.0)]
    assert len({each.message for each in alone}) == 4
    monkeypatch.setattr(jax, "default_backend", lambda: backend)
    together = jax.vmap(run)(np.tile([0.01, 0.7, 2.0, 50.0], 25))
    np.testing.assert_array_equal(together.status, [each.status for each in alone] * 25)
    np.testing.assert_allclose(together.theta[::4], y.mean() * (1 - 0.99**200))
    np.testing.assert_allclose(together.theta[1::4], y.mean(), rtol=1e-7)
