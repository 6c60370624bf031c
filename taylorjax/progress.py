"""The progress bar of long work."""

import sys
from typing import Any

from tqdm.auto import tqdm


def progress_bar(total: int | None, description: str, unit: str) -> Any:
    """A bar that shows on a terminal or in a notebook once work has lasted a second, and never in logs."""
    watched = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    return tqdm(total=total, desc=description, unit=unit, delay=1.0, leave=False, disable=not watched)
