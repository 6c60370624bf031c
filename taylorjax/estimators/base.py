"""What the regressor and the classifier share: the options of `boost`, and reading X."""

import copy
import numbers
from collections.abc import Callable, Iterable
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import check_array, check_random_state
from sklearn.utils.validation import check_is_fitted, validate_data

from taylorjax.boosting.boost import boost
from taylorjax.boosting.data.folds import is_index_list
from taylorjax.inputs.devices import read_devices
from taylorjax.inputs.tables.row_order import check_same_order
from taylorjax.inputs.tables.table import is_sparse, named_columns
from taylorjax.losses.loss import Loss


class BoostingEstimator(BaseEstimator):
    def __init__(
        self,
        loss: Callable | None = None,
        *,
        outputs: int = 1,
        rounds: int | None = None,
        learning_rate: float | None = None,
        max_depth: int = 6,
        l2: float | None = None,
        min_leaf: float | None = None,
        subsample: float | None = None,
        colsample: float | None = None,
        monotone: Any = None,
        validation: Any = None,
        order: int = 2,
        start: Any = None,
        random_state: Any = 0,
        devices: Any = None,
        max_rounds: int | None = None,
        shared: Any = None,
        interactions: Iterable[Iterable[str | int]] | None = None,
        metric: Callable | None = None,
        callback: Callable | None = None,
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
        self.max_rounds = max_rounds
        self.shared = shared
        self.interactions = interactions
        self.metric = metric
        self.callback = callback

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
        tags.input_tags.allow_nan = tags.input_tags.sparse = True
        return tags

    def __sklearn_clone__(self) -> Self:
        # JAX's devices cannot be copied, and a copy of a callback would keep what it sees to itself.
        bare = copy.copy(self).set_params(devices=None, callback=None)
        return BaseEstimator.__sklearn_clone__(bare).set_params(devices=self.devices, callback=self.callback)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(super().__getstate__())
        if not (self.devices is None or isinstance(self.devices, numbers.Integral)):
            state["_devices"] = [(d.platform, d.id) for d in read_devices(state.pop("devices"), ())]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        if wanted := state.pop("_devices", None):
            try:
                here = {(device.platform, device.id): device for device in jax.devices(wanted[0][0])}
                state["devices"] = [here[each] for each in wanted]
            except (RuntimeError, KeyError):  # a fitted model must open on a machine without them
                state["devices"] = None
        super().__setstate__(state)

    def _boost(self, loss: Loss, train: tuple, held: tuple, read_y: Callable, **changes: object) -> None:
        """`train` and `held` are X, y, the weights and the groups, as they were given."""
        options = self.get_params(deep=False) | {"loss": loss} | changes
        seed = options.pop("random_state")
        if not isinstance(seed, numbers.Integral):
            seed = check_random_state(seed).randint(2**31 - 1)
        if isinstance(self.validation, tuple | list) and not is_index_list(self.validation):
            raise ValueError(
                "pass validation rows as fit(X, y, X_val=..., y_val=...). As an option they would skip the "
                "steps of a Pipeline, which can transform X_val"
            )
        check_same_order(dict(zip(("X", "y", "sample_weight", "groups"), train, strict=True)))
        if any(part is not None for part in held):
            if held[0] is None or held[1] is None or self.validation is not None:
                raise ValueError("X_val and y_val go together, and in place of the option validation")
            check_same_order(
                dict(zip(("X_val", "y_val", "sample_weight_val", "groups_val"), held, strict=True))
            )
            options["validation"] = _as_table(held[0], fewest=1), read_y(held[1]), *held[2:]
        if loss.by_group and train[3] is None:
            raise ValueError(
                "this loss is by group, so fit needs groups=. A search passes them on only with scikit-learn's "
                "metadata routing, after set_fit_request(groups=True).set_score_request(groups=True)"
            )
        X = _as_table(train[0], fewest=1)
        self.forest_ = boost(X=X, y=read_y(train[1]), weights=train[2], groups=train[3], seed=seed, **options)
        self.loss_ = loss
        self.n_features_in_ = len(self.forest_.feature_names)
        self.__dict__.pop("feature_names_in_", None)
        if self.forest_.schema.named and all(isinstance(name, str) for name in named_columns(X) or ()):
            self.feature_names_in_ = np.array(self.forest_.feature_names, dtype=object)

    def _table(self, X: Any) -> Any:
        """X, checked. The forest finds named columns by name, so their order and any others do not matter."""
        check_is_fitted(self)
        X = _as_table(X, fewest=0)
        if (isinstance(X, np.ndarray) or is_sparse(X)) and X.ndim == 2 and X.shape[1] != self.n_features_in_:
            validate_data(self, X, reset=False, skip_check_array=True)  # raises, in scikit-learn's words
        return X

    def _require_y(self, y: object) -> None:
        if y is None:
            raise ValueError(f"{type(self).__name__} requires y to be passed, but the target y is None")


def _as_table(X: Any, fewest: int) -> Any:
    """Frames stay as they are, with their categories. Anything else must be a matrix."""
    is_matrix = isinstance(X, np.ndarray | jax.Array) and X.ndim == 2 and X.size > 0
    if is_matrix or named_columns(X) is not None:
        return X
    mixed = isinstance(X, list | tuple)  # NumPy would turn the numbers beside a label into text
    X = np.array(X, dtype=object) if mixed else X
    return check_array(
        X, "csr", dtype=None, ensure_all_finite=False, ensure_min_samples=fewest, input_name="X"
    )
