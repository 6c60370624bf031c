import dataclasses
import json
import sys

import numpy as np
import pytest
import xgboost


def margins(booster, X):
    return booster.predict(xgboost.DMatrix(X, enable_categorical=True), output_margin=True)


def test_xgboost_gives_the_same_scores_and_responses(forest, table):
    X, booster = table[0], forest.to_xgboost()
    np.testing.assert_allclose(margins(booster, X), forest.predict(X), atol=3e-6)
    np.testing.assert_allclose(booster.inplace_predict(X), forest.predict_response(X), rtol=1e-5, atol=3e-6)


def test_single_rows_of_codes_agree(forest, table, coded):
    booster, X = forest.to_xgboost(), coded(forest)[:64]
    one_by_one = np.concatenate([booster.inplace_predict(row[None], predict_type="margin") for row in X])
    np.testing.assert_allclose(one_by_one, forest.predict(table[0][:64]), atol=3e-6)


def test_categories_are_matched_by_name(forests, table):
    X, forest = table[0][:200].copy(), forests["continued"]
    expected = forest.predict(X)
    for name in ("colour", "shop"):
        used = X[name].cat.remove_unused_categories()
        X[name] = used.cat.reorder_categories(list(used.cat.categories)[::-1])
    np.testing.assert_allclose(margins(forest.to_xgboost(), X), expected, atol=3e-6)


def test_rounds_stay_rounds_through_xgboosts_own_files(forests, table, tmp_path):
    forests["mixed"].to_xgboost().save_model(tmp_path / "model.ubj")
    booster = xgboost.Booster(model_file=tmp_path / "model.ubj")
    assert booster.num_boosted_rounds() == 6
    early = booster.inplace_predict(table[0], iteration_range=(0, 2), predict_type="margin")
    np.testing.assert_allclose(early, forests["mixed"].predict(table[0], 2), atol=3e-6)


def test_cover_is_in_rows(forests):
    model = json.loads(forests["binary"].to_xgboost().save_raw("json"))
    assert {tree["sum_hessian"][0] for tree in model["learner"]["gradient_booster"]["model"]["trees"]} == {
        3000
    }


def test_a_split_of_missing_from_all_numbers_holds_for_extremes(fit_numbers):
    x = np.tile([np.nan, 1.0, 2.0], 20)
    X, forest = fit_numbers(x, np.isnan(x))
    X[1:5, 0] = -np.inf, np.inf, -1e38, 1e38
    np.testing.assert_allclose(forest.to_xgboost().inplace_predict(X), forest.predict(X), atol=1e-6)


def test_column_names_stay_text(forests, table):
    names = ["größe [m]", "a<b", "line\nbreak", '"$\\']
    forest = forests["squared"]
    features = tuple(
        dataclasses.replace(f, name=n) for f, n in zip(forest.schema.features, names, strict=True)
    )
    renamed = dataclasses.replace(forest, schema=dataclasses.replace(forest.schema, features=features))
    booster = renamed.to_xgboost()
    assert booster.feature_names == names
    scores = booster.inplace_predict(table[0].set_axis(names, axis=1))
    np.testing.assert_allclose(scores, forest.predict(table[0]), atol=3e-6)


@pytest.mark.parametrize(
    ("shift", "target", "cause"),
    [
        (1_700_000_000, lambda x: x, "'x0' in float32.*collide"),
        (0, lambda x: x + 1e9, "start value .* swamps the leaves"),
        (0, lambda x: x * 1e60, "range of float32"),
        (0, lambda x: x * 1e-60, "range of float32"),
    ],
)
def test_what_float32_cannot_hold_is_refused_but_still_explained(fit_numbers, shift, target, cause):
    x = np.repeat([0.0, 1.0], 30)
    X, forest = fit_numbers(x + shift, target(x))
    with pytest.raises(ValueError, match=cause):
        forest.to_xgboost()
    scores = forest.predict(X)
    np.testing.assert_allclose(forest.shap_values(X)[:, 0], scores - scores.mean(), rtol=1e-5)


def test_a_missing_extra_is_named(forests, table, monkeypatch):
    monkeypatch.setitem(sys.modules, "xgboost", None)
    with pytest.raises(ImportError, match="'xgboost' extra"):
        forests["squared"].to_xgboost()
    with pytest.raises(ImportError, match="'shap' extra"):
        forests["squared"].shap_values(table[0])
