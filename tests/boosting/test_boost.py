"""The options of `boost`, its errors, and what it costs to call again."""

import gc
import math
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import taylorjax as tj

RANDOM = np.random.default_rng(0)
X = RANDOM.uniform(-2, 2, (1200, 3))
SIGNAL = np.sin(2 * X[:, 0]) + X[:, 1]
Y = SIGNAL + 0.5 * RANDOM.normal(size=len(X))
SQUARED = tj.losses.squared_error


with_slope = jax.custom_jvp(lambda x, slope: x)
with_slope.defjvps(lambda tangent, _, x, slope: slope * tangent, None)


def spoilt(array, row, value):
    return np.where(np.arange(len(array)) == row, value, array)


def test_defaults_choose_rounds_that_generalise():
    forest = tj.boost(SQUARED, X[:1000], Y[:1000])
    assert forest.rounds == np.argmin(forest.history["validation"]) == len(forest.history["train"]) - 1
    assert np.mean((forest.predict(X[1000:]) - SIGNAL[1000:]) ** 2) < 0.06
    noise = tj.boost(SQUARED, X, RANDOM.normal(size=len(X)))
    assert noise.predict(X).std() < 0.15


def test_validation_rows_stop_the_fit_and_are_not_trained_on():
    options = {"learning_rate": 0.2, "subsample": 1, "colsample": 1, "min_leaf": 3}
    weights = RANDOM.uniform(1, 2, 200)
    stopped = tj.boost(SQUARED, X[:1000], Y[:1000], validation=(X[1000:], Y[1000:], weights), **options)
    fixed = tj.boost(SQUARED, X[:1000], Y[:1000], rounds=len(stopped.history["validation"]) - 1, **options)
    curve = [
        np.average((Y[1000:] - fixed.predict(X[1000:], t)) ** 2 / 2, weights=weights)
        for t in range(fixed.rounds + 1)
    ]
    np.testing.assert_allclose(stopped.history["validation"], curve)
    np.testing.assert_allclose(stopped.predict(X), fixed.predict(X, trees=np.argmin(curve)))


def test_continuing_equals_one_longer_fit():
    longer = tj.boost(SQUARED, X, Y, rounds=12)
    continued = tj.boost(SQUARED, X, Y, rounds=7, start=tj.boost(SQUARED, X, Y, rounds=5))
    np.testing.assert_allclose(continued.predict(X), longer.predict(X), atol=1e-12)
    np.testing.assert_allclose(continued.history["train"], longer.history["train"])


def test_sampling_draws_the_asked_share_and_follows_the_seed():
    first, again, other = (tj.boost(SQUARED, X, Y, rounds=40, subsample=0.3, seed=seed) for seed in (1, 1, 2))
    assert first.trees.rows.sum(1).mean() == pytest.approx(0.3 * len(X), rel=0.03)
    np.testing.assert_array_equal(first.predict(X), again.predict(X))
    assert not np.allclose(first.predict(X), other.predict(X))
    roots = tj.boost(SQUARED, X, Y, rounds=150, learning_rate=1e-4, colsample=1 / 3).trees.column[:, 1]
    assert np.bincount(roots[roots >= 0]).min() > 30


def test_leaves_hold_the_least_weight():
    rows = tj.boost(SQUARED, X, Y, RANDOM.uniform(1, 2, len(X)), rounds=5, min_leaf=40).trees.rows
    assert 40 <= rows[rows > 0].min() < 45


def test_new_numbers_and_nearby_sizes_do_not_compile(compilations):
    def fit(rows, cost, **options):
        tj.boost(lambda y, F: cost * (y - F) ** 2, X[:rows], Y[:rows], **options)

    fit(1150, 2.0, rounds=3)
    with compilations() as compiled:
        fit(1151, 3.0, rounds=70, learning_rate=0.3, l2=4, min_leaf=9, subsample=0.5, colsample=0.6, seed=5)
        fit(1100, 3.0, weights=np.arange(1100), rounds=2, validation=0.1)
        fit(1200, 0.5, learning_rate=0.5)
    assert compiled == []
    with compilations() as compiled:
        fit(1150, 2.0, rounds=3, max_depth=11)
    assert compiled


def test_threads_can_fit_at_once():
    def fit(seed):
        return tj.boost(SQUARED, X, Y, rounds=30, subsample=0.5, seed=seed).predict(X)

    with ThreadPoolExecutor(4) as pool:
        np.testing.assert_array_equal(list(pool.map(fit, range(8))), list(map(fit, range(8))))


def test_fits_leave_nothing_behind_and_change_no_input():
    given = X.copy(), Y.copy(), np.full(len(X), 1e-3)
    counts = []
    for _ in range(2):
        for _ in range(20):
            tj.boost(SQUARED, *given, rounds=2)
        gc.collect()
        counts.append(len(jax.live_arrays()))
    assert counts[1] <= counts[0]
    for array, original in zip(given, (X, Y, 1e-3), strict=True):
        np.testing.assert_array_equal(array, original)


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda y, F: jnp.array([y, F]), "must return a scalar"),
        (lambda y, F: np.exp(F) - y * F, "jnp.exp"),
        (lambda y, F: math.exp(F) - y * F, "jnp.exp"),
        (lambda y, F: (y - F) if y > F else (F - y), "jnp.where"),
        (lambda y, F: (y > F).astype(int), "must return a float"),
        (lambda y, F: (y - F[0]) ** 2, "outputs=1"),
        (lambda y, F: y * 0 - F, "no minimum"),
        (lambda y, F: -((y - F) ** 2), "no minimum"),
        (lambda y, F: (y - F) ** 2 + jnp.log(jnp.abs(y - Y[17])), "row 17"),
        (
            lambda y, F: with_slope((y - F) ** 2, jnp.where(y == Y[23], jnp.nan, 1)),
            "gradient is NaN.*row 23",
        ),
        ("squared", "must be a function"),
    ],
)
def test_a_bad_loss_is_explained(loss, message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        tj.boost(loss, X, Y, rounds=2)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"y": Y[1:]}, "y has 1199 rows"),
        ({"y": spoilt(Y, 5, np.nan)}, "y is NaN or missing at row 5"),
        ({"y": spoilt(Y, 6, np.inf)}, "row 6"),
        ({"y": {"a": Y, "b": spoilt(Y, 7, np.nan)}}, r"y\['b'\] is NaN or missing at row 7"),
        ({"y": ["yes"] * len(X)}, "y must hold numbers"),
        ({"X": X[:0], "y": Y[:0]}, "X is empty"),
        ({"weights": spoilt(Y**2, 8, np.nan)}, "weights is NaN or missing at row 8"),
        ({"weights": spoilt(Y**2, 9, -1)}, "weights.*row 9"),
        ({"weights": 0 * Y}, "only weights of zero"),
        ({"validation": (X[:, :2], Y)}, "2 columns"),
        ({"validation": 3}, "validation must be"),
        ({"monotone": {"height": 1}}, "'height'"),
        ({"monotone": [1, 0]}, "3 signs"),
        ({"monotone": [2, 0, 0]}, "-1, 0 or 1"),
        ({"outputs": 2}, "this loss needs 1"),
        ({"start": Y}, "start must be a forest"),
        ({"start": np.nan}, "finite number"),
        ({"max_rounds": 5}, "cannot go with rounds"),
        ({"shared": [1]}, "shared must list outputs from 0 to 0"),
        ({"groups": Y[1:]}, "groups has 1199 rows"),
        ({"groups": spoilt(Y, 3, np.nan)}, "groups is missing at row 3"),
        ({"validation": [([0, 1], [1, 2])]}, "trains on row 1 and holds it out"),
        ({"validation": [([0, 1], [1200])]}, "row numbers from 0 to 1199"),
        ({"validation": [([0, 1], [])]}, "no rows on one side"),
        ({"validation": []}, "no splits"),
        ({"devices": 99}, "devices=99"),
        ({"rounds": 10**7}, "limit"),
        *(
            ({name: value}, name)
            for name, values in {
                "rounds": (-1, 2.5),
                "learning_rate": (0, 1.5, np.nan, "fast"),
                "max_depth": (0, 15, None),
                "l2": (-1, np.inf),
                "min_leaf": (-1,),
                "subsample": (0, 2),
                "colsample": (0,),
                "order": (3,),
                "seed": (-1,),
                "outputs": (0, 1001),
            }.items()
            for value in values
        ),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tj.boost(**{"loss": SQUARED, "X": X, "y": Y, "rounds": 2} | arguments)


@pytest.mark.parametrize("option", [{"weights": 1 + Y**2}, {"subsample": 0.5}])
def test_a_coupled_loss_refuses_what_needs_a_term_for_each_row(option):
    with pytest.raises(ValueError, match=f"{next(iter(option))} cannot work"):
        tj.boost(tj.losses.coupled(lambda y, F: jnp.var(y - F)), X, Y, **option)


def test_single_precision_mode_works_and_stays_as_it_was(run_script):
    printed = run_script(
        """
        import jax, jax.numpy as jnp, numpy as np, taylorjax as tj
        cost = np.array([1.0, 3.0])
        x, y = np.repeat([0.0, 1.0], 50), np.repeat([0, 1, 0, 1], [40, 10, 10, 40])
        def loss(y, F):
            p = jax.nn.sigmoid(F)
            return -(jnp.array([1 - y, y]) * cost) @ jnp.log(jnp.array([1 - p, p]))
        forest = tj.boost(loss, x, y, rounds=100)
        print(*jax.nn.sigmoid(forest.predict([0, 1])), *jax.jit(lambda x: forest.predict(x) * cost)(x[[0, 99]]))
        print(*tj.boost(tj.losses.absolute_error, x, 1000 * x, rounds=100).predict([0, 1]) / 1000)
        assert jnp.zeros(1).dtype == "float32"
        """,
        JAX_ENABLE_X64="0",
    )
    expected = [3 / 7, 12 / 13, np.log(3 / 4), 3 * np.log(12), 0, 1]
    np.testing.assert_allclose(np.array(printed.split(), float), expected, atol=5e-3)


def test_ctrl_c_ends_a_fit_that_would_take_hours_and_only_a_terminal_gets_a_bar(run_script):
    printed = run_script(
        """
        import io, os, signal, sys, threading, numpy as np, taylorjax as tj
        X = np.random.default_rng(0).normal(size=(100_000, 2))
        tj.boost(tj.losses.squared_error, X, X[:, 0], rounds=1, max_depth=1)
        for terminal in (True, False):
            sys.stderr = io.StringIO()
            sys.stderr.isatty = lambda: terminal
            threading.Timer(3, os.kill, (os.getpid(), signal.SIGINT)).start()
            try:
                tj.boost(tj.losses.squared_error, X, X[:, 0], rounds=10**7, max_depth=1)
            except KeyboardInterrupt:
                print("boosting" in sys.stderr.getvalue())
        """
    )
    assert printed.split() == ["True", "False"]


def test_histograms_past_the_limit_are_refused_where_they_would_be_stored(monkeypatch):
    monkeypatch.setattr("taylorjax.boosting.kernels.can_scan", lambda devices: False)
    with pytest.raises(ValueError, match="GiB of histograms"):
        tj.boost(SQUARED, np.zeros((len(X), 500)), Y, max_depth=14)
