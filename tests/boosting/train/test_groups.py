"""Losses of a group of rows."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xgboost
from sklearn.metrics import ndcg_score

import taylorjax as tj
from taylorjax.estimators import BoostingRegressor


def choice(y, F, present):
    """The conditional logit: y counts how often each row was chosen."""
    return jnp.sum(present * y * (jax.nn.logsumexp(F, where=present) - F))


def choices(seed=0):
    """Shuffled groups of 1 to 300 rows."""
    random = np.random.default_rng(seed)
    sizes = np.append(random.integers(1, 9, 300), [40, 300])
    groups = random.permutation(np.repeat(np.arange(len(sizes)), sizes))
    X = random.integers(0, 12, (len(groups), 3)) / 6
    return (
        X,
        random.poisson(np.exp(X[:, 0] - X[:, 1] * X[:, 2] + random.normal(size=len(sizes))[groups])),
        groups,
    )


def by_hand(y, F, groups):
    p, total = np.exp(F) / np.bincount(groups, np.exp(F))[groups], np.bincount(groups, y)[groups]
    return total * p - y, total * p * (1 - p), -y @ np.log(p)


def test_g_and_h_are_the_closed_forms():
    X, y, groups = choices()
    found = tj.row_derivatives(tj.losses.grouped(choice), y, X[:, 0], groups.astype(str))
    np.testing.assert_allclose(found, by_hand(y, X[:, 0], groups)[:2], atol=1e-10)
    grades, greatest = y.clip(max=4), np.zeros(groups.max() + 1)
    np.maximum.at(greatest, groups, gain := 2.0**grades - 1)
    gain /= np.sqrt(np.maximum(greatest * np.bincount(groups, gain), 1))[groups]
    found = tj.row_derivatives(tj.losses.ranking, grades, X[:, 0], groups)
    np.testing.assert_allclose(found, by_hand(gain, X[:, 0], groups)[:2], atol=1e-12)


def test_the_trees_are_those_that_xgboost_grows_from_the_closed_forms():
    X, y, groups = choices()
    weights = 1.0 + groups % 3
    options = {"rounds": 10, "max_depth": 3, "l2": 0}
    forest = tj.boost(tj.losses.grouped(choice), X, y, weights, groups=groups, **options)
    booster = xgboost.train(
        {"max_depth": 3, "eta": 0.1, "lambda": 0, "min_child_weight": 0, "base_score": 0},
        xgboost.DMatrix(X),
        10,
        obj=lambda F, _: by_hand(y * weights, F.astype(float), groups)[:2],
    )
    np.testing.assert_allclose(forest.predict(X), booster.inplace_predict(X), atol=1e-5)
    assert forest.history["train"][-1] == pytest.approx(
        by_hand(y * weights, forest.predict(X), groups)[2] / weights.sum()
    )


def test_held_out_groups_choose_the_rounds_in_the_estimator():
    (X, y, groups), held = choices(), choices(1)
    model = BoostingRegressor(tj.losses.grouped(choice), max_depth=2, learning_rate=0.3)
    model.fit(X, y, groups=groups, X_val=held[0], y_val=held[1], groups_val=held[2])
    expected, curve = (
        by_hand(held[1], model.predict(held[0]), held[2])[2] / len(held[1]),
        model.forest_.history,
    )
    assert curve["validation"].min() == pytest.approx(expected) == -model.score(*held[:2], groups=held[2])
    assert expected < 0.98 * curve["validation"][0]


def test_several_outputs_find_their_start_and_their_features():
    random = np.random.default_rng(0)
    X, groups = random.uniform(size=(1200, 2)), np.arange(1200) // 6
    y = np.column_stack([5 + (X[:, 0] > 0.5), -3 + 2.0 * (X[:, 1] > 0.5)])

    def correlated(y, F, present):
        errors = present[:, None] * (y - F)
        return jnp.sum(errors**2) - 0.1 * jnp.sum(errors.sum(0) ** 2)

    forest = tj.boost(
        tj.losses.grouped(correlated), X, y, outputs=2, groups=groups, rounds=80, learning_rate=0.3
    )
    np.testing.assert_allclose(forest.start, y.mean(0))
    assert np.abs(forest.predict(X) - y).mean() < 0.01


def test_ranking_orders_as_well_as_xgboosts_lambdamart():
    random = np.random.default_rng(0)
    X, groups = random.normal(size=(12_000, 5)), np.arange(12_000) // 20
    score = X[:, 0] + np.abs(X[:, 1]) + X[:, 2] * X[:, 3] / 2 + random.normal(size=12_000) / 2
    y = np.digitize(score + random.normal(size=600)[groups], [1, 2, 3])
    train = X[:6000], y[:6000]
    ours = tj.boost(tj.losses.ranking, *train, groups=groups[:6000], learning_rate=0.1, max_depth=4)
    theirs = xgboost.XGBRanker(learning_rate=0.1, max_depth=4).fit(*train, qid=groups[:6000])
    gains = 2 ** y[6000:].reshape(-1, 20) - 1
    found, expected = (
        ndcg_score(gains, model.predict(X[6000:]).reshape(-1, 20), k=10) for model in (ours, theirs)
    )
    assert found > expected - 0.005 > 0.7


def test_devices_and_float32_give_the_same_forest(run_script):
    source = """
        import numpy as np, taylorjax as tj
        random = np.random.default_rng(0)
        groups, X = random.geometric(0.02, 1500), random.integers(0, 9, (1500, 3))
        y = np.digitize(X[:, 0] + random.normal(size=1500), [4, 7])
        options = dict(groups=groups, rounds=6, max_depth=2, subsample=0.8, validation=0.2, devices={})
        print(*tj.boost(tj.losses.ranking, X, y, **options).history["validation"])
        """
    one, two, single = (
        np.array(run_script(source.format(n), JAX_NUM_CPU_DEVICES="2", JAX_ENABLE_X64=x64).split(), float)
        for n, x64 in [(1, "1"), (2, "1"), (1, "0")]
    )
    np.testing.assert_allclose(two, one, rtol=1e-10)
    np.testing.assert_allclose(single, one, rtol=1e-4)
    assert one[-1] < 0.95 * one[0]


@pytest.mark.parametrize(
    ("loss", "options", "message"),
    [
        (choice, {"groups": None}, "needs groups="),
        (choice, {"weights": np.arange(len(choices()[1])) + 1.0}, "another weight than its group"),
        (choice, {"validation": choices(1)[:2]}, r"validation=\(X, y, None, groups\)"),
        (choice, {"shared": [0]}, "shared cannot"),
        (lambda y, F, present: jnp.sum(y * (jax.nn.logsumexp(F) - F)), {}, "depends on the padding"),
        (lambda y, F, present: present * (y - F) ** 2, {}, "scalar for one group"),
    ],
)
def test_what_cannot_work_is_refused(loss, options, message):
    X, y, groups = choices()
    with pytest.raises(ValueError, match=message):
        tj.boost(tj.losses.grouped(loss), X, y, **{"groups": groups, "rounds": 1} | options)


@pytest.mark.parametrize("by_group", [True, False])
def test_continuing_a_forest_whose_outputs_were_mixed(by_group):
    random = np.random.default_rng(0)
    X, t = random.normal(size=(240, 2)), random.uniform(2, 3, 240)
    y = {"y": X[:, 0] + t * X[:, 1], "t": t}

    def errors(y, F):
        return (y["y"] - F[..., 0] - F[..., 1] * y["t"]) ** 2

    first = tj.boost(errors, X, y, outputs=2, rounds=3, max_depth=2)
    loss = tj.losses.grouped(lambda y, F, present: present @ errors(y, F))
    loss = loss if by_group else tj.losses.coupled(lambda y, F: errors(y, F).sum())
    forest = tj.boost(loss, X, y, start=first, rounds=10, max_depth=2, groups=np.arange(240) // 4)
    assert first.mixing[1, 0] < -2
    assert forest.history["train"][-1] == pytest.approx(errors(y, forest.predict(X)).mean())
    assert forest.history["train"][-1] < first.history["train"][-1] / 2


def test_a_ranker_is_saved_exported_and_explained(tmp_path):
    X, y, groups = choices()
    first = tj.boost(tj.losses.ranking, X, y.clip(max=4), groups=groups, rounds=5, max_depth=2)
    first.save(tmp_path / "ranker")
    forest, expected = tj.load(tmp_path / "ranker"), first.predict(X)
    assert expected.std() > 0.05
    np.testing.assert_array_equal(forest.predict_response(X), expected)
    np.testing.assert_allclose(forest.to_xgboost().inplace_predict(X), expected, atol=1e-6)
    np.testing.assert_allclose(forest.shap_values(X).sum(1), expected, atol=1e-12)
