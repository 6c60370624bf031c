"""Input as people hold it works, and bad input is told why it does not."""

import collections
import pickle

import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import polars as pl
import pytest

import taylorjax as tj

X = np.array([[1.0, 0], [1, 1], [1, 2], [1, 200]])
Y = np.array([1.0, 3, 2, 250])
BETA = np.linalg.lstsq(X, Y)[0]


def squares(beta, X, y):
    return jnp.sum((-y + X @ beta) ** 2)


def read_only(array):
    array = np.asfortranarray(np.repeat(array, 2, axis=0))[::2]
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "data",
    [
        (X.tolist(), Y.tolist()),
        (X.astype(np.uint8), Y.astype(np.uint8)),
        (X.astype(object), Y.astype(">f8")),
        (read_only(X), read_only(Y)),
        (pd.DataFrame(X), pd.Series(Y, index=[13, 12, 11, 10])),
        (pd.DataFrame(X).astype({0: bool, 1: "Int64"}), pd.Series(Y).astype("Float64")),
        (pl.DataFrame(X), pl.Series(Y)),
    ],
)
def test_data_in_any_container(data):
    np.testing.assert_allclose(tj.minimize(squares, [0, 0], data).theta, BETA)


def test_named_columns_and_arguments_that_are_not_data():
    def loss(beta, frame, column, power):
        return jnp.sum((frame[column] - beta[0] * np.ones(len(frame)) - beta[1] * frame.x) ** power)

    frame = pd.DataFrame({"x": X[:, 1], "y": Y, "label": list("abcd")})
    np.testing.assert_allclose(tj.minimize(loss, pd.Series([0, 0]), (frame, "y", 2)).theta, BETA)


@pytest.mark.parametrize("y", [np.ma.masked_equal(Y, 3), pd.Series([1, None, 2, 3], dtype="Int64")])
def test_missing_data_is_a_bad_start(y):
    result = tj.minimize(squares, [0, 0], (X, y))
    assert result.status is tj.Status.BAD_START and "NaN" in result.message


Line = collections.namedtuple("Line", "level slopes")


def test_everything_comes_back_shaped_like_theta():
    def loss(theta):
        line = theta["line"]
        return (line.level - 1) ** 2 + jnp.sum((line.slopes - 2) ** 2) + (theta["rest"][0] - 3) ** 2

    start = {"line": Line(0, np.zeros((1, 2), np.float32)), "rest": (True, None)}
    result = pickle.loads(pickle.dumps(tj.minimize(loss, start, upper={"rest": 2.5}, trace=True)))
    assert result.success and result.names == [
        "line.level",
        "line.slopes[0, 0]",
        "line.slopes[0, 1]",
        "rest.0",
    ]
    slopes = result.theta["line"].slopes
    assert (slopes.shape, slopes.dtype, result.theta["rest"]) == ((1, 2), np.float32, (2.5, None))
    assert result.gradient["rest"][0] == -1
    assert result.trace.epsilon["line"].slopes.shape == (result.steps + 1, 1, 2)
    assert result.trace.to_frame()["line.level"].iloc[-1] == pytest.approx(1)


def bowl(x):
    return jnp.sum(x**2)


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"loss": lambda x: x**2}, ValueError, r"scalar.*\(2,\).*jnp.sum"),
        ({"loss": lambda x: (bowl(x), x)}, TypeError, "loss must return real numbers.*tuple"),
        ({"loss": lambda x: None}, TypeError, "NoneType"),
        ({"loss": lambda x: jnp.sum(x > 0)}, TypeError, "returned int"),
        ({"loss": lambda x: np.exp(x).sum()}, TypeError, "jnp.exp"),
        ({"loss": lambda x: x[0] if x[0] > 0 else x[1]}, TypeError, "jnp.where"),
        ({"loss": 3.0}, TypeError, "function of theta"),
        ({"loss": squares, "args": (X, Y[:3])}, TypeError, "shapes"),
        ({"loss": squares, "args": (X[:0], Y[:0])}, ValueError, "empty"),
        ({"theta0": []}, ValueError, "theta0 is empty"),
        ({"theta0": {"a": [1, np.nan]}}, ValueError, r"a\[1\] is nan"),
        ({"theta0": "1"}, TypeError, "real numbers"),
        ({"theta0": 1j}, TypeError, "real numbers"),
        ({"theta0": np.ones(2, np.float16)}, TypeError, "float32"),
        ({"theta0": np.ones(5001)}, ValueError, "NewtonCG"),
        ({"theta0": np.ones(5001), "method": tj.NewtonCG(), "covariance": True}, ValueError, "5,000"),
        ({"theta0": np.ones(10**5), "method": tj.LBFGS(), "trace": True}, ValueError, "Lower max_steps"),
        ({"lower": [0, 3], "upper": 2}, ValueError, r"lower must not exceed upper.*theta\[1\]"),
        ({"lower": np.nan}, ValueError, "NaN"),
        ({"lower": np.inf}, ValueError, "no finite value"),
        ({"upper": [1, 2, 3]}, ValueError, "upper must be shaped like theta0"),
        ({"theta0": {"a": 1}, "lower": {"b": 0}}, ValueError, "no 'b'"),
        ({"fixed": [0, 2]}, ValueError, "booleans"),
        ({"fixed": True, "lower": 5}, ValueError, "outside its bounds"),
        ({"covariance": "robust"}, TypeError, "covariance must be True or False"),
        ({"trace": 5}, TypeError, "trace must be"),
        ({"tol": -1}, ValueError, "tol must be"),
        ({"max_steps": 2.5}, TypeError, "max_steps"),
        ({"max_steps": -1}, ValueError, "max_steps"),
        ({"method": "BFGS"}, TypeError, r"tj.LBFGS\(\)"),
        ({"method": tj.Newton}, TypeError, "method must be"),
        ({"method": tj.Newton(damping=-1)}, ValueError, "damping"),
        ({"method": tj.Newton(damping="yes")}, ValueError, "damping"),
        ({"method": tj.Newton(shrinkage=0)}, ValueError, "shrinkage"),
        ({"method": tj.GradientDescent(0)}, ValueError, "step_size"),
        ({"method": tj.GradientDescent([0.1, 0.2])}, ValueError, "vmap"),
        ({"method": tj.LBFGS(memory=0)}, ValueError, "memory"),
        ({"method": tj.Optax(optax.adam, learning_rate=-1)}, ValueError, "learning_rate"),
        ({"method": tj.Optax("adam")}, TypeError, "optax.adam"),
    ],
)
def test_bad_arguments_name_the_cause(arguments, error, words):
    with pytest.raises(error, match=words):
        tj.minimize(**{"loss": bowl, "theta0": [1, 2]} | arguments)


def test_no_residuals():
    with pytest.raises(ValueError, match="empty"):
        tj.least_squares(lambda x: x * np.zeros(0), 1)


def test_labelled_bounds_follow_their_labels():
    start, upper = pd.Series({"a": 0.0, "b": 0.0}), pd.Series({"b": 1.5, "a": np.inf})
    result = tj.minimize(lambda theta: jnp.sum((theta - 3) ** 2), start, upper=upper)
    np.testing.assert_allclose(result.theta, [3, 1.5])


@pytest.mark.parametrize("fixed", [[0], [1, 0], 1.0])
def test_numbers_are_not_taken_for_flags(fixed):
    with pytest.raises(ValueError, match="booleans"):
        tj.minimize(lambda theta: jnp.sum(theta**2), [1, 1], fixed=fixed)


def test_a_frame_of_one_column_may_not_broadcast_against_a_vector():
    with pytest.raises(ValueError, match="broadcast to 3 × 3"):
        tj.least_squares(lambda b, y: y - b * np.arange(3), 0, args=(pd.DataFrame({"y": [0, 2, 4]}),))
