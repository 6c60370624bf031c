"""A bad start says which it was."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

import taylorjax as tj

X = np.arange(1.0, 9)
GAP = np.where(X == 6, np.nan, X)


def line(b, x, height):
    return height - b * x


@pytest.mark.parametrize(
    ("residuals", "args", "words"),
    [
        (line, (X, GAP), "height is NaN or missing at row 5"),
        (line, (X, np.where(X == 2, np.inf, X)), "loss is infinite.*height is infinite at row 1"),
        (lambda b: line(b, GAP, X), (), "GAP is NaN or missing at row 5"),
        (
            lambda b, d: line(b, d["x"], d["y"]),
            (pd.DataFrame({"unused": np.nan, "x": X, "y": GAP}),),
            r"d\['y'\] is NaN.*row 5",
        ),
        (lambda b, d: line(b, *d["xy"].T), ({"xy": np.c_[X, GAP]},), r"d\['xy'\] is NaN.*row 5, column 1"),
        (lambda b, x: line(jnp.log(b - 2), x, x), (X,), "the loss is NaN at theta0"),
    ],
)
def test_the_data_or_the_loss(residuals, args, words):
    result = tj.least_squares(residuals, 1, args)
    assert result.status is tj.Status.BAD_START and re.search(words, result.message)


@pytest.mark.parametrize(
    ("term", "words"),
    [
        (jnp.sqrt, "its derivative with respect to scale is inf"),
        (lambda x: jnp.sqrt(x**2), "its derivative with respect to scale is nan"),
        (lambda x: x + jnp.abs(x) ** 0.9, "its derivative with respect to scale"),
    ],
)
def test_a_derivative_names_its_parameter(term, words):
    result = tj.minimize(lambda t: (t["level"] - 1) ** 2 + term(t["scale"]), {"level": 0, "scale": 0})
    assert result.status is tj.Status.BAD_START and words in result.message


def test_each_lane_has_its_own_cause():
    results = jax.vmap(lambda x: tj.minimize(lambda x: x - 2 * jnp.sqrt(x) + 1 / (x - 5) ** 2, x))(
        jnp.array([-1, 0, 5, 1.0])
    )
    for message, words in zip(
        results.message, ["loss is NaN", "to theta is -inf", "infinite", "Converged"], strict=True
    ):
        assert words in message


@pytest.mark.parametrize(
    ("loss", "lower", "expected"),
    [
        (lambda b: jnp.linalg.norm(b) ** 2 - b @ np.array([2.0, 4.0]), None, [1, 2]),
        (lambda v: jnp.sum((jnp.sqrt(v) ** 2 - np.array([1, 2])) ** 2), 0, [1, 2]),
        (lambda x: jnp.sum(jnp.abs(x) ** 1.5 - 1.5 * x), None, [1, 1]),
    ],
)
def test_a_start_where_only_autodiff_has_no_derivative_fits(loss, lower, expected):
    result = tj.minimize(loss, [0, 0], lower=lower)
    assert result.success
    np.testing.assert_allclose(result.theta, expected, rtol=1e-7)
