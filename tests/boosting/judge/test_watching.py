"""`metric=` and `callback=`."""

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.metrics import mean_absolute_error, mean_pinball_loss, roc_auc_score

import taylorjax as tj
from taylorjax.estimators import BoostingClassifier, BoostingRegressor

random = np.random.default_rng(0)
X, HELD = random.normal(size=(2, 1000, 3))
Y, ANSWERS = (x[:, 0] + np.exp(x[:, 1] / 2) * random.normal(size=1000) for x in (X, HELD))
QUICK = {"max_depth": 3, "learning_rate": 0.2}


def test_the_metric_is_recorded_and_chooses_the_rounds():
    def metric(y, F):
        return -roc_auc_score(y, F)

    model = BoostingClassifier(metric=metric, max_depth=3, learning_rate=0.05).fit(
        X, Y > 0, X_val=HELD, y_val=ANSWERS > 0
    )
    forest, curve = model.forest_, model.forest_.history["metric"]
    expected = [metric(ANSWERS > 0, forest.predict(HELD, trees=n)) for n in range(forest.rounds + 1)]
    np.testing.assert_allclose(curve[: forest.rounds + 1], expected, atol=1e-12)
    assert forest.rounds == curve.argmin() != forest.history["validation"].argmin()


@pytest.mark.parametrize(
    "metric", [mean_absolute_error, lambda y, F: jnp.abs(y - F), tj.losses.absolute_error]
)
def test_every_form_of_metric_heeds_the_weights_and_the_offset(metric):
    weights, offset = 1 + np.arange(1000) % 3, np.sin(np.arange(1000))
    held = HELD, {"y": ANSWERS, "offset": offset}, weights
    forest = tj.boost(
        tj.losses.squared_error, X, {"y": Y, "offset": offset}, validation=held, metric=metric, **QUICK
    )
    expected = mean_absolute_error(ANSWERS, forest.predict(HELD, offset=offset), sample_weight=weights)
    assert (
        forest.history["metric"][forest.rounds] == forest.history["metric"].min() == pytest.approx(expected)
    )


def test_fixed_rounds_record_it_on_the_training_rows_through_saving(tmp_path):
    first = tj.boost(tj.losses.squared_error, X, Y, rounds=5, **QUICK)
    tj.boost(tj.losses.squared_error, X, Y, rounds=5, start=first, metric=mean_absolute_error, **QUICK).save(
        tmp_path / "forest"
    )
    forest = tj.load(tmp_path / "forest")
    expected = [mean_absolute_error(Y, forest.predict(X, trees=n)) if n >= 5 else np.nan for n in range(11)]
    np.testing.assert_allclose(forest.history["metric"], expected)


def test_outputs_that_take_turns():
    def miss(y, F):
        return np.abs(y - F[:, 0]) / np.exp(F[:, 1]) + F[:, 1]

    forest = tj.boost(tj.losses.normal, X, Y, validation=(HELD, ANSWERS), metric=miss, **QUICK)
    assert forest.history["metric"][-1] == pytest.approx(miss(ANSWERS, forest.predict(HELD)).mean())
    assert forest.history["metric"][-1] < forest.history["metric"][0] - 0.2
    calls = []
    stopped = tj.boost(
        tj.losses.normal, X, Y, rounds=100, callback=lambda h: calls.append(h) or True, **QUICK
    )
    assert len(calls) == 2 and 0 < stopped.rounds < len(calls[0]["train"])
    assert np.ptp(stopped.predict(X), axis=0).min() > 0.5


def test_a_callback_sees_the_history_and_stops_the_fit():
    class Recorder(list):
        def __call__(self, history):
            self.append(history)
            return len(history["train"]) > 25

    seen = Recorder()
    forest = clone(BoostingRegressor(rounds=500, callback=seen, **QUICK)).fit(X, Y).forest_
    assert [len(history["train"]) for history in seen] == [11, 21, 31] and forest.rounds == 30
    np.testing.assert_array_equal(
        forest.predict(X), tj.boost(tj.losses.squared_error, X, Y, rounds=30, **QUICK).predict(X)
    )
    forest = tj.boost(
        tj.losses.squared_error, X, Y, callback=(seen := Recorder()), learning_rate=0.05, max_depth=3
    )
    assert len(seen) == 1 and forest.rounds == seen[0]["validation"].argmin() == 30


def test_an_exception_in_a_callback_prunes_the_fit():
    def prune(history):
        raise StopAsyncIteration(history["validation"][-1])

    with pytest.raises(StopAsyncIteration):
        tj.boost(tj.losses.squared_error, X, Y, callback=prune, **QUICK)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"metric": roc_auc_score}, "return its negative"),
        ({"metric": lambda y, F: np.corrcoef(y, F)[0, 1] if np.ptp(F) else np.nan}, "return its negative"),
        ({"metric": tj.losses.normal}, "takes 2 output"),
        ({"metric": tj.losses.grouped(lambda y, F, _: F.sum()), "groups": np.arange(1000) // 7}, "padding"),
        ({"metric": lambda y, F: np.nan}, "NaN after every round"),
        ({"metric": lambda y, F: F[:2]}, "a number, or one for each"),
        ({"metric": lambda y, F: F.std(), "weights": 1 + Y**2}, "sample_weight"),
        ({"metric": "auc"}, "must be a function"),
    ],
)
def test_bad_metrics_are_refused(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        tj.boost(tj.losses.log_loss, X, Y > 0, **options | QUICK)


def test_a_quantile_regressor_scores_by_its_own_loss():
    model = BoostingRegressor(tj.losses.quantile(0.9), rounds=10, **QUICK).fit(X, Y)
    assert model.score(HELD, ANSWERS) == pytest.approx(
        -mean_pinball_loss(ANSWERS, model.predict(HELD), alpha=0.9)
    )


def test_the_metric_gets_every_row_and_may_count_errors():
    y = np.where(np.arange(1000) == 3, 500, ANSWERS)
    forest = tj.boost(
        tj.losses.squared_error, X, Y, validation=(HELD, y), metric=mean_absolute_error, **QUICK
    )
    assert forest.history["metric"].min() == pytest.approx(mean_absolute_error(y, forest.predict(HELD)))
    errors, y = tj.losses.Loss(lambda y, F: (F > 0) != y), {"y": Y > 0, "offset": X[:, 2]}
    forest = tj.boost(tj.losses.log_loss, X, y, rounds=3, metric=errors, **QUICK)
    assert forest.history["metric"][-1] == np.mean((forest.predict(X, offset=X[:, 2]) > 0) != (Y > 0))


def test_a_metric_by_group_is_a_mean_over_groups_also_when_continuing():
    def miss(y, F, present):  # the row with the top score is not positive
        return y[jnp.argmax(jnp.where(present, F, -jnp.inf))] <= 0

    groups = np.sqrt(np.arange(1000)).astype(int)
    options = QUICK | {"groups": groups, "metric": tj.losses.grouped(miss)}
    first = tj.boost(tj.losses.squared_error, X, Y, rounds=2, **options)
    for forest in first, tj.boost(tj.losses.squared_error, X, Y, start=first, max_rounds=9, **options):
        F = forest.predict(X)
        expected = np.mean([Y[groups == g][F[groups == g].argmax()] <= 0 for g in range(32)])
        assert 0 < expected == pytest.approx(forest.history["metric"][forest.rounds])
