"""Boosting as a scikit-learn regressor."""

import functools
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import RegressorMixin
from sklearn.metrics import r2_score

from taylorjax import losses
from taylorjax.boosting.row_derivatives import by_groups
from taylorjax.boosting.train.criterion import trace_loss
from taylorjax.estimators.base import BoostingEstimator
from taylorjax.inputs.tables.row_order import check_same_order
from taylorjax.inputs.tables.table import named_columns
from taylorjax.inputs.tables.targets import read_target, read_weights
from taylorjax.losses.loss import Loss, as_loss
from taylorjax.losses.observations import width


class BoostingRegressor(RegressorMixin, BoostingEstimator):
    """Newton boosting of any loss, squared error by default. The options are those of `tj.boost`.

    `y` may be a frame whose columns the loss reads, so that exposure or censoring follows the folds.

    Attributes:
        forest_: the `Forest`, to save, export or explain.
    """

    def fit(
        self,
        X: Any,
        y: Any,
        sample_weight: ArrayLike | None = None,
        *,
        groups: object = None,
        X_val: Any = None,
        y_val: Any = None,
        sample_weight_val: ArrayLike | None = None,
        groups_val: object = None,
    ) -> Self:
        """Validation rows, if given, choose the number of rounds and are never trained on."""
        self._require_y(y)
        loss = losses.squared_error if self.loss is None else as_loss(self.loss)
        self._boost(
            loss,
            (X, y, sample_weight, groups),
            (X_val, y_val, sample_weight_val, groups_val),
            functools.partial(_as_target, loss),
        )
        return self

    def predict(self, X: Any, offset: ArrayLike | None = None) -> np.ndarray:
        """The response (for a distribution, its mean), or the score if the loss has no link."""
        X = self._table(X)
        respond = self.forest_.predict_response if self.forest_.link else self.forest_.predict
        response = np.asarray(respond(X, offset=offset))
        return response[:, 0] if self.loss_ in (losses.normal, losses.negative_binomial) else response

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None, groups: object = None) -> float:
        """R² where y is shaped like the predictions. Otherwise, and for a quantile or groups, minus the mean loss."""
        check_same_order({"X": X, "y": y, "sample_weight": sample_weight, "groups": groups})
        predicted = self.predict(X)
        y = read_target(_as_target(self.loss_, y), len(predicted))
        plain = next(iter(y.values())) if isinstance(y, dict) and len(y) == 1 else y
        if self.loss_.by_group:
            shares = by_groups(self.loss_, y, jnp.asarray(self.forest_.predict(X)), groups)[0]
            return -float(np.average(shares, weights=read_weights(sample_weight, len(shares))))
        if not (isinstance(plain, dict) or losses.is_quantile(self.loss_)) and plain.shape == predicted.shape:
            return r2_score(plain, predicted, sample_weight=sample_weight)
        (loss, y), F = trace_loss(self.loss_, y, self.forest_.outputs), self.forest_.predict(X)
        if self.loss_.couples_rows:
            if sample_weight is not None:
                raise ValueError("sample_weight cannot work with a loss that couples rows")
            return -float(loss(y, F)) / len(F)
        return -float(np.average(jax.vmap(loss)(y, F), weights=read_weights(sample_weight, len(F))))

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


def _as_target(loss: Loss, y: Any) -> Any:
    """A frame is a matrix of targets to the losses that take one, and named columns to all others."""
    columns = named_columns(y)
    if columns is None:
        return y if hasattr(y, "shape") else np.asarray(y)
    if loss.outputs is width and not {"exposure", "event", "offset"} & columns.keys():
        return np.column_stack(list(read_target(y, None).values()))
    return y
