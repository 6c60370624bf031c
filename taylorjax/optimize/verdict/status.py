"""How a run ended, and what to try next."""

import enum


class Status(enum.IntEnum):
    """Why a run stopped. Under `jit` and `vmap` it is an integer array, comparable with the members."""

    CONVERGED = 0
    MAX_STEPS = 1
    NOT_A_MINIMUM = 2
    DIVERGED = 3
    STALLED = 4
    BAD_START = 5

    def __str__(self) -> str:
        return self.name

    @property
    def message(self) -> str:
        """What happened, the likely causes and a remedy."""
        return _MESSAGES[self]


_MESSAGES = {
    Status.CONVERGED: "Converged to a local minimum.",
    Status.MAX_STEPS: (
        "Ran out of steps before converging. Raise max_steps or continue from result.theta. With a fixed "
        "step size, try another one (too small crawls, too large cycles) or use tj.Newton(). If the loss runs a "
        "solver, tighten that solver's tolerance."
    ),
    Status.NOT_A_MINIMUM: (
        "The steps led to a point where the gradient is zero but which is not a minimum: a maximum, a saddle "
        "or an inflection. Try another start, or tj.Newton(), which leaves such points."
    ),
    Status.DIVERGED: (
        "Diverged: theta ran off, or the loss is unbounded or levels off without a finite minimum (as with "
        "separable classes). Check the sign of the loss, add bounds or a penalty, or try another start. With "
        "a fixed step size, try a smaller one."
    ),
    Status.STALLED: (
        "Stalled: no step makes progress, yet the point cannot be confirmed as a minimum. The loss may have "
        "a kink (abs, max), be flat or noisy here, or be undefined just beyond. Smooth it, give its domain "
        "as bounds, use float64, tighten the tolerance of any solver in it, or try another start or step size."
    ),
    Status.BAD_START: (
        "Bad start: the loss or a derivative is not finite at theta0, or a traced option is out of range."
    ),
}

# States of a run that has not ended. They never reach a Result.
RUNNING = -1
SETTLED = -2  # the steps suggest a minimum, which inspection has yet to confirm
WAVERING = -3  # the steps are tiny and have stopped shrinking, so rounding error may be the limit
STUCK = -4  # the steps no longer make progress; inspection gives the verdict
DRIFTING = -5  # the steps keep heading outwards; inspection looks far ahead
