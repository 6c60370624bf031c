"""Which rows are held out."""

from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import ArrayLike

from taylorjax.boosting.data.dataset import Dataset, Part
from taylorjax.boosting.tree.formulas import scramble

FOLDS = 5
Split = list[Part]  # training rows, and held-out ones


def fold_of(units: np.ndarray, folds: int, salt: int) -> np.ndarray:
    """Deal every run of `folds` consecutive units to the folds, from a random first one."""
    return (units + scramble(units // folds, salt)) % folds


def random_split(data: Dataset, share: float, seed: int) -> Split:
    train = data.parts[0]
    if data.tallied:
        split = _divide_counts(train, _draw(train, train.weight, share, _salt(seed)))
    else:
        split = _divide(train, scramble(train.units, _salt(seed)) < share * 2**31)
    if not _has_both_sides(data, split):
        raise ValueError(f"validation={share} leaves no rows on one side; there are too few")
    return split


def folds(data: Dataset, seed: int) -> Iterator[Split]:
    """Splits that hold out each row once. There are none for a single row or group."""
    train, left = data.parts[0], data.parts[0].weight
    for index in range(FOLDS):
        if data.tallied:
            held = _draw(train, left, 1 / (FOLDS - index), _salt(seed) + index)
            split, left = _divide_counts(train, held), left - held
        else:
            split = _divide(train, fold_of(train.units, FOLDS, _salt(seed)) == index)
        if _has_both_sides(data, split):
            yield split


def is_index_list(validation: object) -> bool:
    """Whether it is pairs of row numbers, and not `(X, y)`."""
    return isinstance(validation, Iterator) or (
        isinstance(validation, tuple | list)
        and all(isinstance(pair, tuple | list) and len(pair) == 2 for pair in validation)
        and all(np.ndim(side) == 1 for pair in validation for side in pair)
    )


def read_index_list(
    pairs: Iterable[tuple[ArrayLike, ArrayLike]], rows: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """For each pair, which rows are trained on and which held out."""
    masks = []
    for number, (train, held) in enumerate(pairs):
        masks.append((_mask(train, rows, number), _mask(held, rows, number)))
        for row in np.flatnonzero(np.logical_and(*masks[-1]))[:1]:
            raise ValueError(f"validation's split {number} both trains on row {row} and holds it out")
    if not masks:
        raise ValueError("validation has no splits")
    return masks


def given_splits(data: Dataset, masks: list[tuple[np.ndarray, np.ndarray]]) -> list[Split]:
    train = data.parts[0]
    splits = [[train.only(train.take(mask)) for mask in pair] for pair in masks]
    for number, split in enumerate(splits):
        if not _has_both_sides(data, split):
            raise ValueError(f"validation's split {number} leaves no rows on one side")
    return splits


def _mask(side: ArrayLike, rows: int, number: int) -> np.ndarray:
    side = np.asarray(side)
    if side.dtype == bool and side.shape == (rows,):
        return side
    if side.ndim != 1 or (
        side.size and (side.dtype.kind not in "iu" or side.min() < 0 or side.max() >= rows)
    ):
        raise ValueError(f"validation's split {number} must hold row numbers from 0 to {rows - 1}, or a mask")
    return np.bincount(side.astype(np.intp), minlength=rows) > 0


def _has_both_sides(data: Dataset, split: Split) -> bool:
    return bool(data.cluster.total(np.array([len(part.rows) for part in split])).all())


def _divide(part: Part, held: np.ndarray) -> Split:
    return [part.only(~held), part.only(held)]


def _draw(part: Part, counts: np.ndarray, share: float, salt: int) -> np.ndarray:
    """How many of each row's count are drawn, if each has this chance."""
    from scipy import stats

    chance = (scramble(np.arange(len(counts)) + part.first_id, salt) + 0.5) / 2**31
    return stats.binom.ppf(chance, counts, share)


def _divide_counts(part: Part, held: np.ndarray) -> Split:
    return [part._replace(weight=side).only(part.take(side) > 0) for side in (part.weight - held, held)]


def _salt(seed: int) -> int:
    return 3 + seed % 2**30
