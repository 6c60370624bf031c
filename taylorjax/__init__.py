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
    from taylorjax.boosting.storage import load
    from taylorjax.expansion import expand
    from taylorjax.optimize import (
        LBFGS,
        GradientDescent,
        Newton,
        NewtonCG,
        Optax,
        Result,
        Status,
        Trace,
        least_squares,
        minimize,
    )
    from taylorjax.optimize.grid_search import grid_search
    from taylorjax.optimize.surrogate_search import surrogate_search
    from taylorjax.optimize.sweep import sweep

__all__ = [
    "LBFGS",
    "Forest",
    "GradientDescent",
    "Newton",
    "NewtonCG",
    "Optax",
    "Result",
    "Status",
    "Trace",
    "boost",
    "expand",
    "grid_search",
    "least_squares",
    "load",
    "losses",
    "minimize",
    "row_derivatives",
    "surrogate_search",
    "sweep",
]

# Names load on first use, so that a script pays only for the half that it calls. The rest are in `optimize`.
_HOMES = {
    "boost": "boosting.fit",
    "Forest": "boosting.forest",
    "row_derivatives": "boosting.objective",
    "load": "boosting.storage",
    "expand": "expansion",
    "grid_search": "optimize.grid_search",
    "surrogate_search": "optimize.surrogate_search",
    "sweep": "optimize.sweep",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'taylorjax' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"taylorjax.{_HOMES.get(name, 'optimize')}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
