"""What `args` means to the user's function. A frame's own library is the referee."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from jax import lax

import taylorjax as tj
from taylorjax.inputs.arguments import freeze_with_args, one_vector
from taylorjax.inputs.theta import read_theta

FRAME = pd.DataFrame(
    {"a": [1.0, 2, 4, 9], "b": [0, 3, 1, 5], "c": [True, False, True, True]}, index=[7, 5, 6, 4]
)
BETA = np.array([1.0, -2.0, 0.5])


def computed(fn, *args, theta=BETA):
    layout, flat = read_theta(theta)
    return freeze_with_args(
        fn, layout, args, lambda value: one_vector(jax.tree.map(lambda x: 1.0 * x, value)), flat
    ).function(flat)


@pytest.mark.parametrize(
    "fn",
    [
        lambda b, d: d @ b,
        lambda b, d: d.values @ b + d.to_numpy(float)[:, 0] + len(d) + d.shape[1],
        lambda b, d: d.T @ (d["a"] * b[0]),
        lambda b, d: d.mean() * b + d.std() + d.sum(),
        lambda b, d: ((d - d.mean()) / d.std()) @ b,
        lambda b, d: (d - d.mean()).std() * b,
        lambda b, d: (1 - d[["b", "a"]] ** 2) @ b[:2],
        lambda b, d: d.iloc[1:3, :2] @ b[:2] + d.loc[5, "b"],
        lambda b, d: d.drop(columns="a").max(axis=1) * b[0],
        lambda b, d: d[d.a > 1.5].b * b[0],
        lambda b, d: d.groupby("c").a.mean() * b[:2],
        lambda b, d: sum(d[name] * b[i] for i, name in enumerate(d)),
        lambda b, d: (d * b)["b"],
        lambda b, d: d["a"].values * b[0] + d.b.to_numpy() + d.a.shift().fillna(0),
        lambda b, d: (
            b * d.a.std() + (d.a - d.b).var() + np.std(d.a) + d.mean()["b"] + d.a.where(d.c > 0).mean()
        ),
    ],
)
def test_a_frame_behaves_as_one(fn):
    frame = FRAME.astype({"c": float})
    np.testing.assert_allclose(computed(fn, frame), fn(BETA, frame))


@pytest.mark.parametrize(
    "hold", [pd.DataFrame, pl.from_pandas, lambda frame: pa.Table.from_pandas(frame, preserve_index=False)]
)
@pytest.mark.parametrize(
    "fn",
    [
        lambda b, d: jnp.dot(d, b),
        lambda b, d: jnp.asarray(d) @ b,
        lambda b, d: lax.mul(d["a"], b[0]) + d["b"][jnp.arange(4)] * b[1] + d["c"][:, None] @ b[2:],
        lambda b, d: lax.map(lambda row: jnp.stack(row) @ b, (d["a"].at[0].add(0), d["b"], d["c"])),
        lambda b, d: (d * b).values.sum(1),
        lambda b, d: jnp.sum(d * b, axis=1),
        lambda b, d: jax.vmap(lambda row: row @ b)(d),
        lambda b, d: d[:, 0] * b[0] + d["b"] * b[1] + d["c"] * b[2],
        jax.jit(lambda b, d: d["a"] * b[0] + d.b * b[1] + d["c"] * b[2]),
    ],
)
def test_a_frame_serves_as_a_matrix(fn, hold):
    np.testing.assert_allclose(computed(fn, hold(FRAME)), FRAME.to_numpy(float) @ BETA)


def test_numbered_columns_are_columns_and_what_is_unclear_raises():
    np.testing.assert_allclose(computed(lambda b, d: d[0] * b[0], FRAME.set_axis([2, 0, 1], axis=1)), FRAME.b)
    for fn, error, words in [
        (lambda b, d: d[0] * b, KeyError, "0"),
        (lambda b, d: (d * b).mean(), AttributeError, "values.mean"),
        (lambda b, d: d[jnp.arange(2)] @ b, TypeError, r"values\[rows\]"),
        (lambda b, d: d.assign(c="x") @ b, TypeError, r"\['c'\] holds labels such as 'x'"),
        (lambda b, d: d.assign(a=["1", "2", "?", "4"])["a"] * b[0], ValueError, r"'\?' at row 2"),
    ]:
        with pytest.raises(error, match=words):
            computed(fn, FRAME)


def test_whole_numbers_are_floats_unless_integers_are_needed():
    def fn(b, data, seed):
        return (
            b[data["group"]] * data["size"] ** 2
            + 10 ** -data["group2"]
            + 0 * jax.random.normal(jax.random.key(seed))
        )

    data = {"group": np.array([0, 2]), "size": np.array([4, 5]) * 10**9, "group2": np.array([1, 2], np.uint8)}
    for hold in dict, pd.DataFrame, functools.partial(jax.tree.map, jnp.asarray):
        np.testing.assert_allclose(computed(fn, hold(data), np.array(3)), [16e18, 12.5e18])
    np.testing.assert_allclose(jax.jit(lambda data: computed(fn, data, np.array(3)))(data), [16e18, 12.5e18])
    long_ids = 2**60 + np.arange(3)
    np.testing.assert_array_equal(computed(lambda b, ids: b * (ids - ids[0]), long_ids), BETA * [0, 1, 2])
    assert computed(lambda b, x: b * x, np.arange(3), theta=np.float32(BETA)).dtype == np.float32


def test_so_are_a_sweeps():
    swept = tj.sweep(
        lambda k, seed: 10**k + 0 * jax.random.normal(jax.random.key(seed)), k=[-2, 20], seed=range(2)
    )
    np.testing.assert_allclose(swept.results, [[0.01] * 2, [1e20] * 2])
    assert swept.grids["k"].dtype.kind == "i"


def test_a_column_may_not_meet_a_vector_but_kernel_matrices_are_ordinary():
    x = np.arange(5.0)
    for fn in (
        (lambda b, y: y - b[0] * x),
        (jax.jit(lambda b, y: jnp.exp(b[0] * y) / x)),
        (lambda b, y: y @ b[:1, None] - x),
    ):
        with pytest.raises(ValueError, match=r"(y|args.0.) has the shape \(5, 1\)"):
            computed(fn, x[:, None])
    for fn in (
        (lambda b, X: X - X.T),
        (lambda b, X: X - X[:, 0]),
        (lambda b, X: (X - x[None, :]) * jnp.ones(5)),
    ):
        np.testing.assert_array_equal(computed(fn, x[:, None]), (x[:, None] - x).ravel())


def test_the_order_of_every_pandas_object_is_checked():
    for args in (FRAME, FRAME.a.sort_index()), ({"x": FRAME.a, "y": [FRAME.b[::-1]]},):
        with pytest.raises(ValueError, match="index in another order"):
            computed(lambda b, *_: b, *args)
    lagged = computed(lambda b, x, y: b * (x - y), FRAME.a.iloc[1:], FRAME.a.iloc[:-1])
    np.testing.assert_array_equal(lagged, BETA * [1, 2, 5])
    with pytest.raises(ValueError, match="theta0's labels in another order"):
        computed(lambda b, d: d @ b, FRAME, theta=pd.Series(BETA, list("bac")))


def test_the_labels_of_a_series_start_reach_the_result(compilations):
    def fit(start, **options):
        return tj.minimize(lambda b: jnp.sum((b - 2) ** 2), start, trace=True, **options)

    fit(np.zeros(2), upper=3)
    with compilations() as compiled:
        result = fit(pd.Series(0.0, ["const", "income"]), upper={"income": 1})
    assert result.names == ["const", "income"] and "income" in result.summary() and not compiled
    assert result.trace.to_frame()["income"].iloc[-1] == 1
    assert read_theta({"b": pd.Series({"x": 0}), "s": pd.Series([1])})[0].names() == ["b[x]", "s[0]"]
