"""What binning keeps of rare values and of many categories."""

import numpy as np
import pandas as pd
import pytest

import taylorjax as tj
from taylorjax.boosting.data.category_order import ranked_columns
from taylorjax.boosting.data.dataset import agree, read_given
from taylorjax.inputs.cluster import choose_cluster

SQUARED = tj.losses.squared_error


@pytest.mark.parametrize("codes", [[-999], [-9999, 999, 1e9]])
def test_rare_codes_far_from_the_rest_get_bins_of_their_own(codes):
    x = np.append(np.repeat(codes, 3), np.linspace(0, 5, 5000))
    y = np.append(np.repeat(10 * np.arange(1, len(codes) + 1), 3), np.zeros(5000))
    forest = tj.boost(SQUARED, x, y, rounds=1, learning_rate=1, l2=0)
    np.testing.assert_allclose(forest.predict([0, 5, *codes]), [0, 0, *np.unique(y)[1:]], atol=1e-9)


@pytest.mark.parametrize("levels", [30, 400])
@pytest.mark.parametrize("partner", ["number", "bowl", "category"])
def test_many_categories_keep_an_interaction(levels, partner):
    random = np.random.default_rng(0)
    level, x = random.integers(levels, size=14_000), random.uniform(-1, 1, 14_000)
    effect = {"number": 1.7 * x, "bowl": 3.4 * (x**2 - 1 / 3), "category": np.sign(x)}[partner]
    y = random.choice([-1, 1], levels)[level] * effect + 0.1 * random.normal(size=len(x))
    X = pd.DataFrame(
        {"level": level.astype(str), "x": np.where(x > 0, "a", "b") if partner == "category" else x}
    )
    rows = min(100 * levels, 12_000)
    forest = tj.boost(SQUARED, X[:rows], y[:rows], rounds=60)
    assert np.mean((forest.predict(X[12_000:]) - y[12_000:]) ** 2) < 0.1


def test_an_identifier_gets_no_order_beyond_its_mean():
    random = np.random.default_rng(0)
    X = (
        pd.DataFrame(random.normal(size=(3000, 20)))
        .add_prefix("x")
        .assign(id=random.integers(600, size=3000).astype(str))
    )
    forest = tj.boost(SQUARED, X, X["x0"] + random.standard_t(3, 3000), rounds=30)
    assert np.sum(forest.binning.feature == 20) <= 1


def test_a_rows_own_noise_does_not_reach_its_place_in_a_categorys_order():
    rng = np.random.default_rng(0)
    code, x = rng.integers(4000, size=20_000), rng.normal(size=20_000)
    g = (2 + rng.normal(size=4000)[code]) * x
    data = agree(
        [read_given(pd.DataFrame({"code": pd.Categorical(code), "x": x}), g)], None, choose_cluster(None)
    )
    own, noise = np.unique(code, return_index=True)[1][:20], np.zeros(20_000)  # each in a category of its own
    noise[own] = 8
    before, after = (ranked_columns(0, data, each[None]) for each in (g, g + noise))
    assert len(before) > 1
    for (_, old), (_, new) in zip(before[:2], after[:2], strict=True):
        assert np.abs(new.astype(int) - old)[own].max() <= 3 < np.abs(new.astype(int) - old).max()


def test_the_levels_of_a_lone_category_are_learnt_though_their_rows_are_copies():
    code = np.arange(600) % 100
    X, y = pd.DataFrame({"code": pd.Categorical(code)}), np.random.default_rng(0).normal(size=100)[code]
    assert np.mean((tj.boost(tj.losses.squared_error, X, y).predict(X) - y) ** 2) < 0.1 * y.var()
