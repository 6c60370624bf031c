"""Labels that put rows into groups."""

import numpy as np

from taylorjax.inputs.cluster import Cluster
from taylorjax.inputs.tables.columns import as_categories, label_text, read_column


def read_groups(
    groups: object, rows: int, name: str = "groups", table: str = "X"
) -> tuple[np.ndarray, list[str]]:
    """Each row's place in a list of labels, and that list."""
    column = read_column(groups, name)
    if len(column.values) != rows:
        raise ValueError(f"{name} has {len(column.values)} rows, but {table} has {rows}")
    for row in np.flatnonzero(np.isnan(column.values))[:1]:
        raise ValueError(f"{name} is missing at row {row}; give such rows a group of their own")
    column = column if column.kind == "category" else as_categories(column)
    return column.values.astype(np.intp), list(map(label_text, column.labels))


def numbered_alike(codes: np.ndarray, labels: list[str], cluster: Cluster) -> tuple[np.ndarray, int]:
    """Each row's place among the labels of all the processes, and how many those are."""
    known = np.unique(cluster.gather(np.array(labels, str))[0])
    return np.searchsorted(known, labels)[codes], len(known)
