"""From what the user holds (pytrees, lists, frames) to one flat vector and back."""

import dataclasses
import itertools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from taylorjax.inputs.arrays import as_array, is_number_list, is_series
from taylorjax.program.tracing import is_traced


@dataclasses.dataclass(frozen=True)
class Layout:
    """Where each leaf of theta lies in the flat vector."""

    structure: jax.tree_util.PyTreeDef
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[np.dtype, ...]
    labels: tuple[tuple[Hashable, ...], ...] = ()  # for each leaf, its index if it was a series with names

    @property
    def size(self) -> int:
        return sum(map(math.prod, self.shapes))

    @property
    def dtype(self) -> np.dtype:
        return np.result_type(*self.dtypes)

    @property
    def example(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.size,), self.dtype)

    @property
    def is_scalar(self) -> bool:
        return self.shapes == ((),) and jax.tree_util.treedef_is_leaf(self.structure)

    def flatten(self, tree: Any) -> Any:
        xp = jnp if is_traced(tree) else np
        return xp.concatenate([xp.asarray(leaf, self.dtype).ravel() for leaf in jax.tree.leaves(tree)])

    def unflatten(self, flat: Array | np.ndarray) -> Any:
        """Theta from the last axis of `flat`; other axes are kept in front."""
        leaves, start = [], 0
        for shape, dtype in zip(self.shapes, self.dtypes, strict=True):
            stop = start + math.prod(shape)
            leaves.append(flat[..., start:stop].reshape(flat.shape[:-1] + shape).astype(dtype))
            start = stop
        return self.structure.unflatten(leaves)

    def at_point(self, flat: np.ndarray) -> Any:
        """Theta with NumPy numbers for its scalars, which every library takes as floats."""
        return jax.tree.map(lambda leaf: leaf[()], self.unflatten(flat))

    def names(self) -> list[str]:
        """A name for each entry of the flat vector, such as `beta[2]`."""
        paths = jax.tree.leaves_with_path(self.structure.unflatten(range(len(self.shapes))))
        names = []
        for (path, _), shape, labels in itertools.zip_longest(paths, self.shapes, self.labels):
            stem = jax.tree_util.keystr(path, simple=True, separator=".")
            if labels:
                names += [f"{stem}[{label}]" if stem else str(label) for label in labels]
                continue
            if not stem or stem[0].isdigit():
                stem = "theta" + jax.tree_util.keystr(path)
            names += [stem + (str(list(index)) if index else "") for index in np.ndindex(shape)]
        return names


def read_theta(theta0: Any) -> tuple[Layout, Any]:
    """The layout of theta and its flat start. Lists of numbers become arrays, and integers floats."""
    leaves, structure = jax.tree.flatten(theta0, is_leaf=is_number_list)
    arrays, dtypes = list(map(as_array, leaves)), []
    for leaf, array in zip(leaves, arrays, strict=True):
        if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4:
            raise TypeError(f"theta0 is {array.dtype}, too coarse to optimise in. Use float32 or float64.")
        if array.dtype.kind not in "biuf":
            raise TypeError(f"theta0 must hold real numbers, but it holds {leaf!r}.")
        dtypes.append(jax.dtypes.canonicalize_dtype(np.float32 if array.dtype == np.float32 else np.float64))
    layout = Layout(
        structure, tuple(array.shape for array in arrays), tuple(dtypes), tuple(map(_labels, leaves))
    )
    if layout.size == 0:
        raise ValueError("theta0 is empty: there is nothing to minimise over.")
    flat = layout.flatten(arrays)
    if not is_traced(flat) and not np.isfinite(flat).all():
        first = np.flatnonzero(~np.isfinite(flat))[0]
        raise ValueError(f"theta0 must be finite, but {layout.names()[first]} is {flat[first]}.")
    return layout, flat


def _labels(leaf: Any) -> tuple[Hashable, ...]:
    labels = tuple(leaf.index) if is_series(leaf) else ()
    return () if labels == tuple(range(len(labels))) else labels
