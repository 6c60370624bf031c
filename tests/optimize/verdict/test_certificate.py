"""Seeded properties: the verdict is a function of the loss and the point, whatever the method, start or units."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import taylorjax as tj
from taylorjax.optimize.verdict.status import Status

METHODS = [tj.Newton(), tj.Newton(damping=0), tj.NewtonCG(), tj.LBFGS(), tj.GradientDescent(0.05)]
REDUNDANT, FADING, UNBOUNDED, REGULAR, DEGENERATE, WELLS = KINDS = range(6)


def loss(theta, kind, centre, turn, units, factor):
    """Two ordinary coordinates and a third of some kind, turned, moved and rescaled."""
    x = turn @ (theta / units - centre)
    third = [
        0 * x[2],
        jnp.exp(-jnp.where(kind == FADING, x[2], 0)),
        x[2] ** 3,
        x[2] ** 2,
        x[2] ** 4,
        (x[2] ** 2 - 1) ** 2,
    ]
    return factor * (jnp.sqrt(1 + x[0] ** 2) + (x[1] - jnp.sin(x[0])) ** 2 + jnp.stack(third)[kind])


def cases(seed, count):
    rng = np.random.default_rng(seed)
    for number in range(count):
        turn = np.linalg.qr(rng.normal(size=(3, 3)))[0] if rng.integers(2) else np.eye(3)
        centre = rng.normal(size=3)
        yield centre + rng.normal(size=3), (np.array(number % len(KINDS)), centre, turn)


def run(start, shape, method=METHODS[0], units=(1.0, 1.0, 1.0), factor=1.0, **options):
    return tj.minimize(loss, start * np.array(units), (*shape, np.array(units), factor), method, **options)


def truth(shape):
    return Status.DIVERGED if shape[0] in (FADING, UNBOUNDED) else Status.CONVERGED


@pytest.mark.parametrize("method", [tj.Newton(), tj.NewtonCG(), tj.LBFGS()], ids=str)
def test_the_verdict_is_right_and_a_restart_keeps_it(method):
    for start, shape in cases(0, 60):
        first = run(start, shape, method)
        assert first.status is truth(shape), shape
        assert run(np.asarray(first.theta), shape, method).status is first.status, shape


def test_every_method_gives_one_point_the_same_verdict():
    seen = set()
    for number, (start, shape) in enumerate(cases(1, 60)):
        arrived = run(start, shape, METHODS[number % 5], max_steps=300 if number % 7 else 3)
        verdicts = {run(np.asarray(arrived.theta), shape, method, max_steps=0).success for method in METHODS}
        assert verdicts == {arrived.success}, shape
        seen |= verdicts
    assert seen == {True, False}


def test_units_do_not_change_the_verdict():
    rng = np.random.default_rng(2)
    for start, shape in cases(2, 60):
        *units, factor = 10 ** rng.uniform(-30, 30, 4)
        scaled = run(start, shape, units=units, factor=factor)
        assert scaled.status is truth(shape), shape
        if shape[0] == REGULAR:
            np.testing.assert_allclose(scaled.theta / np.array(units), shape[1], rtol=1e-7)


@pytest.mark.parametrize("method", METHODS[::2], ids=str)
@pytest.mark.parametrize("tol", [1e-2, 1e-5])
def test_tol_bounds_the_relative_error(method, tol):
    for start, (_, centre, turn) in cases(3, 20):
        small = centre * [1, 1e-2, 1e-4]
        result = run(start - centre, (np.array(REGULAR), small, turn), method, tol=tol)
        assert result.success
        np.testing.assert_allclose(result.theta, small, rtol=1.2 * tol)


def test_lanes_get_the_verdicts_of_plain_calls():
    starts, shapes = jax.tree.map(lambda *parts: np.stack(parts), *cases(4, 36))
    statuses = jax.vmap(run)(starts, shapes).status
    assert statuses.tolist() == [truth(shape) for _, shape in cases(4, 36)]
