"""A trained model."""

import dataclasses
import functools
import os
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpy.typing import ArrayLike

from taylorjax.boosting import kernels
from taylorjax.boosting.data.schema import Schema, matrix_of
from taylorjax.boosting.model import explanation, export, listing, onnx_export, storage
from taylorjax.boosting.model.contents import Contents
from taylorjax.boosting.tree.layout import Binning, Trees
from taylorjax.boosting.tree.protocol import Scorer
from taylorjax.inputs.options import check_count
from taylorjax.inputs.tables.row_order import check_same_order
from taylorjax.inputs.tables.table import is_sparse, on_device, on_host, read_table, table_of_one_row
from taylorjax.inputs.tables.targets import read_target
from taylorjax.losses.loss import LINKS, link_function, with_offset
from taylorjax.program.tracing import is_tracer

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
            held out. "metric" has the fit's metric, on those rows or else on the training rows.
    """

    start: np.ndarray
    mixing: np.ndarray
    binning: Binning
    trees: Trees
    history: dict[str, np.ndarray]
    schema: Schema = dataclasses.field(metadata={"static": True})
    link: str | None = dataclasses.field(metadata={"static": True})
    witnesses: np.ndarray | None = None  # hashes of a few training rows, by which a continued fit knows them

    @property
    def outputs(self) -> int:
        return len(self.start)

    @property
    def rounds(self) -> int:
        return len(self.trees.value) // self.outputs

    @property
    def feature_names(self) -> list[str]:
        return self.schema.names

    def predict(self, X: Any, trees: int | None = None, offset: ArrayLike | None = None) -> Any:
        """The score F of each row, of shape (rows,) or (rows, outputs), from the first `trees` rounds.

        A single row, given as a vector or a dict, gets its score without the rows axis. Under `jit` and
        `vmap`, X is a numeric array. A category is its label if that is a number, and else its place in `schema`.
        An `offset` is added as the built-in losses add the one in y: one number, or one for each row or score.
        """
        if offset is not None:
            check_same_order({"X": X, "offset": offset})
            return self._with_offset(self.predict(X, trees), offset)
        rounds = self.rounds if trees is None else check_count("trees", trees, 0, self.rounds)
        if (table := table_of_one_row(X, len(self.schema.features))) is not None:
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
        in_jax = kernels.IN_JAX.scorer(self.binning, self.trees, self.start)
        if on_device(values) or is_tracer(self.start):
            return in_jax(values.toarray() if is_sparse(values) else values, count)
        if not is_sparse(values) and len(values) >= ACCELERATED_ROWS and jax.default_backend() != "cpu":
            with jax.enable_x64(True):
                return np.array(in_jax(values.view(), count))
        return self._score_on_host(values, count)

    def predict_response(self, X: Any, trees: int | None = None, offset: ArrayLike | None = None) -> Any:
        """The score through the loss's link: means, probabilities or a distribution's parameters."""
        if (respond := link_function(self.link or "", self.outputs)) is None:
            raise ValueError(
                "this forest's loss has no link. Apply your own to predict(X), or train with "
                f"tj.losses.Loss(your_function, link=...), one of {list(LINKS)}"
            )
        scores = self.predict(X, trees, offset)
        return respond(jnp if isinstance(scores, jax.Array) else np, scores)

    def importance(self, kind: str = "gain", output: int | None = None) -> dict[str, float]:
        """For each feature, in order: the total "gain" of its splits, or their "count"; for one `output` or all."""
        return explanation.importance(self._contents, kind, output)

    def to_frame(self) -> Any:
        """A pandas frame with a row for each node of each tree. Needs the `pandas` extra.

        A row goes `right` if its `feature` is at least `threshold`, or among `categories`.
        """
        return listing.to_frame(self._contents)

    def shap_values(self, X: Any) -> np.ndarray:
        """Each feature's share of each row's score, then the baseline, so that a row sums to its score.

        The shape is (rows, features + 1), or (rows, features + 1, outputs). Needs the `shap` extra.
        """
        if (table := table_of_one_row(X, len(self.schema.features))) is not None:
            return self.shap_values(table)[0]
        values = matrix_of(read_table(np.asarray(X) if isinstance(X, jax.Array) else X), self.schema)
        explanation.check_size(self._contents, values.shape[0])
        values = on_host(values, dense=True)
        shares = explanation.shap_values(self._contents, values, self.sums(values).T)
        return shares[..., 0] if self.outputs == 1 else shares

    def to_xgboost(self) -> Any:
        """An `xgboost.Booster` whose margins are this forest's scores. Needs the `xgboost` extra."""
        return export.to_xgboost(self._contents)

    def to_onnx(self) -> Any:
        """An `onnx.ModelProto` that gives "score" and, with a link, "response", in float64. Needs the `onnx` extra.

        Its input is one matrix "X". If the forest has categories, it is a vector for each column, by name.
        """
        return onnx_export.to_onnx(self._contents)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write one file, which `tj.load` reads without the loss. A failed save leaves the old file whole."""
        storage.write(self._contents, path)

    def __repr__(self) -> str:
        losses = "".join(
            f", {name}{' loss' * (name != 'metric')} {curve[min(self.rounds, len(curve) - 1)]:.4g}"
            for name, curve in self.history.items()
            if not is_tracer(curve)
        )
        outputs = f", {self.outputs} outputs" if self.outputs > 1 else ""
        return f"Forest({self.rounds} rounds, {len(self.schema.features)} features{outputs}{losses})"

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def _with_offset(self, F: Any, offset: Any) -> Any:
        if not is_tracer(offset):
            read = read_target([offset] if np.ndim(offset) == 0 else offset, None, "offset")
            read = np.column_stack(list(read.values())) if isinstance(read, dict) else read
            offset = read[0] if np.ndim(offset) == 0 else read[:, 0] if read.shape[1:] == (1,) else read
        if np.ndim(offset) == 0:
            offset = offset + np.zeros(np.shape(F)[: np.ndim(F) - (self.outputs > 1)])
        return with_offset(F, offset, self.link)

    @functools.cached_property
    def _score_on_host(self) -> Scorer:
        return kernels.ON_HOST.scorer(self._contents.binning, self._contents.trees, self._contents.start)

    @functools.cached_property
    def _contents(self) -> Contents:
        # Copies are plain writable arrays whatever the leaves were, so the kernels compile for one type.
        arrays = [self.start, self.mixing, self.binning, self.trees, self.history]
        *arrays, witnesses = jax.tree.map(np.array, [*arrays, self.witnesses])
        return Contents._make([*arrays, self.schema, self.link, witnesses])


def load(path: str | os.PathLike[str]) -> Forest:
    """Read a forest that `Forest.save` wrote. The file holds only data, so no loss code is needed or run.

    Raises:
        ValueError: if the file is not a saved forest, is damaged, or has a newer format than this release's.
    """
    return Forest(*storage.read(path))
