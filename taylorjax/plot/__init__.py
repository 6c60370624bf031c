"""Pictures of losses, runs, profiles, sweeps and forests. Each draws on `ax`, or on a new one, and returns it."""

from taylorjax.extras import require

require("matplotlib", "plot")

from taylorjax.plot.forests import importance, learning_curves  # noqa: E402
from taylorjax.plot.profiles import contour, profile  # noqa: E402
from taylorjax.plot.runs import approximations, convergence, path  # noqa: E402
from taylorjax.plot.sweeps import sweep  # noqa: E402

__all__ = [
    "approximations",
    "contour",
    "convergence",
    "importance",
    "learning_curves",
    "path",
    "profile",
    "sweep",
]
