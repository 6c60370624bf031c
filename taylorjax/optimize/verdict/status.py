"""How a run ended."""

import enum
from typing import Any


class Status(enum.IntEnum):
    """Why a run stopped. Under `jit` and `vmap` it is an integer array, comparable with the members."""

    CONVERGED = 0
    MAX_STEPS = 1
    NOT_A_MINIMUM = 2
    DIVERGED = 3
    STALLED = 4
    BAD_START = 5
    INFEASIBLE = 6

    def __str__(self) -> str:
        return self.name


class Ending(enum.IntEnum):
    """The cases of each status, which call for different advice. The tens are the status."""

    MINIMUM = 0
    KINK = 1  # a minimum that lies on one
    ROOT = 2
    UNFINISHED = 10
    CRAWLING = 11
    CYCLING = 12
    SADDLE = 20
    LIMIT = 30  # the loss levels off as some parameters go to infinity
    UNBOUNDED = 31
    BLOWN_UP = 32  # steps that nothing checks have left the numbers, or the loss's domain
    STUCK = 40
    PLATEAU = 41
    FROZEN = 42  # steps that nothing checks are too small to change theta
    BAD_START = 50
    INFEASIBLE = 60
    NO_ROOT = 61


def status_of(ending: Any) -> Any:
    """For one ending, or an array of them."""
    return ending // 10
