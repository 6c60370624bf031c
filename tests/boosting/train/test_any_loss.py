"""Losses and scales on which boosters with a hand-fed g and h go wrong."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import stats

import taylorjax as tj

GROUP = np.repeat([0.0, 1.0], 50)
ALTERNATING = np.tile([0.0, 10.0], 50) + 20 * GROUP


def squared(y, F):
    return (y - F) ** 2


def cauchy(y, F):
    return jnp.log1p((y - F) ** 2)


def absolute(y, F):
    return jnp.abs(y - F)


def poisson(y, F):
    return jnp.exp(F) - y * F


def lopsided(y, F):
    return jnp.where(y > F, 10.0, 1.0) * (y - F) ** 2


def log_cosh(y, F):
    return jnp.logaddexp(y - F, F - y)


def welsch(y, F):
    return 1 - jnp.exp(-((y - F) ** 2) / 50)


def identity_poisson(y, F):
    return F - y * jnp.log(F)


def by_group(loss, y, **options):
    forest = tj.boost(loss, GROUP, y, **{"rounds": 100} | options)
    assert np.diff(forest.history["train"]).max() <= 1e-14 * np.abs(forest.history["train"]).max()
    return forest.predict([0, 1])


def noisy(rows=1000, seed=0):
    random = np.random.default_rng(seed)
    X = random.uniform(-2, 2, (rows, 3))
    signal = np.sin(2 * X[:, 0]) + X[:, 1] * (X[:, 2] > 0)
    return X, signal, signal + 0.3 * random.normal(size=rows)


@pytest.mark.parametrize(
    ("loss", "low", "high", "expected"),
    [
        (cauchy, -5, 5, (-5, 5)),
        (cauchy, 1e6, 2e6, (1e6, 2e6)),
        (absolute, 0, 1000, (0, 1000)),
        (poisson, 1000, 3000, np.log([1000, 3000])),
        (log_cosh, -1e4, 1e4, (-1e4, 1e4)),
        (welsch, 1000, 1010, (1000, 1010)),
        (identity_poisson, 2, 50, (2, 50)),
    ],
)
def test_any_curvature_reaches_the_minimiser(loss, low, high, expected):
    found = by_group(loss, np.where(GROUP, high, low))
    np.testing.assert_allclose(found, expected, atol=1e-3 * (expected[1] - expected[0]))


def test_the_start_minimises_the_loss():
    np.testing.assert_allclose(
        by_group(squared, 1000 + 10 * GROUP, rounds=10, l2=0), [1001.743, 1008.257], atol=1e-3
    )
    y = np.random.default_rng(0).lognormal(size=101)
    assert tj.boost(absolute, y, y, rounds=0).start == pytest.approx(np.median(y), rel=1e-10)
    assert tj.boost(poisson, y, y, rounds=0).start == pytest.approx(np.log(y.mean()), rel=1e-10)
    expected = [np.mean(y) + 1e6, np.log(y.std())]
    assert tj.boost(tj.losses.normal, y, y + 1e6, rounds=0).start == pytest.approx(expected, rel=1e-9)


@pytest.mark.parametrize("scale", [1, 1e-3])
def test_weights_count(scale):
    np.testing.assert_allclose(
        by_group(squared, ALTERNATING, weights=np.tile([9, 1], 50) * scale), [1, 21], atol=1e-3
    )


def test_enormous_weights_only_remove_the_penalty():
    X, _, y = noisy()
    heavy = tj.boost(squared, X, y, np.full(len(y), 1e15), rounds=20)
    np.testing.assert_allclose(
        heavy.predict(X), tj.boost(squared, X, y, rounds=20, l2=0).predict(X), atol=1e-4
    )


def test_positive_but_meaningless_curvature_is_not_trusted():
    X, signal, y = noisy()
    fitted = tj.boost(log_cosh, X, 1e3 * y, rounds=60).predict(noisy(seed=1)[0]) / 1e3
    assert np.sqrt(np.mean((fitted - noisy(seed=1)[1]) ** 2)) < 0.2 * signal.std()


def test_a_weight_is_that_many_rows():
    X, _, y = noisy(300)
    counts = np.random.default_rng(0).integers(0, 4, len(y))
    weighted = tj.boost(squared, X, y, counts, rounds=20, min_leaf=4)
    repeated = tj.boost(squared, X.repeat(counts, 0), y.repeat(counts), rounds=20, min_leaf=4)
    np.testing.assert_allclose(weighted.predict(X), repeated.predict(X), atol=1e-9)


def test_early_stopping_watches_the_users_loss():
    X, y = np.tile(GROUP, 20), np.tile(ALTERNATING, 20)
    np.testing.assert_allclose(tj.boost(lopsided, X, y).predict([0, 1]), [9.09, 29.09], atol=0.1)


@pytest.mark.parametrize("loss", [squared, absolute])
@pytest.mark.parametrize(
    ("factor", "scale", "shift"), [(1e-6, 1, 0), (1, 1e-5, 0), (1e30, 1e20, 0), (1, 1, 1e6)]
)
def test_rescaling_gives_the_equivalent_model(loss, factor, scale, shift):
    X, _, y = noisy()
    plain = tj.boost(lambda y, F: 1.0 * loss(y, F), X, y, rounds=20, min_leaf=5).predict(X)
    other = tj.boost(lambda y, F: factor * loss(y, F), X, y * scale + shift, rounds=20, min_leaf=5).predict(X)
    np.testing.assert_allclose((other - shift) / scale, plain, atol=1e-6)


def test_a_huge_shift_loses_only_rounding():
    np.testing.assert_allclose(by_group(squared, 1e9 + GROUP) - 1e9, [0, 1], atol=1e-4)


def test_the_normal_loss_rescales():
    X, _, y = noisy()
    plain, scaled = (tj.boost(tj.losses.normal, X, y * s, rounds=20, min_leaf=20) for s in (1, 1000))
    np.testing.assert_allclose(scaled.predict_response(X) / 1000, plain.predict_response(X), atol=1e-6)


@pytest.mark.parametrize(("loss", "rounds"), [(squared, 400), (absolute, 100), (poisson, 400)])
def test_one_wild_outlier_leaves_the_other_rows_their_fit(loss, rounds):
    X, signal, y = noisy()
    y = np.exp(signal) if loss is poisson else y
    X[0], y[0] = 9, 1e12
    fitted = tj.boost(loss, X, y, rounds=rounds).predict(X)
    assert np.median(np.abs(fitted - signal)[1:]) < 0.25


@pytest.mark.parametrize("loss", [squared, cauchy, absolute, poisson])
def test_full_steps_never_raise_the_training_loss(loss):
    X, _, y = noisy()
    y = np.round(np.exp(4 * y))
    forest = tj.boost(loss, X, y, rounds=30, learning_rate=1, l2=0)
    curve = forest.history["train"]
    assert np.diff(curve).max() <= 1e-14 * np.abs(curve).max()
    assert curve[-1] == pytest.approx(float(loss(y, forest.predict(X)).mean()), rel=1e-6)
    assert curve[-1] < curve[0] - 0.1 * abs(curve[0])


@pytest.mark.parametrize(
    "pinball",
    [
        lambda y, F: jnp.maximum(0.9 * (y - F), -0.1 * (y - F)),
        lambda y, F: jnp.where(y > F, 0.9 * (y - F), -0.1 * (y - F)),
        tj.losses.quantile(0.9),
    ],
)
def test_ties_at_a_kink_do_not_stall_any_spelling(pinball):
    X = np.repeat([0.0, 1.0, 2.0], [10, 85, 5])
    np.testing.assert_allclose(
        tj.boost(pinball, X, X + 3, rounds=100).predict([0, 1, 2]), [3, 4, 5], atol=0.01
    )


def test_strongly_coupled_outputs_converge():
    z = 20 + np.random.default_rng(0).normal(size=100)
    y = {"z": z, "y": (1 + GROUP) + (3 - 5 * GROUP) * z}
    found = by_group(lambda y, F: (y["y"] - F[0] - F[1] * y["z"]) ** 2, y, outputs=2, rounds=200)
    np.testing.assert_allclose(found, [[1, 3], [2, -2]], atol=0.01)


def test_a_fitted_deviation_matches_new_rows_not_the_training_residuals():
    (X, _, y), (X_new, _, y_new) = noisy(), noisy(seed=1)
    mean, sigma = tj.boost(tj.losses.normal, X, y).predict_response(X_new).T
    assert np.sqrt(np.mean((y_new - mean) ** 2)) < 0.35
    assert 0.85 < np.mean(np.abs(y_new - mean) < 1.645 * sigma) < 0.97


def test_a_users_multiclass_loss_may_index_by_class():
    def cross_entropy(y, F):
        return -jax.nn.log_softmax(F)[y]

    y = np.repeat([0, 1, 2, 0, 1, 2], [30, 15, 5, 10, 10, 30])
    found = jax.nn.softmax(by_group(cross_entropy, y, outputs=3))
    np.testing.assert_allclose(found, [[0.6, 0.3, 0.1], [0.2, 0.2, 0.6]], atol=1e-3)
    with pytest.raises(ValueError, match="number classes from 0"):
        tj.boost(cross_entropy, GROUP, y + 1, outputs=3)


@pytest.mark.parametrize(("loss", "expected"), [(tj.losses.cox_breslow, 1.0986), (tj.losses.cox, 1.6251)])
def test_cox_handles_ties_in_any_row_order(loss, expected):
    time, x = np.tile([1, 1, 2, 2, 3, 3], 10), np.tile([1, 0, 1, 1, 0, 0], 10)
    for order in (np.arange(60), np.random.default_rng(0).permutation(60)):
        forest = tj.boost(loss, x[order], {"time": time[order], "event": np.ones(60)}, rounds=150)
        assert np.diff(forest.predict([0, 1]))[0] == pytest.approx(expected, abs=1e-3)


def test_cox_chooses_its_rounds():
    X, signal, _ = noisy(1500)
    time = np.random.default_rng(1).exponential(np.exp(-signal))
    forest = tj.boost(tj.losses.cox, X, {"time": np.minimum(time, 2), "event": time < 2})
    assert stats.pearsonr(forest.predict(X), signal).statistic > 0.9


@pytest.mark.parametrize("loss", [squared, absolute])
def test_monotone_constraints_hold_everywhere(loss):
    X, signal, y = noisy()
    forest = tj.boost(loss, X, y, rounds=60, monotone=[-1, 1, 0])
    for column, sign in [(0, -1), (1, 1)]:
        lines = X[:50, None].repeat(200, axis=1)
        lines[..., column] = np.linspace(-3, 3, 200)
        assert (sign * np.diff(forest.predict(lines.reshape(-1, 3)).reshape(50, 200)) >= -1e-12).all()
    assert np.corrcoef(forest.predict(X), signal)[0, 1] > 0.7


def test_a_changed_global_is_seen():
    cost = {"under": 1.0}

    def loss(y, F):
        return jnp.where(y > F, cost["under"], 1.0) * (y - F) ** 2

    assert by_group(loss, ALTERNATING)[0] == pytest.approx(5, abs=0.01)
    cost["under"] = 10.0
    assert by_group(loss, ALTERNATING)[0] == pytest.approx(100 / 11, abs=0.01)


@pytest.mark.parametrize("loss", [tj.losses.poisson, tj.losses.tweedie(1.3)])
def test_rows_far_down_an_exponential_get_there(loss):
    means = np.array([0.5, 30, 1e7])
    group = np.arange(600) % 3
    y = np.random.default_rng(0).poisson(means[group])
    found = tj.boost(loss, group, y, rounds=100).predict_response([0, 1, 2])
    np.testing.assert_allclose(found, [y[group == k].mean() for k in range(3)], rtol=0.1)


def test_a_searched_leaf_with_no_positive_takes_about_newtons_step():
    y = np.append(np.zeros(5000), np.arange(5000) % 10 == 0)
    options = {"rounds": 1, "learning_rate": 1}
    newton, searched = (
        tj.boost(tj.losses.log_loss, np.arange(10_000) // 5000, y, order=order, **options) for order in (2, 1)
    )
    assert searched.predict([[0]]) == pytest.approx(newton.predict([[0]]), abs=0.1)
    assert searched.predict_response([[1]]) == pytest.approx(0.1, abs=1e-3)


def test_rows_whose_loss_falls_without_limit_take_no_huge_steps():
    y = np.where(GROUP, 2.0, -1.0)  # no count is negative
    np.testing.assert_allclose(by_group(poisson, y), [-5, np.log(2)], atol=10, rtol=0)
    assert by_group(poisson, y)[1] == pytest.approx(np.log(2), abs=0.01)


def test_a_coupled_loss_gets_a_start_unless_it_ignores_one():
    y = 1e6 + ALTERNATING
    assert tj.boost(
        tj.losses.coupled(lambda y, F: jnp.sum((y - F) ** 2)), GROUP, y, rounds=0
    ).start == pytest.approx(y.mean(), rel=1e-12)
    assert tj.boost(tj.losses.cox, GROUP, {"time": y, "event": y > 0}, rounds=0).start == 0


def test_a_first_guess_picks_the_basin_of_the_start():
    y = np.where(np.arange(100) < 40, -50.0, 50.0)
    starts = [tj.boost(cauchy, GROUP, y, rounds=0, start=guess).start[0] for guess in (None, -45)]
    np.testing.assert_allclose(starts, [50, -50], atol=0.1)
