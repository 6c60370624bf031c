"""`boost` as scikit-learn estimators."""

import numbers
from typing import Any, Self

import jax
import narwhals.stable.v2 as nw
import numpy as np

from taylorjax import losses
from taylorjax.boosting import probabilities
from taylorjax.boosting.fit import boost
from taylorjax.boosting.objective import as_loss, trace_loss
from taylorjax.boosting.tables import named_columns
from taylorjax.boosting.targets import read_target, read_weights
from taylorjax.extras import require
from taylorjax.losses.loss import Loss
from taylorjax.losses.observations import width

require("sklearn", "sklearn")

from sklearn.base import BaseEstimator, ClassifierMixin, RegressorMixin  # noqa: E402
from sklearn.metrics import r2_score  # noqa: E402
from sklearn.utils import check_array, check_random_state, column_or_1d  # noqa: E402
from sklearn.utils.multiclass import check_classification_targets  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["BoostingClassifier", "BoostingRegressor"]


class _Boosting(BaseEstimator):
    def __init__(
        self,
        loss: Any = None,
        *,
        outputs: int = 1,
        rounds: int | None = None,
        learning_rate: float | None = None,
        max_depth: int = 6,
        l2: float = 1.0,
        min_leaf: float | None = None,
        subsample: float | None = None,
        colsample: float | None = None,
        monotone: Any = None,
        validation: Any = None,
        order: int = 2,
        start: Any = None,
        random_state: Any = 0,
        devices: Any = None,
    ) -> None:
        self.loss = loss
        self.outputs = outputs
        self.rounds = rounds
        self.learning_rate = learning_rate
        self.max_depth = max_depth
        self.l2 = l2
        self.min_leaf = min_leaf
        self.subsample = subsample
        self.colsample = colsample
        self.monotone = monotone
        self.validation = validation
        self.order = order
        self.start = start
        self.random_state = random_state
        self.devices = devices

    @property
    def feature_importances_(self) -> np.ndarray:
        """Each feature's share of the gain."""
        check_is_fitted(self)
        gain = np.array(list(self.forest_.importance().values()))
        return gain / (gain.sum() or 1)

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "forest_")

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        return tags

    def _boost(self, loss: Loss, X: Any, y: Any, weights: Any, read_y: Any, **changes: Any) -> None:
        options = self.get_params(deep=False) | {"loss": loss} | changes
        seed = options.pop("random_state")
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        if isinstance(held := self.validation, tuple | list) and len(held) > 1:
            options["validation"] = (held[0], read_y(held[1]), *held[2:])
        X = _as_table(X, fitting=True)
        self.forest_ = boost(X=X, y=y, weights=weights, seed=seed, **options)
        self.loss_ = loss
        self.n_features_in_ = len(self.forest_.feature_names)
        self.__dict__.pop("feature_names_in_", None)
        if self.forest_.schema.named and all(isinstance(name, str) for name in named_columns(X) or ()):
            self.feature_names_in_ = np.array(self.forest_.feature_names, dtype=object)

    def _table(self, X: Any) -> Any:
        """X, checked. The forest finds named columns by name, so their order and any others do not matter."""
        check_is_fitted(self)
        X = _as_table(X, fitting=False)
        if isinstance(X, np.ndarray) and X.ndim == 2 and X.shape[1] != self.n_features_in_:
            validate_data(self, X, reset=False, skip_check_array=True)  # raises, in scikit-learn's words
        return X

    def _require_y(self, y: Any) -> None:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")


class BoostingRegressor(RegressorMixin, _Boosting):
    """Newton boosting of any loss, squared error by default. The options are those of `tj.boost`.

    `y` may be a frame whose columns the loss reads, so that exposure or censoring follows the folds.

    Attributes:
        forest_: the `Forest`, to save, export or explain.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self._require_y(y)
        loss = losses.squared_error if self.loss is None else as_loss(self.loss)
        self._boost(loss, X, _as_target(loss, y), sample_weight, lambda held: _as_target(loss, held))
        return self

    def predict(self, X: Any) -> np.ndarray:
        """The response (for a distribution, its mean), or the score if the loss has no link."""
        X = self._table(X)
        response = np.asarray(
            (self.forest_.predict_response if self.forest_.link else self.forest_.predict)(X)
        )
        return response[:, 0] if self.loss_ in (losses.normal, losses.negative_binomial) else response

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R² where y is shaped like the predictions; otherwise, as with exposure, minus the mean loss."""
        predicted = self.predict(X)
        y = read_target(_as_target(self.loss_, y), len(predicted))
        plain = next(iter(y.values())) if isinstance(y, dict) and len(y) == 1 else y
        if not isinstance(plain, dict) and plain.shape == predicted.shape:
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


class BoostingClassifier(ClassifierMixin, _Boosting):
    """Newton boosting for labels of any type, by default of log loss. The options are those of `tj.boost`.

    A loss of your own gets y as the label's place in `classes_`. F is one number for two classes, and one
    for each class otherwise.

    Attributes:
        forest_: the `Forest`, to save, export or explain.
    """

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        self._require_y(y)
        classes, codes = np.unique(_as_labels(y), return_inverse=True)
        if len(classes) < 2:
            raise ValueError(f"y must have two classes or more, but has {len(classes)} class(es)")
        loss = losses.log_loss if self.loss is None else as_loss(self.loss)
        if len(classes) > 2 and loss == losses.log_loss:
            loss = losses.softmax
        if len(classes) > 2 and loss.link == "logit":
            raise ValueError(f"{loss} is for two classes, but y has {len(classes)}")
        outputs = len(classes) if len(classes) > 2 or loss.link == "softmax" else 1
        if self.outputs not in (1, len(classes)):
            raise ValueError(f"outputs is {self.outputs!r}, but y has {len(classes)} classes")

        def read_y(held: Any) -> np.ndarray:
            if len(unknown := np.setdiff1d(held := _as_labels(held), classes)):
                raise ValueError(f"the validation y has labels that y lacks: {unknown.tolist()}")
            return np.searchsorted(classes, held)

        self._boost(loss, X, codes, sample_weight, read_y, outputs=max(outputs, self.outputs))
        self.classes_ = classes
        return self

    def predict(self, X: Any) -> np.ndarray:
        decision = self.decision_function(X)
        return self.classes_[decision.argmax(1) if decision.ndim > 1 else (decision > 0).astype(int)]

    def predict_proba(self, X: Any) -> np.ndarray:
        """The probability of each of `classes_`, through the loss's link or else as its gradients imply."""
        X = self._table(X)
        if self._link_gives_probabilities():
            p = np.asarray(self.forest_.predict_response(X))
            return p if p.ndim > 1 else np.stack([1 - p, p], axis=1)
        if not self._implies_probabilities():
            raise ValueError(
                "this loss implies no probabilities: it couples rows or, like hinge loss, has no curvature. "
                "Use decision_function, or wrap the classifier in sklearn.calibration.CalibratedClassifierCV"
            )
        return probabilities.implied_probabilities(self.loss_, self._scores(X), len(self.classes_))

    def decision_function(self, X: Any) -> np.ndarray:
        """Log-odds for two classes, and otherwise log-probabilities up to a constant.

        For a loss that implies no probabilities, minus each class's loss stands in for its log-probability.
        """
        X = self._table(X)
        if self._link_gives_probabilities() or self.loss_.couples_rows:
            decision = self._scores(X)
        elif self._implies_probabilities():
            decision = np.log(self.predict_proba(X).clip(np.finfo(float).tiny))
        else:
            decision = -probabilities.class_losses(self.loss_, self._scores(X), len(self.classes_))
        return decision[:, 1] - decision[:, 0] if decision.shape[1:] == (2,) else decision

    def _scores(self, X: Any) -> np.ndarray:
        return np.asarray(self.forest_.predict(X))

    def _link_gives_probabilities(self) -> bool:
        is_focal = getattr(self.loss_.function, "function", None) is _FOCAL
        return self.loss_.link in ("logit", "softmax") and not is_focal

    def _implies_probabilities(self) -> bool:
        shape = len(self.classes_), self.forest_.outputs
        return not (self.loss_.couples_rows or probabilities.is_piecewise_linear(self.loss_, *shape))


_FOCAL = losses.focal().function.function  # type: ignore[attr-defined]


def _as_table(X: Any, fitting: bool) -> Any:
    """Frames stay as they are, with their categories. Anything else must be a dense matrix."""
    is_matrix = isinstance(X, np.ndarray | jax.Array) and X.ndim == 2 and X.size > 0
    if is_matrix or named_columns(X) is not None:
        return X
    mixed = isinstance(X, list | tuple)  # NumPy would turn the numbers beside a label into text
    return check_array(
        np.array(X, dtype=object) if mixed else X,
        dtype=None,
        ensure_all_finite=False,
        ensure_min_samples=int(fitting),
        input_name="X",
    )


def _as_target(loss: Loss, y: Any) -> Any:
    """A frame is a matrix of targets to the losses that take one, and named columns to all others."""
    columns = named_columns(y)
    if columns is None:
        return y if hasattr(y, "shape") else np.asarray(y)
    if loss.outputs is width and not {"exposure", "event"} & columns.keys():
        return np.column_stack(list(read_target(y, None).values()))
    return y


def _as_labels(y: Any) -> np.ndarray:
    series = nw.from_native(y, series_only=True, pass_through=True)
    if isinstance(series, nw.Series):
        for row in series.is_null().arg_true().head(1):
            raise ValueError(f"y is missing at row {row}; drop such rows")
        y = series.to_numpy()
    # NumPy would turn a NaN in a list of strings into the label "nan".
    labels = column_or_1d(np.array(y, dtype=object) if isinstance(y, list | tuple) else y, warn=True)
    for row in np.flatnonzero((labels != labels) | (labels.dtype == object and labels == None))[:1]:  # noqa: E711
        raise ValueError(f"y is missing at row {row}: it is NaN or None. Drop such rows")
    if labels.dtype == object:
        kinds = set(map(type, labels))
        if all(issubclass(kind, numbers.Real | np.bool_) for kind in kinds):
            labels = np.array(labels.tolist())
        elif len({issubclass(kind, str) for kind in kinds}) > 1:
            raise ValueError("y mixes strings with other labels; make them all one type")
    # Fractions are labels too, as half-star ratings are, unless they are as varied as measurements.
    if labels.dtype.kind == "f" and (np.isinf(labels).any() or len(np.unique(labels)) ** 2 > len(labels)):
        check_classification_targets(labels)
    return labels
