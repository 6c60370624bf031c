"""How a loss's outputs depend on one another, read off its Hessians at the start."""

from typing import NamedTuple

import numpy as np

from taylorjax.boosting.train.constant import IGNORED, scaled_hessian
from taylorjax.boosting.train.objective import FEW_OUTPUTS
from taylorjax.boosting.train.surface import Surface

# Outputs are decorrelated when the scaled mean Hessian has an eigenvalue below this. Fitted in turn, each would
# otherwise leave the other over a quarter of its own work.
_CORRELATED = 0.5
# Output k feeds on j's residuals if Hⱼₖ and gⱼ are this correlated over the rows, and by so many standard errors.
# For a scale or a dispersion it is nearly 1, and for coefficients nearly 0.
_FEEDS, _CLEAR = 0.3, 3.0
# Rows of a Hessian that add up to this share of its diagonal add up to zero, in float32 too.
_CANCELS = 1e-4


class Coupling(NamedTuple):
    """The defaults are for one output, and for a loss that couples rows: all is fitted at once."""

    order: np.ndarray  # outputs that others feed on come first
    mixing: np.ndarray  # directions for the trees, along which the mean Hessian is diagonal
    separable: bool = False  # each output has a loss of its own
    competing: bool = True  # only their differences matter, as with classes
    entangled: bool = False  # some output would be misled by residuals that another has shrunk

    def arrange(self, shared: np.ndarray, choosing: bool) -> "Arrangement":
        """`choosing` says that the rounds are to be chosen."""
        apart = choosing and (self.separable or not (self.competing or len(self.order) > FEW_OUTPUTS))
        if shared.any() or (len(self.order) > 1 and (apart or self.entangled)):
            turns = [int(output) for output in self.order if not shared[output]]
            return Arrangement(list(turns), not self.separable, bool(shared.any()), judged=True)
        return Arrangement([None], linked=False, shares=False, judged=choosing)


class Arrangement(NamedTuple):
    turns: list[int | None]  # the outputs to fit in turn, or None for all at once
    linked: bool  # a turn depends on the others' scores
    shares: bool  # some outputs are one number for all the rows
    judged: bool  # held-out rows decide, and are not merely watched

    @property
    def together(self) -> bool:
        return self.turns == [None]


def read_coupling(surface: Surface, start: np.ndarray, shared: np.ndarray) -> Coupling:
    train, apart = surface.parts[0], ~np.eye(len(start), dtype=bool)
    rows, weight = surface.cluster.total(len(train.rows)), train.total_weight(surface.cluster)
    hessian, squares, products, g_squares = surface.moments(start) / weight
    g = surface.at(start)[1].gradient[:, None] / weight
    with np.errstate(all="ignore"):
        varies = squares - hessian**2 > _CANCELS * squares
        correlation = (products - g * hessian) / np.sqrt(squares - hessian**2) / np.sqrt(g_squares - g**2)
    feeds = (
        np.where(apart & varies & (np.abs(correlation) > max(_FEEDS, _CLEAR / rows**0.5)), correlation, 0)
        ** 2
    )
    separable = not squares[apart].any()
    competing = not separable and bool((np.abs(hessian.sum(1)) <= _CANCELS * np.abs(np.diag(hessian))).all())
    order = np.argsort(np.round(feeds.sum(0) - feeds.sum(1), 6), kind="stable")
    mixing, own = np.eye(len(start)), order[~shared[order]]
    # A cross term that follows the residuals will be another once they have shrunk, so it sets no direction.
    lasting = np.where(feeds + feeds.T > 0, 0, hessian)
    mixing[np.ix_(own, own)] = _decorrelating(lasting[np.ix_(own, own)])
    return Coupling(order, mixing, separable, competing, bool(feeds.any()) and not competing)


def _decorrelating(hessian: np.ndarray) -> np.ndarray:
    if len(hessian) < 2 or not IGNORED < scaled_hessian(hessian)[2] < _CORRELATED:
        return np.eye(len(hessian))
    inverse = np.tril(np.linalg.inv(np.linalg.cholesky(hessian)))
    return inverse / np.diag(inverse)[:, None]
