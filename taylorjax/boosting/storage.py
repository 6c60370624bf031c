"""Opening a saved forest."""

import os

from taylorjax.boosting import forest_file
from taylorjax.boosting.forest import Forest


def load(path: str | os.PathLike[str]) -> Forest:
    """Read a forest that `Forest.save` wrote. The file holds only data, so no loss code is needed or run.

    Raises:
        ValueError: if the file is not a saved forest, is damaged, or has a newer format than this release's.
    """
    return Forest(*forest_file.read(path))
