"""The options of `boost`, checked, with the defaults that depend on the data."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np

from taylorjax.boosting import kernels
from taylorjax.boosting.data.dataset import Dataset
from taylorjax.boosting.tree.layout import histogram_bytes
from taylorjax.inputs.options import check_count, check_number

MAX_DEPTH = 14
MAX_OUTPUTS = 1000
MAX_ROWS = 2**31 - 2**27
MAX_TABLE_BYTES = 8 << 30  # of histograms, and of a sparse X written out
MAX_FOREST_BYTES = 8 << 30


@dataclasses.dataclass(frozen=True)
class Options:
    """None means that the default is still to be chosen."""

    rounds: int | None
    max_rounds: int | None
    learning_rate: Any
    max_depth: int
    l2: Any
    min_leaf: Any
    subsample: Any
    colsample: Any
    order: int
    seed: int

    def checked(self) -> "Options":
        def optional(check: Callable, name: str, **limits: float) -> Any:
            return None if getattr(self, name) is None else check(name, getattr(self, name), **limits)

        if self.rounds is not None and self.max_rounds is not None:
            raise ValueError(
                "max_rounds limits the search for the number of rounds, so it cannot go with rounds"
            )
        return Options(
            rounds=optional(check_count, "rounds", at_least=0, at_most=10**7),
            max_rounds=optional(check_count, "max_rounds", at_least=0, at_most=10**7),
            learning_rate=optional(check_number, "learning_rate", above=0, at_most=1),
            max_depth=check_count("max_depth", self.max_depth, 1, MAX_DEPTH),
            l2=optional(check_number, "l2", at_least=0),
            min_leaf=optional(check_number, "min_leaf", at_least=0),
            subsample=optional(check_number, "subsample", above=0, at_most=1),
            colsample=optional(check_number, "colsample", above=0, at_most=1),
            order=check_count("order", self.order, 1, 2),
            seed=check_count("seed", self.seed, 0, 2**63 - 1),
        )

    def with_defaults(self, rows: float, features: int, can_sample: bool) -> "Options":
        """A fixed number of rounds gets the textbook algorithm. Choosing them allows slower, noisier learning.

        Then `l2` and `min_leaf` wait for each run, which knows its weights and gradients.
        """
        defaults: dict[str, Any] = {
            "learning_rate": 0.1,
            "l2": 1.0,
            "min_leaf": 0.0,
            "subsample": 1.0,
            "colsample": 1.0,
        }
        if self.rounds is None:
            defaults = {
                "learning_rate": float(np.clip(0.04 * (rows / 10_000) ** 0.25, 0.02, 0.1)),
                "subsample": 0.8 if can_sample else 1.0,
                "colsample": float(np.clip(1.5 / features**0.5, 0.25, 0.75)),
            }
        return dataclasses.replace(self, **{k: v for k, v in defaults.items() if getattr(self, k) is None})


def shared_outputs(shared: Any, outputs: int) -> np.ndarray:
    """Which outputs are one number for all the rows."""
    chosen = np.ravel([] if shared is None else list(shared) if isinstance(shared, set) else shared)
    if chosen.size and (chosen.dtype.kind not in "iu" or chosen.min() < -outputs or chosen.max() >= outputs):
        raise ValueError(f"shared must list outputs from 0 to {outputs - 1}, not {shared!r}")
    return np.isin(np.arange(outputs), chosen % outputs)


def check_sizes(options: Options, data: Dataset, outputs: int) -> None:
    rows, features = data.rows, len(data.schema.features)
    if rows > MAX_ROWS:
        raise ValueError(f"X has {rows:,} rows; the limit is {MAX_ROWS:,}")
    if not kernels.can_scan(data.cluster.devices):
        limit = f"the limit is {MAX_TABLE_BYTES >> 30} GiB"
        if (histograms := histogram_bytes(features, options.max_depth)) > MAX_TABLE_BYTES:
            raise ValueError(
                f"max_depth={options.max_depth} with {features:,} features needs {histograms / 2**30:.0f} GiB of "
                f"histograms on these devices; {limit}. Lower max_depth, or fit on one CPU device"
            )
        if data.schema.absent and (cells := rows * features / len(data.cluster.devices)) > MAX_TABLE_BYTES:
            raise ValueError(
                f"on these devices a sparse X takes a byte for every cell, {cells / 2**30:.0f} GiB on each; "
                f"{limit}. Fit on one CPU device"
            )
    if (rounds := options.rounds or options.max_rounds or 0) > most_rounds(options.max_depth, outputs):
        raise ValueError(
            f"{rounds} rounds of max_depth={options.max_depth} with {outputs} outputs would pass the "
            f"limit of {MAX_FOREST_BYTES >> 30} GiB for a forest"
        )


def most_rounds(depth: int, outputs: int, budget: int = MAX_FOREST_BYTES) -> int:
    """How many rounds fit in so many bytes."""
    return budget // (outputs * 60 << depth)
