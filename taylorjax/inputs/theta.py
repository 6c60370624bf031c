"""From what the user holds (pytrees, lists, frames) to one flat vector and back."""

import collections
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
    places: tuple[int, ...] = ()  # where each leaf stands in the user's order, if that is not JAX's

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

    @property
    def order(self) -> np.ndarray:
        """The entries of the flat vector, as the user listed them."""
        places = self.places or range(len(self.shapes))
        return np.argsort(np.repeat(places, list(map(math.prod, self.shapes))), kind="stable")

    def flatten(self, tree: Any, leading: tuple[int, ...] = ()) -> Any:
        xp, leaves = jnp if is_traced(tree) else np, jax.tree.leaves(tree)
        pairs = zip(leaves, map(math.prod, self.shapes), strict=True)
        return xp.concatenate([xp.asarray(x, self.dtype).reshape(*leading, size) for x, size in pairs], -1)

    def as_given(self, tree: object) -> object:
        """A tree shaped like theta, with the keys of its dicts in the user's order."""

        def arranged(places: object, part: dict) -> object:
            if not isinstance(places, dict):
                return part
            keys = sorted(places, key=lambda key: min(jax.tree.leaves(places[key]), default=0))
            return {key: jax.tree.map(arranged, places[key], part[key], is_leaf=_is_dict) for key in keys}

        if not self.places:
            return tree
        return jax.tree.map(arranged, self.structure.unflatten(self.places), tree, is_leaf=_is_dict)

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

    def listed_names(self) -> list[str]:
        """The names in the user's order."""
        return list(map(self.names().__getitem__, self.order))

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


def read_theta(theta0: Any, name: str = "theta0") -> tuple[Layout, Any]:
    """The layout of theta and its flat start. Lists of numbers become arrays, and integers floats."""
    leaves, structure = jax.tree.flatten(theta0, is_leaf=is_number_list)
    arrays, dtypes = list(map(as_array, leaves)), []
    for leaf, array in zip(leaves, arrays, strict=True):
        if jnp.issubdtype(array.dtype, jnp.floating) and array.dtype.itemsize < 4:
            raise TypeError(f"{name} is {array.dtype}, too coarse to optimise in. Use float32 or float64.")
        if array.dtype.kind not in "biuf":
            raise TypeError(f"{name} must hold real numbers, but it holds {leaf!r}.")
        dtypes.append(jax.dtypes.canonicalize_dtype(np.float32 if array.dtype == np.float32 else np.float64))
    shapes = tuple(array.shape for array in arrays)
    layout = Layout(structure, shapes, tuple(dtypes), tuple(map(_labels, leaves)), _places(theta0))
    if layout.size == 0:
        raise ValueError(f"{name} is empty: there is nothing to minimise over.")
    flat = layout.flatten(arrays)
    if not is_traced(flat) and not np.isfinite(flat).all():
        first = np.flatnonzero(~np.isfinite(flat))[0]
        raise ValueError(f"{name} must be finite, but {layout.names()[first]} is {flat[first]}.")
    return layout, flat


def _labels(leaf: Any) -> tuple[Hashable, ...]:
    labels = tuple(leaf.index) if is_series(leaf) else ()
    return () if labels == tuple(range(len(labels))) else labels


def _is_dict(value: object) -> bool:
    return type(value) is dict


def _places(theta0: object) -> tuple[int, ...]:
    """JAX sorts a dict's keys, but not an ordered one's."""

    def ordered(tree: object) -> object:
        if type(tree) is dict:
            return collections.OrderedDict((key, ordered(part)) for key, part in tree.items())
        return jax.tree.map(
            lambda part: ordered(part) if _is_dict(part) else part,
            tree,
            is_leaf=lambda part: _is_dict(part) or is_number_list(part),
        )

    jaxs, users = (
        [path for path, _ in jax.tree.leaves_with_path(tree, is_leaf=is_number_list)]
        for tree in (theta0, ordered(theta0))
    )
    place = {path: index for index, path in enumerate(users)}
    return () if jaxs == users else tuple(place[path] for path in jaxs)
