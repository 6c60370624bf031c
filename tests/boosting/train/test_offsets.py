"""Offsets for the built-in losses, and errors about the number of outputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn.model_selection import StratifiedKFold

import taylorjax as tj
from taylorjax.estimators import BoostingClassifier, BoostingRegressor

random = np.random.default_rng(0)
X, OFFSET = random.integers(0, 20, (2000, 2)) / 10, random.normal(size=2000)
NOISY = X[:, 0] + OFFSET + random.logistic(size=2000)
SMALL = {"rounds": 8, "max_depth": 3}


def test_an_offset_is_xgboosts_base_margin():
    forest = tj.boost(tj.losses.log_loss, X, {"y": NOISY > 1, "offset": OFFSET}, l2=0, **SMALL)
    rows = xgboost.DMatrix(X, NOISY > 1, base_margin=OFFSET + forest.start)
    options = {"objective": "binary:logistic", "max_depth": 3, "eta": 0.1, "lambda": 0, "min_child_weight": 0}
    expected = xgboost.train(options, rows, 8).predict(rows)
    np.testing.assert_allclose(forest.predict_response(X, offset=OFFSET), expected, atol=1e-5)
    exported = forest.to_xgboost().predict(xgboost.DMatrix(X, base_margin=OFFSET))
    np.testing.assert_allclose(exported, expected, atol=1e-5)
    assert np.mean(jax.nn.sigmoid(OFFSET + forest.start)) == pytest.approx(np.mean(NOISY > 1))
    assert forest.predict(X[3], offset=OFFSET[3]) == forest.predict(X, offset=OFFSET)[3]
    np.testing.assert_allclose(jax.jit(forest.predict)(X, offset=OFFSET), forest.predict(X) + OFFSET)

    y = pd.DataFrame({"label": np.where(NOISY > 1, "b", "a"), "offset": OFFSET})
    model = BoostingClassifier(l2=0, **SMALL).fit(X, y)
    np.testing.assert_allclose(model.predict_proba(X, offset=y["offset"])[:, 1], expected, atol=1e-5)
    assert model.score(X, y) == np.mean((expected > 0.5) == (NOISY > 1))


@pytest.mark.parametrize(
    "loss", [tj.losses.squared_error, tj.losses.quantile([0.2003, 0.8003]), tj.losses.normal]
)
def test_an_offset_moves_a_location_as_subtracting_it_does(loss):
    ours = BoostingRegressor(loss, **SMALL).fit(X, pd.DataFrame({"y": NOISY, "offset": OFFSET})).forest_
    moved = [OFFSET, 0 * OFFSET if loss is tj.losses.normal else OFFSET][: ours.outputs]
    expected = tj.boost(loss, X, NOISY - OFFSET, **SMALL).predict(X) + np.transpose(moved).squeeze()
    np.testing.assert_allclose(ours.predict(X, offset=OFFSET), expected, atol=0.02)


def test_log_exposure_a_survival_offset_and_one_for_each_class():
    counts = random.poisson(np.exp(X[:, 0] + OFFSET))
    ys = {"n": counts, "offset": OFFSET}, {"n": counts, "exposure": np.exp(OFFSET)}
    np.testing.assert_allclose(
        *(tj.boost(tj.losses.poisson, X, y, **SMALL).predict(X) for y in ys), atol=1e-9
    )
    lives = {"time": np.exp(-NOISY), "event": X[:, 1] > 0.3}
    found = tj.boost(tj.losses.cox, X, lives | {"offset": OFFSET}, **SMALL)
    assert found.history["train"][-1] == pytest.approx(
        tj.losses.cox(lives, found.predict(X, offset=OFFSET)) / 2000
    )
    classes, offsets = np.digitize(NOISY, [0, 2]), OFFSET[:, None] * [-1, 0, 1]
    found = tj.boost(tj.losses.softmax, X, {"y": classes, "offset": offsets}, **SMALL)
    chances = found.predict_response(X, offset=offsets)[np.arange(2000), classes]
    assert found.history["train"][-1] == pytest.approx(-np.log(chances).mean())
    with pytest.raises(ValueError, match="an offset for each of its 3 outputs"):
        tj.boost(tj.losses.softmax, X, {"y": classes, "offset": OFFSET})
    for offset, message in (offsets[:5], "does not fit"), (offsets * np.nan, "offset is NaN"):
        with pytest.raises(ValueError, match=message):
            found.predict(X, offset=offset)


def test_a_splitter_stratifies_by_y_without_its_offset():
    y = {"y": NOISY > 1, "offset": OFFSET}
    forest = tj.boost(tj.losses.log_loss, X, y, validation=StratifiedKFold(2), **SMALL)
    assert forest.history["validation"][-1] < forest.history["validation"][0]


def cross_entropy(y, F):
    return jax.nn.logsumexp(F) - F[y]


def three_parameters(y, F):
    location, log_scale, shape = F
    return (y - location) ** 2 * jnp.exp(-log_scale) + log_scale + shape**2


@pytest.mark.parametrize(
    ("loss", "y", "outputs", "message"),
    [
        (lambda y, F: (y - F[0]) ** 2 * jnp.exp(-F[1]) + F[1], NOISY, 1, "pass outputs=2"),
        (lambda y, F: (y - F[0] - F[1] * F[3]) ** 2, NOISY, 2, "pass outputs=4"),
        (three_parameters, NOISY, 2, "pass outputs=3"),
        (cross_entropy, np.arange(2000) % 40, 1, "pass outputs=40"),
        (cross_entropy, np.arange(2000) % 3 + 1, 3, "y goes up to 3; number classes from 0"),
        (
            lambda y, F: jax.nn.logsumexp(F) - jnp.sum(y * F),
            np.eye(4)[np.arange(2000) % 4],
            1,
            "pass outputs=4",
        ),
        (cross_entropy, np.resize([200, 404, 500], 2000), 3, "3 classes with the codes 200, 404, 500"),
        (tj.losses.softmax, np.resize([200, 404, 500], 2000), 1, "3 classes with the codes 200, 404, 500"),
        (cross_entropy, np.resize([7, 10**9], 2000), 2, "2 classes with the codes 7, 1e.09"),
        (tj.losses.softmax, np.resize([2019, 2020], 2000), 1, "2 classes with the codes 2019, 2020"),
    ],
)
def test_the_number_of_outputs_and_class_codes_are_named(loss, y, outputs, message):
    with pytest.raises(ValueError, match=message):
        tj.boost(loss, X, y, outputs=outputs, rounds=1)


def test_a_few_absent_classes_are_allowed():
    assert tj.boost(tj.losses.softmax, X, np.resize([1, 3, 4], 2000), rounds=0).outputs == 5
