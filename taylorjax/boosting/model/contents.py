"""What a forest holds, for the code that stores, exports and explains it."""

from typing import NamedTuple

import numpy as np

from taylorjax.boosting.data.schema import Schema
from taylorjax.boosting.tree.layout import Binning, Trees


class Contents(NamedTuple):
    """The fields of a `Forest`, on the host."""

    start: np.ndarray
    mixing: np.ndarray
    binning: Binning
    trees: Trees
    history: dict[str, np.ndarray]
    schema: Schema
    link: str | None
    witnesses: np.ndarray | None

    @property
    def outputs(self) -> int:
        return len(self.start)

    @property
    def rounds(self) -> int:
        return len(self.trees.value) // self.outputs
