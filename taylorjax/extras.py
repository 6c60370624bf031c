"""Optional dependencies."""

import importlib
from types import ModuleType


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra of taylorjax brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This needs {module}. Install the '{extra}' extra: in the taylorjax checkout, run "
            f'pip install ".[{extra}]"'
        ) from error
