import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pytest
import sklearn
from scipy import special
from sklearn.base import clone
from sklearn.metrics import r2_score
from sklearn.model_selection import GridSearchCV, KFold, cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import check_estimator

import taylorjax as tj
from taylorjax.estimators import BoostingClassifier, BoostingRegressor
from taylorjax.estimators.probabilities import implied_probabilities

SMALL = {"rounds": 6, "max_depth": 4, "learning_rate": 0.3}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("estimator", [BoostingRegressor, BoostingClassifier])
def test_all_of_scikit_learns_checks(estimator):
    results = check_estimator(estimator(**SMALL))
    passed = {result["check_name"] for result in results if result["status"] == "passed"}
    assert "check_sample_weight_equivalence_on_dense_data" in passed


def test_the_options_and_the_model_are_boosts(forests, table):
    options = {name: p.default for name, p in inspect.signature(tj.boost).parameters.items()}
    options["random_state"] = options.pop("seed")
    own = BoostingRegressor().get_params()
    assert own | {"loss": options["loss"]} == {
        k: v for k, v in options.items() if k not in ("X", "y", "weights", "groups")
    }
    X, y = table
    model = pickle.loads(pickle.dumps(BoostingClassifier(**SMALL).fit(X, y > 1)))
    shuffled = X[X.columns[::-1]].assign(other=1)
    np.testing.assert_array_equal(model.predict_proba(shuffled)[:, 1], forests["binary"].predict_response(X))
    assert model.feature_names_in_.tolist() == list(X)
    assert model.feature_importances_.sum() == pytest.approx(1)


@pytest.mark.parametrize(
    "label",
    [
        lambda high: np.where(high, "yes", "no"),
        lambda high: pd.Series(np.where(high, "yes", "no"), dtype="category"),
        lambda high: pl.Series(np.where(high, "yes", "no")),
        lambda high: pd.Series(high, dtype="boolean"),
        lambda high: np.where(high, 7, -1).astype(object),
        lambda high: np.where(high, 2.5, 0.5),
        lambda high: np.datetime64("2020-01-01") + high.astype(int),
    ],
)
def test_labels_of_any_type(forests, table, label):
    X, y = table
    model = BoostingClassifier(**SMALL).fit(X, label(y > 1), X_val=X[:50], y_val=label(y[:50] > 1))
    assert model.predict(X).tolist() == np.asarray(label(forests["binary"].predict(X) > 0)).tolist()
    assert len(model.forest_.history["validation"]) == 7


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({}, ["a", None, "b"], "missing at row 1"),
        ({}, pd.Series(["a", "b", None]), "missing at row 2"),
        ({}, ["a", np.nan, "b"], "missing at row 1"),
        ({}, ["a", 1, "b"], "mixes kinds"),
        ({}, ["a", "a", "a"], "two classes"),
        ({"loss": tj.losses.focal()}, [0, 1, 2], "for two classes"),
        ({}, [0, 1, 1], r"labels that y lacks: \[5\]"),
    ],
)
def test_bad_labels_are_named(options, y, message):
    with pytest.raises(ValueError, match=message):
        BoostingClassifier(**options).fit(np.eye(3), y, X_val=np.eye(3), y_val=[0, 1, 5])


def groups(counts):
    """Two groups of rows with these counts of each class, and one row of each group."""
    x = np.repeat([0.0, 1.0], np.sum(counts, axis=1))
    y = np.concatenate([np.repeat(range(len(row)), row) for row in counts])
    return np.tile(x[:, None], 4), y, np.tile([[0.0], [1.0]], 4)


@pytest.mark.parametrize(
    ("loss", "counts"),
    [
        (lambda y, F: jnp.exp(-(2 * y - 1) * F), [[45, 5], [15, 35]]),
        (tj.losses.focal(), [[45, 5], [15, 35]]),
        (lambda y, F: jnp.sum(((jnp.arange(3) == y) - F) ** 2), [[35, 10, 5], [5, 15, 30]]),
    ],
)
def test_probabilities_are_true_under_any_loss(loss, counts):
    X, y, each = groups(counts)
    model = BoostingClassifier(loss, **SMALL | {"rounds": 80}).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(each), np.divide(counts, 50), atol=1e-4)
    assert model.predict(each).tolist() == np.argmax(counts, axis=1).tolist()


def test_a_hand_written_softmax_implies_softmax_even_at_extreme_scores():
    F = np.random.default_rng(0).normal(size=(60, 5)) * np.geomspace(0.01, 500, 60)[:, None]
    p = implied_probabilities(tj.losses.Loss(lambda y, F: jax.nn.logsumexp(F) - F[y]), F, 5)
    np.testing.assert_allclose(p, special.softmax(F, axis=1), atol=1e-9)


def test_hinge_loss_classifies_but_claims_no_probabilities():
    X, y, each = groups([[45, 5], [15, 35]])
    model = BoostingClassifier(lambda y, F: jnp.maximum(0, 1 - (2 * y - 1) * F), **SMALL).fit(X, y)
    assert model.predict(each).tolist() == [0, 1]
    assert not hasattr(model, "predict_proba") and not hasattr(sklearn.clone(model), "predict_proba")
    assert hasattr(BoostingClassifier(lambda y, F: jnp.exp((1 - 2 * y) * F)), "predict_proba")


def test_exposure_follows_the_folds(table):
    X, random = table[0], np.random.default_rng(0)
    exposure = random.uniform(0.1, 3, len(X))
    y = pd.DataFrame({"claims": random.poisson(exposure * np.exp(X.age / 2)), "exposure": exposure})
    folds, expected = KFold(2, shuffle=True, random_state=0), []
    for train, test in folds.split(X):
        forest = tj.boost(tj.losses.poisson, X.iloc[train], y.iloc[train], **SMALL)
        mean = forest.predict_response(X.iloc[test]) * exposure[test]
        expected.append(-np.mean(mean - y.claims.iloc[test] * np.log(mean)))
    scores = cross_val_score(BoostingRegressor(tj.losses.poisson, **SMALL), X, y, cv=folds)
    np.testing.assert_allclose(scores, expected)


def test_a_distribution_predicts_its_mean_and_a_frame_of_targets_is_a_matrix(table):
    X, y = table
    model = BoostingRegressor(tj.losses.normal, **SMALL).fit(X, y)
    assert model.score(X, y) == r2_score(y, model.forest_.predict(X)[:, 0]) > 0.3
    both = BoostingRegressor(**SMALL).fit(X, pd.DataFrame({"up": y, "down": -y})).predict(X)
    np.testing.assert_allclose(both[:, 0], -both[:, 1], atol=1e-6)


def test_a_grid_search_in_two_processes_equals_one_in_this(table):
    X, y = table[0].iloc[:, [0, 1, 0, 1]].to_numpy(), table[1]
    pipeline = make_pipeline(StandardScaler(), BoostingRegressor(lambda y, F: (y - F) ** 2 / 2, **SMALL))
    grid = {"boostingregressor__learning_rate": [0.01, 0.5]}
    one, two = (GridSearchCV(pipeline, grid, cv=2, n_jobs=n, error_score="raise").fit(X, y) for n in (1, 2))
    np.testing.assert_array_equal(one.cv_results_["mean_test_score"], two.cv_results_["mean_test_score"])
    assert two.best_params_ == {"boostingregressor__learning_rate": 0.5}


def test_fits_in_two_threads_equal_fits_in_turn(table):
    X, y = table

    def fit(seed):
        model = clone(BoostingRegressor(**SMALL | {"rounds": 40}, subsample=0.7, random_state=seed))
        return model.fit(X, y + seed).predict(X)

    with ThreadPoolExecutor(2) as pool:
        together = list(pool.map(fit, range(6)))
    np.testing.assert_array_equal(together, list(map(fit, range(6))))


def test_a_pipeline_transforms_the_validation_rows():
    X = 100 + 10 * np.random.default_rng(0).normal(size=(1500, 2))
    y = X[:, 0] - X[:, 1]
    with sklearn.config_context(enable_metadata_routing=True):
        model = BoostingRegressor(learning_rate=0.3).set_fit_request(X_val=True, y_val=True)
        pipeline = make_pipeline(StandardScaler(), model, transform_input=["X_val"])
        pipeline.fit(X[:1000], y[:1000], X_val=X[1000:], y_val=y[1000:])
    forest = model.forest_
    held_out = np.mean((pipeline.predict(X[1000:]) - y[1000:]) ** 2) / 2
    assert (
        forest.history["validation"][forest.rounds] == pytest.approx(held_out) and held_out < 0.01 * y.var()
    )
    with pytest.raises(ValueError, match="X_val"):
        BoostingRegressor(validation=(X, y)).fit(X, y)
    with pytest.raises(ValueError, match="go together"):
        BoostingRegressor().fit(X, y, X_val=X)


@pytest.mark.parametrize("kind", [BoostingClassifier, BoostingRegressor])
def test_rows_that_pair_up_wrongly_are_refused(kind):
    X, y = pd.DataFrame({"x": np.arange(40.0)}), pd.Series(np.arange(40) // 20)
    model = kind(rounds=2).fit(X, y)
    for call in (
        lambda: model.fit(X, y[::-1]),
        lambda: model.score(X, y[::-1]),
        lambda: model.fit(X, y, X_val=X, y_val=y[::-1]),
    ):
        with pytest.raises(ValueError, match="index in another order"):
            call()
    with pytest.raises(ValueError, match="missing at row 3"):
        model.fit(X, np.ma.masked_array(y, np.arange(40) == 3))


def test_clone_and_pickle_with_devices():
    X, y = np.arange(40.0)[:, None], np.arange(40.0)
    model = sklearn.clone(BoostingRegressor(rounds=2, devices=jax.devices()[:1])).fit(X, y)
    restored = pickle.loads(pickle.dumps(model))
    assert restored.devices == model.devices == jax.devices()[:1]
    np.testing.assert_array_equal(restored.predict(X), model.predict(X))
    elsewhere = BoostingRegressor()
    elsewhere.__setstate__(model.__getstate__() | {"_devices": [("absent", 0)]})
    assert elsewhere.devices is None and (elsewhere.predict(X) == model.predict(X)).all()
