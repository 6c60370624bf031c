"""A loss together with its link and its needs."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
from jax import Array

type Function = Callable[[Any, Array], Array]  # of y, which is an array or a dict of them, and F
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
    """

    function: Function
    link: str | None = None
    outputs: int | Callable[[Any], int] | None = None
    check: Callable[[Any], None] | None = None
    couples_rows: bool = False
    prepare: Callable | None = None

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise TypeError(f"the loss must be a function loss(y, F), not {self.function!r}")
        if self.link is not None and link_function(str(self.link)) is None:
            raise ValueError(f"link must be one of {list(LINKS)}, not {self.link!r}")

    def __call__(self, y: Any, F: Array) -> Array:
        return self.function(self.prepare(y) if self.prepare else y, F)

    def __repr__(self) -> str:
        name = getattr(self.function, "__name__", repr(self.function)).lstrip("_")
        return f"Loss({name}, link={self.link!r})"


def coupled(fn: Function, link: str | None = None) -> Loss:
    """A loss `fn(y, F)` that sees all the rows at once and returns one number, such as a ranking loss."""
    return Loss(fn, link, couples_rows=True)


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
