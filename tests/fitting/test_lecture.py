"""The lecture note's four tables, and the methods in their textbook form."""

import csv
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import taylorjax as tj

with (Path(__file__).parent / "lecture-tables.csv").open() as file:
    ROWS = list(csv.DictReader(file))
TABLES = [ROWS[start : start + 21] for start in range(0, len(ROWS), 21)]
MINIMUM = (np.sqrt(34) - 4) / 6


def cubic(theta):
    return 2 - 3 * theta + 4 * theta**2 + 2 * theta**3


def run(method, start=1, tol=0, max_steps=20):
    return tj.minimize(cubic, start, method=method, tol=tol, max_steps=max_steps, trace=True)


@pytest.mark.parametrize(
    ("method", "table"),
    [
        *zip(map(tj.GradientDescent, (0.01, 0.1, 0.2)), TABLES[:3], strict=True),
        (tj.Newton(damping=0), TABLES[3]),
        (tj.Newton(), TABLES[3]),
    ],
)
def test_every_cell_of_the_tables(method, table):
    result = run(method)
    assert result.steps == 20 and result.theta == result.trace.theta[-1]
    for column in ("nu", "theta", "gradient", "hessian", "epsilon", "loss", "delta"):
        expected = [float(row[column] or "nan") for row in table]
        found = getattr(result.trace, column)
        if found is None:
            assert np.isnan(expected).all()
        else:
            np.testing.assert_allclose(found[: len(table)], expected, atol=0.0051, err_msg=column)


def test_the_trace_prints_as_the_notes_table():
    lines = [line.split() for line in str(run(tj.Newton(damping=0)).trace).splitlines()]
    assert lines[0] == ["iter", "nu", "theta", "gradient", "hessian", "epsilon", "loss", "delta"]
    assert lines[1] == ["0", "NA", "1.00", "11.00", "20.00", "NA", "5.00", "NA"]
    assert lines[3] == ["2", "0.07", "0.31", "0.11", "11.77", "-0.14", "1.51", "0.13"]
    assert list(run(tj.GradientDescent(0.1)).trace.to_frame().index) == list(range(21))


@pytest.mark.parametrize(
    ("damping", "shrinkage", "nu"), [(0, 0.5, 1 / 40), (5, 1, 1 / 25), ("auto", 0.5, 1 / 40)]
)
def test_damping_and_shrinkage(damping, shrinkage, nu):
    trace = run(tj.Newton(damping, shrinkage)).trace
    np.testing.assert_allclose([trace.nu[1], trace.theta[1]], [nu, 1 - 11 * nu])


def test_plain_newton_owns_up_to_a_maximum():
    result = run(tj.Newton(damping=0), start=-1, tol=None)
    assert result.status is tj.Status.NOT_A_MINIMUM and not result.success
    assert result.trace.theta[-1] == pytest.approx(-1.638492)
    assert result.loss == result.trace.loss.min()
    assert "tj.Newton()" in result.message


def test_each_step_size_has_its_own_status():
    sizes = jnp.array([1e-20, 1e-8, 0.01, 0.17, 0.2, 0.5, -1])
    result = jax.vmap(lambda nu: tj.minimize(cubic, 1, method=tj.GradientDescent(nu)))(sizes)
    expected = "STALLED MAX_STEPS CONVERGED CONVERGED MAX_STEPS DIVERGED BAD_START"
    assert [tj.Status(code).name for code in np.asarray(result.status)] == expected.split()
    np.testing.assert_allclose(result.theta[2:4], MINIMUM, rtol=1e-7)
    assert np.isfinite(result.loss).all() and "smaller" in result.message[5]


def test_a_schedule_sets_each_steps_size():
    import optax

    trace = run(tj.GradientDescent(optax.exponential_decay(0.1, 1, 0.5))).trace
    np.testing.assert_allclose(trace.nu[1:4], [0.1, 0.05, 0.025], rtol=1e-6)
    np.testing.assert_allclose(trace.epsilon[1:], -trace.nu[1:] * trace.gradient[:-1], atol=1e-15)
