"""`boost` as scikit-learn estimators."""

from taylorjax.extras import require

require("sklearn", "sklearn")

from taylorjax.estimators.classifier import BoostingClassifier  # noqa: E402
from taylorjax.estimators.regressor import BoostingRegressor  # noqa: E402

__all__ = ["BoostingClassifier", "BoostingRegressor"]
