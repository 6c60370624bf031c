"""A loss together with its link and its needs."""

import dataclasses
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
from jax import Array

type Function = Callable[
    ..., Array
]  # of y, which is an array or a dict of them; F; and for a group, `present`
LINKS: dict[str, Callable] = {
    # Each turns scores into responses, with NumPy or jax.numpy as `xp`.
    "identity": lambda xp, F: F,
    "log": lambda xp, F: xp.exp(F),
    "logit": lambda xp, F: xp.exp(-xp.logaddexp(0, -F)),
    "softmax": lambda xp, F: (e := xp.exp(F - F.max(-1, keepdims=True))) / e.sum(-1, keepdims=True),
    "location_scale": lambda xp, F: xp.concatenate([F[..., :1], xp.exp(F[..., 1:])], axis=-1),
}
_SORTED = "sorted "


def sorted_link(levels: Sequence[float]) -> str:
    """The link of several quantiles, which puts each row's scores in the order of their levels."""
    return _SORTED + " ".join(map(str, np.argsort(np.argsort(levels, kind="stable"))))


def link_function(link: str, outputs: int | None = None) -> Callable | None:
    """What turns scores into responses, or None if there is no such link for so many outputs."""
    if not link.startswith(_SORTED):
        return LINKS.get(link)
    ranks = link.split(" ")[1:]
    if sorted(ranks) != sorted(map(str, range(outputs or len(ranks)))):
        return None
    return lambda xp, F: xp.sort(F, axis=-1)[..., np.array(ranks, int)]


def with_offset(F: Any, offset: Any, link: str | None) -> Any:
    """An offset has the shape of F, or is one number a row: for a distribution's first output, or else for all."""
    if np.shape(offset) == np.shape(F):
        return F + offset
    if not np.ndim(F) or np.shape(offset) != F.shape[:-1]:
        raise ValueError(f"an offset of shape {np.shape(offset)} does not fit scores of shape {np.shape(F)}")
    if link in (None, "softmax"):
        raise ValueError(f"this loss needs an offset for each of its {F.shape[-1]} outputs, as a 2-D array")
    moved = np.arange(F.shape[-1]) < (1 if link in ("log", "location_scale") else F.shape[-1])
    return F + offset[..., None] * moved


@dataclasses.dataclass(frozen=True)
class Loss:
    """A loss function with what `boost` cannot find out by differentiating it.

    Attributes:
        function: `function(y, F)`.
        link: the name, in `LINKS`, of how `predict_response` turns scores into responses.
        outputs: how many scores a row has, or a function of y that says so.
        check: `check(y)` raises if y is outside the loss's domain.
        couples_rows: whether `function` takes all the rows at once and returns their total.
        prepare: for such a loss, work on y alone, done once; `function` then gets its result as y.
        by_group: whether it couples only the rows of a group, as `grouped` describes.
        diagonal: whether a group's Hessian is diagonal, as `grouped` describes.
        takes_offset: whether a column of y named "offset" is added to F, and hidden from `function`.
    """

    function: Function
    link: str | None = None
    outputs: int | Callable[[Any], int] | None = None
    check: Callable[[Any], None] | None = None
    couples_rows: bool = False
    prepare: Callable | None = None
    by_group: bool = False
    diagonal: bool = False
    takes_offset: bool = False

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"the loss must be a function loss(y, F), not {self.function!r}")
        if self.link is not None and link_function(str(self.link)) is None:
            raise ValueError(f"link must be one of {list(LINKS)}, not {self.link!r}")

    def __call__(self, y: Any, F: Array, *present: Array) -> Array:
        return self.of_prepared(self.prepared(y), F, *present)

    @property
    def couples_all(self) -> bool:
        return self.couples_rows and not self.by_group

    def has_offset(self, y: Any) -> bool:
        return self.takes_offset and isinstance(y, Mapping) and "offset" in y and len(y) > 1

    def observed(self, y: Any) -> Any:
        """y without its offset."""
        if not self.has_offset(y):
            return y
        rest = {name: column for name, column in y.items() if name != "offset"}
        return rest if len(rest) > 1 else rest.popitem()[1]

    def prepared(self, y: Any) -> Any:
        if not self.prepare:
            return y
        return (
            self.prepare(self.observed(y)) | {"offset": y["offset"]}
            if self.has_offset(y)
            else self.prepare(y)
        )

    def of_prepared(self, y: Any, F: Array, *present: Array) -> Array:
        F = with_offset(F, y["offset"], self.link) if self.has_offset(y) else F
        return self.function(self.observed(y), F, *present)

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", repr(self.function)).lstrip("_")
        return f"Loss({name}, link={self.link!r})"


def coupled(fn: Function, link: str | None = None) -> Loss:
    """A loss `fn(y, F)` that sees all the rows at once and returns one number, as Cox's does."""
    return Loss(fn, link, couples_rows=True)


def grouped(fn: Function, link: str | None = None, diagonal: bool = False) -> Loss:
    """A loss `fn(y, F, present)` of one group of rows, which `boost` takes from `groups=`.

    Groups are padded to a few sizes. `present` is False for the padding, which repeats the group's first row and
    must not affect the result. Each row's h is its term of the Hessian's diagonal, at one pass for each row of the
    group. One pass is enough if `fn` has no other terms, which `diagonal=True` promises.
    """
    return Loss(fn, link, couples_rows=True, by_group=True, diagonal=diagonal)


@dataclasses.dataclass(frozen=True)
class With:
    """A function with its last argument set. Unlike a closure, it pickles, compares and prints."""

    function: Callable
    setting: Hashable

    def __call__(self, *args: object) -> Array:
        return self.function(*args, self.setting)

    def __repr__(self) -> str:
        return f"{self.function.__name__}({self.setting})"


def as_loss(loss: Callable) -> Loss:
    return loss if isinstance(loss, Loss) else Loss(loss)
