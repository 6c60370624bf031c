"""Optimisation by Taylor expansion: write a loss in JAX, never a derivative."""

import importlib
import os
from typing import TYPE_CHECKING, Any

import jax

# In float32 a loss often cannot tell a minimum from its surroundings, and a scoped switch breaks later jits.
if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

from taylorjax import losses

if TYPE_CHECKING:
    from taylorjax.boosting.fit import boost
    from taylorjax.boosting.forest import Forest
    from taylorjax.boosting.objective import row_derivatives

# Names load on first use, so that a script pays only for the half that it calls.
_HOMES = {
    "boost": "boosting.fit",
    "Forest": "boosting.forest",
    "row_derivatives": "boosting.objective",
    "load": "boosting.storage",
    "expand": "expansion",
    "grid_search": "optimize.grid_search",
    "surrogate_search": "optimize.surrogate_search",
    "sweep": "optimize.sweep",
    **dict.fromkeys(
        [
            "minimize",
            "least_squares",
            "GradientDescent",
            "Newton",
            "NewtonCG",
            "LBFGS",
            "Optax",
            "Result",
            "Status",
        ],
        "optimize",
    ),
}

__all__ = ["Forest", "boost", "losses", "row_derivatives"]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'taylorjax' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"taylorjax.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOMES})
