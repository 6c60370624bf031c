"""A sparse X gives the model of the dense one."""

import jax
import numpy as np
import pandas as pd
import pytest
import xgboost
from scipy import sparse
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

import taylorjax as tj
from taylorjax.boosting import kernels
from taylorjax.boosting.kernels.cpu import Scanner
from taylorjax.estimators import BoostingClassifier


def table(seed=0, gaps=True, rows=3000):
    """Rare numbers of both signs, flags, a half-full column, an empty one, and stored zeros."""
    random = np.random.default_rng(seed)
    X = random.normal(size=(rows, 120)) * (random.random((rows, 120)) < 0.03)
    X[:, 0], X[:, 2], X[:, 60:] = random.normal(size=rows) * (random.random(rows) < 0.5), 0, X[:, 60:] != 0
    X[:, 3] = 1 + random.integers(0, 3, rows) * (random.random(rows) < 0.9) - (random.random(rows) < 0.1)
    y = X[:, :70] @ random.normal(size=70) + 0.3 * random.normal(size=rows)
    if gaps:
        X[::17, 1], y[::17] = np.nan, y[::17] + 2
    stored = sparse.csr_array(X)
    stored.data[::50] = 0
    return stored, y


@pytest.fixture
def growers(monkeypatch):
    used, choose = [], kernels.for_growing

    def recording(*args):
        used.append(type((chosen := choose(*args))[0]))
        return chosen

    monkeypatch.setattr(kernels, "for_growing", recording)
    return used


def assert_same(first, second):
    jax.tree.map(np.testing.assert_array_equal, first.binning, second.binning)
    np.testing.assert_array_equal(first.trees.column, second.trees.column)
    np.testing.assert_array_equal(first.trees.moves, second.trees.moves)
    np.testing.assert_allclose(first.trees.value, second.trees.value, atol=1e-9)


@pytest.mark.parametrize(
    ("loss", "options"),
    [
        (tj.losses.squared_error, {"rounds": 10, "subsample": 0.7, "colsample": 0.5, "min_leaf": 3}),
        (tj.losses.squared_error, {"max_rounds": 20, "weights": np.arange(3000) % 4}),
        (
            tj.losses.huber(),
            {"rounds": 10, "monotone": {0: 1, 1: -1}, "interactions": [range(30), range(20, 90)]},
        ),
    ],
)
def test_the_model_is_the_dense_one(loss, options, growers):
    X, y = table()
    dense, thin = tj.boost(loss, X.toarray(), y, **options), tj.boost(loss, X, y, **options)
    assert growers[0] is not Scanner and growers[-1] is Scanner
    assert_same(dense, thin)
    new = table(1)[0]
    np.testing.assert_array_equal(dense.predict(new), dense.predict(new.toarray()))
    assert thin.predict(new[5]) == thin.predict(new[[5]])[0] == thin.predict(new)[5]
    assert thin.predict(new[:0]).shape == (0,)


def test_every_format_and_a_fuller_table(growers):
    X, y = table(gaps=False, rows=400)
    X = (X[:, :8] * 4).astype(np.int16)
    expected = tj.boost(tj.losses.squared_error, X.toarray(), y, rounds=3, max_depth=3)
    cells = X.tocoo()
    halves = np.concatenate([cells.data - 1, np.ones_like(cells.data)])
    repeated = sparse.coo_array((halves, np.tile(cells.coords, 2)), X.shape)
    for form in X.tocsc(), sparse.csr_matrix(X), X.todok(), X.tolil(), repeated, X.astype(np.float32):
        assert_same(expected, tj.boost(tj.losses.squared_error, form, y, rounds=3, max_depth=3))
    assert Scanner not in growers and repeated.nnz == 2 * cells.nnz
    assert np.ptp(tj.boost(tj.losses.squared_error, sparse.csr_array((400, 8)), y, rounds=2).predict(X)) == 0
    with pytest.raises(ValueError, match="real numbers"):
        tj.boost(tj.losses.squared_error, X * 1j, y)


def test_edges_from_a_sample_of_many_rows_are_the_dense_ones():
    random = np.random.default_rng(2)
    X = random.lognormal(size=(120_000, 4)) * (random.random((120_000, 4)) < [0.5, 0.01, 0.002, 0.00002])
    fits = [
        tj.boost(tj.losses.squared_error, x, X @ [1, 3, 5, 90], rounds=3) for x in (X, sparse.csc_array(X))
    ]
    assert_same(*fits)


def test_deep_trees_on_a_small_table_are_scanned_to_the_same_forest(table, growers, monkeypatch):
    options = {"rounds": 3, "max_depth": 8, "subsample": 0.8}
    stored = tj.boost(tj.losses.squared_error, *table, **options)
    monkeypatch.setattr(kernels, "STORE_BYTES", 0)
    assert_same(stored, tj.boost(tj.losses.squared_error, *table, **options))
    assert growers[0] is not Scanner and growers[-1] is Scanner


def test_validation_and_continuing_mix_the_two_forms():
    (X, y), (held, answers) = table(), table(1)
    first = tj.boost(tj.losses.squared_error, X, y, rounds=10, validation=(held.toarray(), answers))
    second = tj.boost(tj.losses.squared_error, X.toarray(), y, rounds=10, validation=(held, answers))
    np.testing.assert_allclose(first.history["validation"], second.history["validation"])
    np.testing.assert_array_equal(first.witnesses, second.witnesses)
    assert "validation" not in tj.boost(tj.losses.squared_error, X, y, start=second, max_rounds=5).history


def test_saving_explaining_and_export(tmp_path):
    X, y = table(gaps=False)
    tj.boost(tj.losses.squared_error, X, y, rounds=10).save(tmp_path / "forest")
    forest = tj.load(tmp_path / "forest")
    np.testing.assert_allclose(forest.shap_values(X[:50]).sum(1), forest.predict(X[:50]))
    for form in X, X.toarray():  # XGBoost takes the absent cells for missing
        np.testing.assert_allclose(
            forest.to_xgboost().predict(xgboost.DMatrix(form)), forest.predict(X), atol=1e-4
        )
    with pytest.raises(ValueError, match="absent cells for NaN"):
        tj.boost(tj.losses.squared_error, *table(), rounds=1).to_xgboost()
    dense = tj.boost(tj.losses.squared_error, table()[0].toarray(), table()[1], rounds=1)
    with pytest.raises(ValueError, match="absent cells for NaN"):
        tj.boost(tj.losses.squared_error, X, y, rounds=1, start=dense).to_xgboost()
    with pytest.raises(ValueError, match="Explain fewer"):
        forest.shap_values(sparse.csr_array((5_000_000, 120)))


def test_a_one_hot_pipeline():
    random = np.random.default_rng(0)
    X = pd.DataFrame({"town": random.integers(0, 60, 2000), "job": random.choice(list("abcdef"), 2000)})
    y = np.where((X.town < 3) | (X.job == "b"), "yes", "no")
    model = make_pipeline(OneHotEncoder(), BoostingClassifier(rounds=30)).fit(X, y)
    assert model.score(X, y) == 1


def test_memory_follows_the_stored_cells_and_devices_agree(run_script):
    printed = run_script(
        """
        import resource, numpy as np, taylorjax as tj
        from scipy import sparse
        X = sparse.random_array((200_000, 60_000), density=2e-5, rng=0, format="csr")
        y = X[:, :3000].sum(1)
        forest = tj.boost(tj.losses.squared_error, X, y, rounds=3)
        print(np.mean((forest.predict(X) - y) ** 2) < y.var(), resource.getrusage(0).ru_maxrss < 1_500_000)
        try:
            tj.boost(tj.losses.squared_error, sparse.hstack([X, X]), y, rounds=3, max_depth=1, devices=2)
        except ValueError as error:
            print("byte for every cell" in str(error))
        X, y = X[:20_000, :300], y[:20_000]
        one, two = (tj.boost(tj.losses.squared_error, X, y, rounds=3, devices=n).predict(X) for n in (1, 2))
        print(np.abs(one - two).max() < 1e-9 < one.std())
        """,
        JAX_NUM_CPU_DEVICES="2",
    )
    assert printed.split() == ["True"] * 4
