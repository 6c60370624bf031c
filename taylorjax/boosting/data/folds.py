"""Which rows are held out."""

import numpy as np

from taylorjax.boosting.data.dataset import Dataset, Part
from taylorjax.boosting.tree.formulas import scramble

FOLDS = 5
# Folds are added until this many rows have been held out, so that small data gets a steady curve too.
HELD_OUT_ROWS = 2500


def fold_of(ids: np.ndarray, folds: int, salt: int) -> np.ndarray:
    """Deal every run of `folds` consecutive rows to the folds, from a random first one."""
    return (ids + scramble(ids // folds, salt)) % folds


def random_split(data: Dataset, share: float, seed: int) -> list[Part]:
    held = scramble(data.parts[0].ids, _salt(seed)) < share * 2**31
    if not data.cluster.total(np.array([held.sum(), (~held).sum()])).all():
        raise ValueError(f"validation={share} leaves no rows on one side; there are too few")
    return _divide(data.parts[0], held)


def folds(data: Dataset, seed: int, most: int) -> list[list[Part]]:
    """For each fold, its training rows and its held-out ones."""
    count = min(most, -(-HELD_OUT_ROWS * FOLDS // data.counted))
    fold = fold_of(data.parts[0].ids, FOLDS, _salt(seed))
    sizes = data.cluster.total(np.bincount(fold, minlength=FOLDS))
    usable = np.flatnonzero((sizes > 0) & (sizes < data.counted))
    return [_divide(data.parts[0], fold == index) for index in usable[:count]]


def _divide(part: Part, held: np.ndarray) -> list[Part]:
    return [part._replace(rows=part.rows[~held]), part._replace(rows=part.rows[held])]


def _salt(seed: int) -> int:
    return 3 + seed % 2**30
