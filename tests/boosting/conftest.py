import numpy as np
import pandas as pd
import pytest

import taylorjax as tj


def _table(rows, seed):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": random.normal(size=rows),
            "gaps": np.where(random.random(rows) < 0.3, np.nan, random.integers(0, 4, rows)),
            "colour": pd.Categorical(random.choice(["red", "green", "a\nb", 'say "$"', None], rows)),
            "shop": pd.Categorical(random.integers(-5, 300, rows)),
        }
    )
    signal = (
        np.sin(2 * frame.age)
        + frame.gaps.isna() * (1 + frame.age)
        + frame.colour.isin(["red", "a\nb"])
        + frame.shop.astype(int) % 3 / 2
    )
    return frame, signal.to_numpy() + 0.3 * random.normal(size=rows)


@pytest.fixture(scope="session")
def table():
    """Numbers, missing cells, a few categories and many, with a target that depends on them all."""
    return _table(3000, 0)


@pytest.fixture(scope="session")
def forests(table):
    X, y = table
    options = {"rounds": 6, "max_depth": 4, "learning_rate": 0.3}
    first = tj.boost(tj.losses.squared_error, X[:2900], y[:2900], **options)
    classes = tj.boost(tj.losses.softmax, X, np.digitize(y, [0.7, 1.8]), **options)
    mixing = np.array([[1.0, 0.5, 0.0], [-0.25, 2.0, 1.0], [0.0, 0.3, 1.0]])
    return {
        "squared": first,
        "continued": tj.boost(tj.losses.squared_error, X, y, start=first, **options),
        "binary": tj.boost(tj.losses.log_loss, X, y > 1, **options),
        "classes": classes,
        "mixed": tj.Forest(**classes.__getstate__() | {"mixing": mixing, "link": "log"}),
        "no trees": tj.boost(tj.losses.squared_error, X, y, **options | {"rounds": 0}),
    }


@pytest.fixture(params=["squared", "continued", "binary", "classes", "mixed", "no trees"])
def forest(request, forests):
    return forests[request.param]


@pytest.fixture(scope="session")
def coded(table):
    """`coded(forest)` is the table as numbers, with categories by their place in the forest's schema."""

    def code(forest):
        X = table[0].copy()
        for feature in forest.schema.features[2:]:
            X[feature.name] = [feature.codes.get(str(label), np.nan) for label in X[feature.name]]
        return X.to_numpy(float)

    return code


@pytest.fixture(scope="session")
def fit_numbers():
    """Squared error on four columns, the last three constant, in a shape that the other fixtures compile."""

    def fit(x, y, **options):
        X = np.column_stack([x, np.zeros((len(x), 3))])
        return X, tj.boost(tj.losses.squared_error, X, y, **{"rounds": 6, "max_depth": 4} | options)

    return fit
