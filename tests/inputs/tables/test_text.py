"""Columns that look like one thing and mean another give the clean model, or an error that names the cell."""

import jax
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import taylorjax as tj

RANDOM = np.random.default_rng(0)
DAY = RANDOM.integers(0, 300, 600)
DATES = pd.Series(pd.Timestamp("2021-03-01") + pd.to_timedelta(DAY, "D"))
GROUP = np.arange(600) % 3


def fit(column, y=DAY, **options):
    return tj.boost(
        tj.losses.squared_error, {"x": column}, y, **{"rounds": 3, "learning_rate": 1, "l2": 0} | options
    )


def with_cell(texts, cell):
    return [*texts[:7], cell, *texts[8:]]


@pytest.mark.parametrize(
    ("column", "words"),
    [
        (with_cell(DAY.astype(str), "n/a"), "numbers as text, with 'n/a' at row 7"),
        (with_cell((DAY / 7).astype(str), "<0.1"), "'<0.1' at row 7"),
        (with_cell(GROUP.astype(str), "?"), r"'\?' at row 7"),
        ([f"{day},5" for day in DAY], "numbers as text"),
        ([f"${day * 1000:,}" for day in DAY], "numbers as text"),
        (DATES.dt.strftime("%d/%m/%Y"), "dates as text"),
        (DATES.dt.strftime("%b %d, %Y"), "dates as text"),
        (with_cell(DATES.astype(str), "unknown"), "dates as text, with 'unknown' at row 7"),
    ],
)
@pytest.mark.parametrize("hold", [pd.Series, pl.Series])
def test_ambiguous_text_is_refused_until_it_is_declared(column, words, hold):
    with pytest.raises(ValueError, match=f"'x' holds.*{words}"):
        fit(hold([str(cell) for cell in column]))
    assert fit(pd.Categorical(column)).schema.features[0].kind == "category"


@pytest.mark.parametrize(
    "column",
    [
        with_cell([f"{day * 300:05}" for day in DAY], "unknown"),
        with_cell([f"{90000 + day}" for day in DAY], "K1A 0B1"),
        DAY.astype(str),
        np.array(["2", "4", "5more"])[GROUP],
        np.array(["2010-11", "2011-12", "2012-13"])[GROUP],
        [f"1.2.{day}" for day in DAY],
    ],
)
def test_codes_are_ordinary(column):
    assert fit(column).schema.features[0].kind == "category"


@pytest.mark.parametrize(
    "column",
    [
        DATES.astype(str),
        DATES.dt.strftime("%Y-%m-%dT02:00:00+02:00"),
        DATES.dt.to_period("D"),
        pd.PeriodIndex(DATES, freq="D"),
        list(DATES.dt.to_period("D")),
    ],
)
def test_dates_in_other_forms(column):
    expected = fit(DATES).predict({"x": DATES})
    np.testing.assert_array_equal(fit(column).predict({"x": DATES}), expected)
    np.testing.assert_array_equal(fit(DATES).predict({"x": column}), expected)


def test_numbers_that_come_as_text_later():
    forest = fit(DAY)
    np.testing.assert_array_equal(forest.predict({"x": DAY.astype(str)}), forest.predict(DAY))
    with pytest.raises(ValueError, match=r"'x' held numbers.*'-' at row 7"):
        forest.predict({"x": with_cell(DAY.astype(str), "-")})
    with pytest.raises(ValueError, match=r"y holds numbers as text.*'-' at row 7"):
        fit(DAY, with_cell(DAY.astype(str), "-"))


LONG = 2**60 + np.arange(3)


@pytest.mark.parametrize(
    ("trained", "given"),
    [
        (["New York", "Köln", "Rome"], ["new  york ", "KO\u0308LN", "\tRome"]),
        (["aa", "Aa", "AA"], [" aa", "Aa ", "AA"]),
        ([501, 7, 30], ["00501", "7.0", " 30"]),
        ([False, True, 2], ["False", "TRUE", "2"]),
        (LONG, LONG),
        (LONG, LONG.tolist()),
        (LONG.astype(str), pl.Series(LONG)),
    ],
)
def test_known_labels_in_another_spelling(trained, given):
    forest = fit(pd.Categorical(trained)[GROUP], GROUP)
    np.testing.assert_allclose(forest.predict({"x": given}), [0, 1, 2], atol=1e-9)
    assert fit(given, [0, 1, 2], start=forest).schema == forest.schema


def test_new_labels_are_missing_and_unclear_ones_refused():
    forest = fit(np.array(["aa", "Aa", "b "])[GROUP], GROUP)
    np.testing.assert_array_equal(forest.predict({"x": ["AA", "c"]}), forest.predict({"x": [None, None]}))
    assert fit(["a", "a ", " a", "b"], [0, 0, 0, 1]).schema.features[0].categories == ("a", "b")
    ids = fit(pd.Categorical(LONG)[GROUP], GROUP)
    np.testing.assert_allclose(ids.predict(LONG[:, None]), [0, 1, 2], atol=1e-9)
    with pytest.raises(ValueError, match="could be any of"):
        ids.predict({"x": LONG.astype(float)})


SIZES = pd.Categorical.from_codes(np.array([0, 1, 3])[GROUP], ["S", "M", "L", "XL"], ordered=True)


@pytest.mark.parametrize(
    "hold", [pd.Series, pa.array, lambda x: pl.Series(list(x), dtype=pl.Enum(list(x.categories)))]
)
def test_ordered_categories(hold, tmp_path):
    forest = fit(hold(SIZES), np.array([0, 8, 6])[GROUP], monotone=pd.Series({"x": 1}), rounds=30)
    forest.save(tmp_path / "forest")
    loaded = tj.load(tmp_path / "forest")
    assert loaded.schema == forest.schema
    forest = fit(SIZES, np.array([0, 8, 6])[GROUP], monotone=[1], start=loaded)
    np.testing.assert_allclose(forest.predict({"x": ["S", "M", "L", "XL"]}), [0, 7, 7, 7], atol=1e-3)
    with pytest.raises(ValueError, match="not monotone"):
        fit(SIZES, start=forest, monotone=[-1])


def test_containers_keep_their_names_and_types():
    table = pa.table({"noise": GROUP, "day": DAY})
    forest = tj.boost(tj.losses.squared_error, table, DAY, rounds=3)
    np.testing.assert_array_equal(forest.predict(table.select([1, 0]).to_batches()[0]), forest.predict(table))
    for column in pd.Categorical(GROUP), pd.CategoricalIndex(GROUP), pa.array(GROUP).dictionary_encode():
        assert fit(column).schema.features[0].kind == "category"
    with pytest.raises(ValueError, match=r"\['extra'\], which the start forest lacks"):
        tj.boost(tj.losses.squared_error, table.append_column("extra", [DAY]), DAY, start=forest)


@pytest.mark.parametrize("dtype", [np.float32, float, int])
def test_an_array_means_the_same_inside_jit(dtype):
    forest = fit(pd.Categorical([20, 3, 1])[GROUP], GROUP)
    rows = np.array([[20], [3], [1], [2], [99]], dtype)
    np.testing.assert_allclose(forest.predict(rows)[:3], [0, 1, 2], atol=1e-9)
    np.testing.assert_allclose(jax.jit(forest.predict)(rows), forest.predict(rows), atol=1e-12)


def test_every_pandas_object_has_its_order_checked():
    x = pd.Series(DAY)
    repeated = x.set_axis(GROUP)
    for X, y, weights in [
        ({"a": x, "b": x[::-1]}, DAY, None),
        (DAY, {"y": x}, x[::-1]),
        ({"a": x}, x[::-1].to_frame(), None),
        (repeated, repeated.sort_index(), None),
    ]:
        with pytest.raises(ValueError, match="index in another order"):
            tj.boost(tj.losses.squared_error, X, y, weights, rounds=1)
