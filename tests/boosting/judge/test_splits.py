"""Which rows are held out, and what counts as one row."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold, TimeSeriesSplit

import taylorjax as tj
from taylorjax.estimators import BoostingRegressor

SQUARED = tj.losses.squared_error
RANDOM = np.random.default_rng(0)
X, NEW = RANDOM.normal(size=(2, 1200, 3))
Y = X[:, 0] + 2 * RANDOM.normal(size=len(X))


def error(forest):
    return np.std(forest.predict(NEW) - NEW[:, 0])


@pytest.mark.parametrize("rows", [RANDOM.integers(1200, size=1200), np.arange(1200).repeat(3)])
def test_copies_of_a_row_stay_together(rows):
    assert error(tj.boost(SQUARED, X[rows], Y[rows])) < 0.65


def test_rows_that_agree_by_chance_are_learnt():
    level, price = RANDOM.integers(60, size=1200), RANDOM.normal(size=60)
    table = pd.DataFrame({"product": level.astype(str)})
    assert np.std(tj.boost(SQUARED, table, price[level]).predict(table) - price[level]) < 0.3


def test_groups_keep_repeated_subjects_from_being_memorised():
    subject = np.arange(300).repeat(4)
    X_seen, y = X[subject] + 0.01 * RANDOM.normal(size=X.shape), Y[subject] + 0.1 * RANDOM.normal(size=1200)
    names = pd.Series(subject).map("subject {}".format)
    leaky, grouped = tj.boost(SQUARED, X_seen, y), tj.boost(SQUARED, X_seen, y, groups=names)
    by_splitter = BoostingRegressor(validation=GroupKFold(4)).fit(X_seen, y, groups=subject).forest_
    assert max(error(grouped), error(by_splitter)) < 0.75 * error(leaky)
    sampled = tj.boost(SQUARED, X_seen, y, groups=subject, rounds=9, subsample=0.5).trees.rows.sum(1)
    assert not (sampled % 4).any() and len(set(sampled)) > 3


def test_a_splitter_chooses_the_rounds_and_then_all_the_rows_are_fitted():
    options = {"learning_rate": 0.1, "subsample": 1, "colsample": 1, "min_leaf": 5, "l2": 1}
    splits = list(TimeSeriesSplit(3).split(X))
    forest = tj.boost(SQUARED, X, Y, validation=TimeSeriesSplit(3), **options)
    alone = [
        tj.boost(SQUARED, X[a], Y[a], rounds=forest.rounds, validation=(X[b], Y[b]), **options)
        for a, b in splits
    ]
    curve = np.mean([each.history["validation"] for each in alone], axis=0)
    np.testing.assert_allclose(forest.history["validation"][: forest.rounds], curve[:-1])
    whole = tj.boost(SQUARED, X, Y, rounds=forest.rounds, **options)
    assert forest.rounds > 3 and np.ptp(forest.predict(NEW) - whole.predict(NEW)) < 1e-9
    np.testing.assert_array_equal(
        tj.boost(SQUARED, X, Y, validation=splits, **options).predict(X), forest.predict(X)
    )


def test_max_rounds_limits_the_search():
    forest = tj.boost(SQUARED, X, X[:, 0], max_rounds=37)
    assert forest.rounds == 37 == len(forest.history["validation"]) - 1


def test_tallies_are_divided_among_the_folds():
    cell, chance = np.arange(12).repeat(2), RANDOM.uniform(0.1, 0.9, 12)
    hits = RANDOM.binomial(500, chance)
    forest = tj.boost(
        tj.losses.log_loss, cell, np.tile([1, 0], 12), np.column_stack([hits, 500 - hits]).ravel()
    )
    np.testing.assert_allclose(forest.predict_response(np.arange(12)), hits / 500, atol=0.03)


def test_the_scale_of_weights_changes_nothing_when_the_rounds_are_chosen():
    table = pd.DataFrame(X, columns=list("abc")).assign(id=RANDOM.integers(100, size=1200).astype(str))
    weights = RANDOM.integers(1, 5, 1200)
    light, heavy = (tj.boost(SQUARED, table, Y, weights * scale).predict(table) for scale in (1, 1024))
    np.testing.assert_allclose(heavy, light, atol=1e-6)


@pytest.mark.parametrize("rounds", [None, 100])
def test_light_rows_form_a_leaf(rounds):
    flag = np.arange(1200) % 20 == 0
    forest = tj.boost(
        SQUARED, np.column_stack([flag, X[:, 0]]), 9.0 * flag, np.where(flag, 1e-2, 1), rounds=rounds
    )
    np.testing.assert_allclose(forest.predict([[0, 0], [1, 0]]), [0, 9], atol=0.5)


def test_a_continued_forest_is_not_judged_by_rows_that_it_has_learnt(tmp_path):
    y = Y + 3 * np.sin(2 * X[:, 1])
    whole, order = tj.boost(tj.losses.quantile(0.9), X, y), RANDOM.permutation(1200)
    tj.boost(tj.losses.quantile(0.9), X, y, max_rounds=whole.rounds // 3).save(tmp_path / "early")
    continued = tj.boost(tj.losses.quantile(0.9), X[order], y[order], start=tj.load(tmp_path / "early"))
    y_new = NEW[:, 0] + 3 * np.sin(2 * NEW[:, 1]) + 2 * RANDOM.normal(size=1200)
    assert "validation" not in continued.history and 0.5 < continued.rounds / whole.rounds < 2
    assert np.mean(y_new < continued.predict(NEW)) == pytest.approx(0.9, abs=0.03)
    assert "validation" in tj.boost(tj.losses.quantile(0.9), NEW, y_new, start=whole).history


def test_a_continued_forest_draws_new_samples():
    first = tj.boost(SQUARED, X, Y, rounds=5, subsample=0.5)
    drawn = tj.boost(SQUARED, X, Y, rounds=5, subsample=0.5, start=first).trees.rows.sum(1)
    assert (drawn[:5] != drawn[5:]).any()
