import jax
import numpy as np
import pytest

import taylorjax as tj


@pytest.mark.parametrize("name", ["continued", "mixed", "no trees"])
def test_scores_under_jit_and_vmap(forests, table, coded, name):
    forest = forests[name]
    X, expected = coded(forest, labels=True)[:50], forest.predict(table[0][:50])
    np.testing.assert_allclose(jax.jit(tj.Forest.predict)(forest, X), expected, atol=1e-12)
    np.testing.assert_allclose(jax.jit(jax.vmap(forest.predict))(X), expected, atol=1e-12)


def test_a_traced_forest_scores_a_frame(forests, table):
    forest, X = forests["binary"], table[0][:50]
    traced = jax.jit(lambda forest: forest.predict_response(X))(forest)
    np.testing.assert_allclose(traced, forest.predict_response(X), atol=1e-12)


def test_vmap_over_rows_of_one_feature_gives_one_score_each():
    x = np.arange(60.0)[:, None]
    forest = tj.boost(tj.losses.squared_error, x, x % 7, rounds=6, max_depth=4)
    np.testing.assert_allclose(jax.vmap(forest.predict)(x), forest.predict(x), strict=True)
    assert forest.predict(x[:1, 0]).shape == (1,)


def test_one_row_in_any_form(forests, table):
    forest, X = forests["classes"], table[0]
    for index in range(8):
        row, expected = X.iloc[index], forest.predict(X)[index]
        for form in (row, row[::-1].to_dict(), row.tolist(), row.to_numpy()):
            np.testing.assert_array_equal(forest.predict(form), expected, strict=True)
