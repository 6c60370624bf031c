"""Boosting as a scikit-learn classifier."""

import contextlib
from typing import Any, Self

import narwhals.stable.v2 as nw
import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin
from sklearn.metrics import accuracy_score
from sklearn.utils import column_or_1d
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import check_classification_targets

from taylorjax import losses
from taylorjax.estimators import probabilities
from taylorjax.estimators.base import BoostingEstimator
from taylorjax.inputs.tables.columns import as_numbers, as_series, read_column
from taylorjax.inputs.tables.row_order import check_same_order
from taylorjax.inputs.tables.table import named_columns
from taylorjax.losses.loss import Loss, as_loss

_FOCAL = losses.focal().function.function  # type: ignore[attr-defined]


class BoostingClassifier(ClassifierMixin, BoostingEstimator):
    """Newton boosting for labels of any type, by default of log loss. The options are those of `tj.boost`.

    A loss of your own gets y as the label's place in `classes_`. F is one number for two classes, and one
    for each class otherwise.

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
        classes, codes = np.unique(_as_labels(_without_offset(y)[0]), return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y must have two classes or more, but has {len(classes)} class(es)")
        loss = losses.log_loss if self.loss is None else as_loss(self.loss)
        if len(classes) > 2 and loss == losses.log_loss:
            loss = losses.softmax
        if _without_offset(y)[1] is not None and not loss.takes_offset:
            raise ValueError(
                "y has an offset, so the loss must be built in or tj.losses.Loss(fn, takes_offset=True)"
            )
        if len(classes) > 2 and loss.link == "logit":
            raise ValueError(f"{loss} is for two classes, but y has {len(classes)}")
        outputs = len(classes) if len(classes) > 2 or loss.link == "softmax" else 1
        if self.outputs not in (1, len(classes)):
            raise ValueError(f"outputs is {self.outputs!r}, but y has {len(classes)} classes")

        def read_y(given: Any) -> Any:
            labels, offset = _without_offset(given)
            if given is not y and len(unknown := np.setdiff1d(labels := _as_labels(labels), classes)):
                raise ValueError(f"the validation y has labels that y lacks: {unknown.tolist()}")
            places = codes if given is y else np.searchsorted(classes, labels)
            return places if offset is None else {"y": places, "offset": offset}

        given = (X, y, sample_weight, groups), (X_val, y_val, sample_weight_val, groups_val)
        self._boost(loss, *given, read_y, outputs=max(outputs, self.outputs))
        self.classes_ = classes
        self._has_probabilities = _gives_probabilities(loss, len(classes), self.forest_.outputs)
        return self

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """The share of rows that are classified rightly."""
        check_same_order({"X": X, "y": y, "sample_weight": sample_weight})
        labels, offset = _without_offset(y)
        return accuracy_score(_as_labels(labels), self.predict(X, offset), sample_weight=sample_weight)

    def _offers_probabilities(self) -> bool:
        if hasattr(self, "_has_probabilities"):
            offers = self._has_probabilities
        else:  # before a fit, the number of classes is not known
            loss, offers = as_loss(self.loss or losses.log_loss), True
            for shape in (3, 3), (2, 1):
                with contextlib.suppress(Exception):  # fit says what is wrong with a loss
                    offers = _gives_probabilities(loss, *shape)
        if not offers:
            raise AttributeError(
                "this loss implies no probabilities: it couples rows or, like hinge loss, has no curvature. "
                "Use decision_function, or wrap the classifier in sklearn.calibration.CalibratedClassifierCV"
            )
        return True

    def predict(self, X: Any, offset: ArrayLike | None = None) -> np.ndarray:
        decision = self.decision_function(X, offset)
        return self.classes_[decision.argmax(1) if decision.ndim > 1 else (decision > 0).astype(int)]

    @available_if(_offers_probabilities)
    def predict_proba(self, X: Any, offset: ArrayLike | None = None) -> np.ndarray:
        """The probability of each of `classes_`, through the loss's link or else as its gradients imply."""
        X = self._table(X)
        if _link_gives_probabilities(self.loss_):
            p = np.asarray(self.forest_.predict_response(X, offset=offset))
            return p if p.ndim > 1 else np.stack([1 - p, p], axis=1)
        return probabilities.implied_probabilities(self.loss_, self._scores(X, offset), len(self.classes_))

    def decision_function(self, X: Any, offset: ArrayLike | None = None) -> np.ndarray:
        """Log-odds for two classes, and otherwise log-probabilities up to a constant.

        For a loss that implies no probabilities, minus each class's loss stands in for its log-probability.
        """
        X = self._table(X)
        if _link_gives_probabilities(self.loss_) or self.loss_.couples_rows:
            decision = self._scores(X, offset)
        elif self._has_probabilities:
            decision = np.log(self.predict_proba(X, offset).clip(np.finfo(float).tiny))
        else:
            decision = -probabilities.class_losses(self.loss_, self._scores(X, offset), len(self.classes_))
        return decision[:, 1] - decision[:, 0] if decision.shape[1:] == (2,) else decision

    def _scores(self, X: Any, offset: ArrayLike | None) -> np.ndarray:
        return np.asarray(self.forest_.predict(X, offset=offset))


def _link_gives_probabilities(loss: Loss) -> bool:
    return loss.link in ("logit", "softmax") and getattr(loss.function, "function", None) is not _FOCAL


def _gives_probabilities(loss: Loss, classes: int, outputs: int) -> bool:
    if _link_gives_probabilities(loss):
        return True
    return not (loss.couples_rows or probabilities.is_piecewise_linear(loss, classes, outputs))


def _without_offset(y: Any) -> tuple[Any, Any]:
    """The labels, and the column "offset" if y has one beside them."""
    columns = named_columns(y) or {}
    if len(columns) != 2 or "offset" not in columns:
        return y, None
    offset = columns.pop("offset")
    return columns.popitem()[1], offset


def _as_labels(y: Any) -> np.ndarray:
    """The labels in their own type, once the reader of all columns has found none missing or mixed."""
    if isinstance(cells := as_series(y), nw.Series):
        labels = cells.to_numpy()
    else:
        # NumPy would turn a NaN in a list of strings into the label "nan".
        labels = column_or_1d(np.array(y, dtype=object) if isinstance(y, list | tuple) else y, warn=True)
        cells = np.ma.array(labels, mask=np.ma.getmask(y))
    column = read_column(cells, "y")
    for row in np.flatnonzero(np.isnan(column.values))[:1]:
        raise ValueError(f"y is missing at row {row}: it is NaN, None or masked. Drop such rows")
    if labels.dtype == object and as_numbers(column).kind == "number":
        labels = np.array(labels.tolist())
    # Fractions are labels too, as half-star ratings are, unless they are as varied as measurements.
    if labels.dtype.kind == "f" and (np.isinf(labels).any() or len(np.unique(labels)) ** 2 > len(labels)):
        check_classification_targets(labels)
    return labels
