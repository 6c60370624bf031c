"""Long work: its progress bar, and bursts short enough for Ctrl-C."""

import dataclasses
import sys
import time
from typing import Any

from tqdm.auto import tqdm

LONGEST_BURST = 3.0  # seconds
BURST_GROWTH = 32  # a few quick steps say little about the pace of many


def progress_bar(total: int | None, description: str, unit: str) -> tqdm:
    """A bar that shows on a terminal or in a notebook once work has lasted a second, and never in logs."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(total=total, desc=description, unit=unit, delay=1.0, leave=False, disable=not watched)


@dataclasses.dataclass
class Pacer:
    """A compiled loop cannot be interrupted, so it runs in bursts of `steps` that last about `seconds`."""

    seconds: float
    most: int
    steps: int = 1
    fewest: int = 1  # where each burst has a cost of its own, unless so few would pass LONGEST_BURST
    pace: float = 0.0  # seconds a step

    def note(self, steps: int, seconds: float) -> None:
        """Size the next burst by the last one."""
        self.pace = max(seconds, 1e-9) / max(steps, 1)
        wanted = max(self.seconds / self.pace, min(self.fewest, LONGEST_BURST / self.pace))
        self.steps = int(max(1, min(wanted, BURST_GROWTH * (self.steps + 1), self.most)))

    def wait(self, result: Any) -> None:
        while self.steps * self.pace > 2 * self.seconds and not result.is_ready():
            time.sleep(0.01)  # unlike JAX's own wait, this lets Ctrl-C through
