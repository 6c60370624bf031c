"""A trained model."""

import dataclasses
import functools
import os
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from taylorjax.boosting import explanation, export, forest_file
from taylorjax.boosting.kernels import portable_tables
from taylorjax.boosting.kernels.cpu import walking
from taylorjax.boosting.layout import Binning, Trees
from taylorjax.boosting.options import whole_number
from taylorjax.boosting.tables import Schema, matrix_of, on_device, read_table
from taylorjax.losses.loss import LINKS

# Fewer rows than this are scored on the host sooner than an accelerator could compile for their shape.
ACCELERATED_ROWS = 1_000_000


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Forest:
    """A sum of trees, as `boost` returns it. It is a pytree, and holds no loss code.

    Each round adds one tree for each output: tree t adds to sum t % outputs. The score is
    `(start + sums) @ mixing`, where `mixing` is the identity unless the outputs were strongly coupled.

    Attributes:
        history: the mean loss before the first round and after each: "train", and "validation" if rows were
            held out.
    """

    start: Any
    mixing: Any
    binning: Binning
    trees: Trees
    history: dict[str, Any]
    schema: Schema = dataclasses.field(metadata={"static": True})
    link: str | None = dataclasses.field(metadata={"static": True})

    @property
    def outputs(self) -> int:
        return len(self.start)

    @property
    def rounds(self) -> int:
        return len(self.trees.value) // self.outputs

    @property
    def feature_names(self) -> list[str]:
        return [feature.name for feature in self.schema.features]

    def predict(self, X: Any, trees: int | None = None) -> Any:
        """The score F of each row, of shape (rows,) or (rows, outputs), from the first `trees` rounds.

        A single row, given as a vector or a dict, gets its score without the rows axis. Under `jit` and
        `vmap`, X is a numeric array, with categories given by their place in `schema`.
        """
        rounds = self.rounds if trees is None else whole_number("trees", trees, 0, self.rounds)
        if (table := _table_of_one_row(X, len(self.schema.features))) is not None:
            return self.predict(table, trees)[0]
        values = matrix_of(read_table(X), self.schema)
        sums = self.sums(values, rounds)
        if self.outputs == 1:
            return sums[0]
        if isinstance(sums, np.ndarray) and np.array_equal(self.mixing, np.eye(self.outputs)):
            return sums.T
        return (sums[:, :, None] * self.mixing[:, None]).sum(0)

    def sums(self, values: Any, rounds: int | None = None) -> Any:
        """The scores before mixing, as (outputs, rows), for a matrix that follows `schema`."""
        count = (self.rounds if rounds is None else rounds) * self.outputs
        if on_device(values) or isinstance(self.start, jax.core.Tracer):
            return self._sums_in_jax(values, count)
        if len(values) >= ACCELERATED_ROWS and jax.default_backend() != "cpu":
            with jax.enable_x64(True):
                return np.array(self._sums_in_jax(values.view(), count))
        start, binning, walk = self._on_host
        sums = np.repeat(start[:, None], len(values), axis=1)
        walking.add_scores(values, binning, walk, count, sums)
        return sums

    def predict_response(self, X: Any, trees: int | None = None) -> Any:
        """The score through the loss's link: means, probabilities or a distribution's parameters."""
        if self.link is None:
            raise ValueError(
                "this forest's loss has no link. Apply your own to predict(X), or train with "
                f"tj.losses.Loss(your_function, link=...), one of {list(LINKS)}"
            )
        scores = self.predict(X, trees)
        return LINKS[self.link](jnp if isinstance(scores, jax.Array) else np, scores)

    def importance(self, kind: str = "gain") -> dict[str, float]:
        """For each feature, in order: the total "gain" of its splits, or their "count"."""
        return explanation.importance(self, kind)

    def shap_values(self, X: Any) -> np.ndarray:
        """Each feature's share of each row's score, then the baseline, so that a row sums to its score.

        The shape is (rows, features + 1), or (rows, features + 1, outputs). Needs the `shap` extra.
        """
        if (table := _table_of_one_row(X, len(self.schema.features))) is not None:
            return self.shap_values(table)[0]
        table = read_table(np.asarray(X) if isinstance(X, jax.Array) else X)
        shares = explanation.shap_values(self, matrix_of(table, self.schema))
        return shares[..., 0] if self.outputs == 1 else shares

    def to_xgboost(self) -> Any:
        """An `xgboost.Booster` whose margins are this forest's scores. Needs the `xgboost` extra."""
        return export.to_xgboost(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, which `tj.load` reads without the loss. A failed save leaves the old file whole."""
        forest_file.write(self, path)

    def __repr__(self) -> str:
        losses = "".join(
            f", {name} loss {curve[min(self.rounds, len(curve) - 1)]:.4g}"
            for name, curve in self.history.items()
            if not isinstance(curve, jax.core.Tracer)
        )
        outputs = f", {self.outputs} outputs" if self.outputs > 1 else ""
        return f"Forest({self.rounds} rounds, {len(self.schema.features)} features{outputs}{losses})"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _sums_in_jax(self, values: Any, count: int) -> Any:
        trees = Trees(*(array[:count] for array in self.trees))
        # Views, because JAX remembers in which float mode it first saw each NumPy array.
        return portable_tables.scores(
            values, *jax.tree.map(lambda a: a[:], (self.binning, trees, self.start))
        )

    @functools.cached_property
    def _on_host(self) -> tuple[np.ndarray, Binning, walking.Walk]:
        # Copies are plain writable arrays whatever the leaves were, so the kernels compile for one type.
        start, binning, trees = jax.tree.map(np.array, (self.start, self.binning, self.trees))
        return start, binning, walking.plan_walk(trees)


def _table_of_one_row(X: Any, features: int) -> Any:
    """X as a table if it is a single row, and otherwise None."""
    if isinstance(X, np.ndarray | jax.Array):
        # With one feature a vector is a column, unless `vmap` has just taken it from a matrix.
        is_row = X.shape == (features,) and (features > 1 or isinstance(X, jax.core.Tracer))
        return X[None] if is_row and not X.dtype.names else None
    if isinstance(X, list | tuple):
        return (
            [X] if len(X) == features > 1 and np.ndim(X[0]) == 0 and not isinstance(X[0], Mapping) else None
        )
    is_labelled_row = features > 1 and getattr(X, "ndim", None) == 1 and hasattr(X, "items")  # frame.iloc[0]
    if is_labelled_row or (isinstance(X, Mapping) and X and np.ndim(next(iter(X.values()))) == 0):
        return {name: [cell] for name, cell in X.items()}
    return None
