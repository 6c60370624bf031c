"""Tables as people hold them give the model that a clean array gives."""

import datetime

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from scipy import sparse

import taylorjax as tj

RANDOM = np.random.default_rng(0)
NUMBERS = RANDOM.integers(0, 50, (400, 3)).astype(float)
Y = NUMBERS[:, 0] + 20 * (NUMBERS[:, 1] % 3 == 0) + RANDOM.normal(size=400)


def fit(X, y=Y, **options):
    return tj.boost(tj.losses.squared_error, X, y, **{"rounds": 10, "learning_rate": 0.5} | options)


def people():
    """Strings, nullable integers and dates, each with missing cells."""
    gap = np.arange(400) % 11
    first_day = datetime.datetime(2020, 1, 1)
    return {
        "town": [
            None if g == 0 else ["Ås", "b,c", "<d>"][int(x) % 3]
            for g, x in zip(gap, NUMBERS[:, 1], strict=True)
        ],
        "age": [None if g == 1 else int(x) for g, x in zip(gap, NUMBERS[:, 0], strict=True)],
        "seen": [
            None if g == 2 else first_day + datetime.timedelta(x)
            for g, x in zip(gap, NUMBERS[:, 2], strict=True)
        ],
    }


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    "hold",
    [
        np.asfortranarray,
        read_only,
        jnp.asarray,
        pd.DataFrame,
        pl.DataFrame,
        np.ndarray.tolist,
        np.ma.masked_invalid,
        lambda X: np.repeat(X, 2, axis=1)[:, ::2],
        lambda X: X[::-1].copy()[::-1],
        *(lambda X, t=dtype: X.astype(t) for dtype in ("f2", "f4", ">f8", "i1", "u8", object, str)),
    ],
)
def test_any_array_gives_the_same_model(hold):
    X = hold(NUMBERS)
    np.testing.assert_array_equal(fit(X).predict(X), fit(NUMBERS).predict(NUMBERS))


@pytest.mark.parametrize("hold", [list, pd.Series, pl.Series, pa.array, jnp.asarray, pd.DataFrame, np.vstack])
def test_any_y_gives_the_same_model(hold):
    def squared(y, F):
        return (y - F) ** 2

    whole = np.round(Y).astype(int)
    expected = tj.boost(squared, NUMBERS, whole.astype(float), rounds=3).predict(NUMBERS)
    np.testing.assert_array_equal(
        tj.boost(squared, NUMBERS, hold(whole), rounds=3).predict(NUMBERS), expected
    )


@pytest.mark.parametrize(
    "hold",
    [
        dict,
        pl.DataFrame,
        pa.table,
        lambda data: pd.DataFrame(data, dtype=object),
        lambda data: pd.DataFrame(data).convert_dtypes(),
        lambda data: pd.DataFrame(data).convert_dtypes(dtype_backend="pyarrow"),
        lambda data: pd.DataFrame(data).astype({"town": "category", "seen": "datetime64[s]"}),
        lambda data: pd.DataFrame(data).assign(seen=lambda frame: frame["seen"].dt.tz_localize("UTC")),
        lambda data: pl.DataFrame(data).cast({"town": pl.Categorical, "seen": pl.Date}),
        lambda data: pa.table(data | {"town": pa.array(data["town"]).dictionary_encode()}),
    ],
)
def test_any_frame_gives_the_same_model(hold):
    plain, X = pd.DataFrame(people()), hold(people())
    expected = fit(plain).predict(plain)
    np.testing.assert_array_equal(fit(X).predict(plain), expected)
    np.testing.assert_array_equal(fit(plain).predict(X), expected)
    assert np.corrcoef(expected, Y)[0, 1] > 0.9


def test_columns_match_by_name_and_categories_by_value():
    X = pd.DataFrame(people())
    forest = fit(X)
    other = X[["seen", "age", "town"]].assign(extra=[[1]] * len(X))
    other["town"] = pd.Categorical(other["town"], categories=["unused", "b,c", "Ås", "<d>"])
    np.testing.assert_array_equal(forest.predict(other), forest.predict(X))
    np.testing.assert_array_equal(forest.predict(X.assign(town="new")), forest.predict(X.assign(town=None)))
    assert forest.predict(X[:0]).shape == (0,)


def test_numbered_categories_match_plain_numbers():
    X = pd.DataFrame({"code": NUMBERS[:, 1].astype(int) % 3})
    forest = fit(X.astype("category"))
    np.testing.assert_array_equal(forest.predict(X.astype(float)), forest.predict(X.astype("category")))


@pytest.mark.parametrize(
    "x",
    [
        1_700_000_000 + np.arange(4),
        np.datetime64("2024-01-01T00:00:00") + np.arange(4),
        np.array([-np.inf, -1e308, 1e308, np.inf]),
        np.array([0, 1e-300, 2e-300, np.nan]),
        1 + np.arange(4) * np.finfo(float).eps,
    ],
)
def test_close_and_extreme_values_are_told_apart(x):
    forest = fit(x.repeat(5), np.arange(4).repeat(5), rounds=1, learning_rate=1, l2=0)
    np.testing.assert_allclose(forest.predict(x), np.arange(4), atol=1e-9)


def test_a_rare_flag_in_a_long_table_can_be_split():
    x = np.zeros(600_000)
    x[[7, 123_456]] = 1
    np.testing.assert_allclose(fit(x, x, rounds=1, learning_rate=1, l2=0).predict([0, 1]), [0, 1], atol=1e-9)


def test_useless_columns_change_nothing():
    X = pd.DataFrame(NUMBERS).assign(constant=1, absent=np.nan, nothing=None, one_label="a")
    np.testing.assert_array_equal(fit(X).predict(X), fit(NUMBERS).predict(NUMBERS))
    np.testing.assert_allclose(fit(X[["constant", "absent"]]).predict(X), Y.mean())


@pytest.mark.parametrize("rows", [1, 2, 3, 7])
def test_tiny_tables_work_with_defaults(rows):
    fitted = tj.boost(tj.losses.squared_error, NUMBERS[:rows], Y[:rows]).predict(NUMBERS)
    assert Y[:rows].min() - 5 <= fitted.min() <= fitted.max() <= Y[:rows].max() + 5


@pytest.mark.parametrize("levels", [255, 256, 3000, 70_000])
def test_many_categories_are_learnt_and_useless_ones_are_not(levels):
    random = np.random.default_rng(levels)
    rows = max(20_000, 4 * levels)
    real, useless = random.integers(0, levels, (2, rows))
    effect = random.normal(size=levels)
    X = pd.DataFrame({"real": real, "useless": useless}).astype("category")
    forest = fit(X, effect[real] + random.normal(size=rows), rounds=40, learning_rate=0.1, max_depth=3)
    fresh = X.assign(useless=random.permutation(useless))
    # No estimate of a level's effect beats its posterior mean.
    best = np.mean(1 / (1 + np.bincount(real)[real]))
    assert np.mean((forest.predict(fresh) - effect[real]) ** 2) < 1.25 * best + 0.02


def test_a_continued_forest_learns_new_categories_and_ranges():
    old = pd.DataFrame({"kind": ["a", "b"] * 50, "size": np.repeat([0, 1], 50)})
    new = pd.DataFrame({"size": np.repeat([5, 6], 50), "kind": ["A", "b"] * 50})
    first = fit(old, old["size"] + (old["kind"] == "a"), rounds=30)
    second = fit(new, new["size"] * 2 + 3 * (new["kind"] == "A"), rounds=30, start=first, max_depth=3)
    np.testing.assert_allclose(second.predict(new), new["size"] * 2 + 3 * (new["kind"] == "A"), atol=1e-6)
    np.testing.assert_array_equal(second.predict(old, trees=30), first.predict(old))


@pytest.mark.parametrize(
    ("X", "message"),
    [
        (sparse.eye_array(400, dtype=complex), "real numbers"),
        (np.zeros((400, 2, 2)), "rows and columns"),
        (np.zeros((400, 0)), "no columns"),
        (np.zeros((400, 2), complex), "complex"),
        ({"a": [1, "?"] * 200}, "'a' mixes kinds of value, such as 1 and '\\?'"),
        ({"a": [1] * 400, "b": [1]}, "differ in length"),
        (pd.DataFrame(NUMBERS, columns=list("aab")), "'a'"),
        (pl.DataFrame({"a": [[1]] * 400}), "a column of its own"),
        (pl.LazyFrame({"a": Y}), "collect"),
    ],
)
def test_unusable_tables_are_refused(X, message):
    with pytest.raises((TypeError, ValueError), match=message):
        fit(X)


def test_tables_that_do_not_match_the_forest_are_refused():
    X = pd.DataFrame(people())
    forest = fit(X)
    for other, message in [
        (X.drop(columns="age"), r"lacks the columns \['age'\]"),
        (X.assign(age="old"), "'age' held numbers"),
        (X.assign(seen=3.0), "'seen' held dates"),
        (X.assign(town=1), "'town' held labels"),
        (NUMBERS[:, :2], "2 columns"),
    ]:
        with pytest.raises(ValueError, match=message):
            forest.predict(other)
