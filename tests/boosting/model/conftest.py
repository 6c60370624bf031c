import numpy as np
import pytest

import taylorjax as tj


@pytest.fixture(params=["squared", "continued", "binary", "classes", "mixed", "no trees"])
def forest(request, forests):
    return forests[request.param]


@pytest.fixture(scope="session")
def coded(table):
    """`coded(forest)` is the table as numbers, with categories by their place in the forest's schema.

    With `labels`, those that are numbers stay themselves, as `predict` takes them.
    """

    def code(forest, labels=False):
        X = table[0].copy()
        for feature in forest.schema.features[2 : 3 if labels else 4]:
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
