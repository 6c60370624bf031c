"""Optimisation by Taylor expansion: write a loss in JAX, never a derivative."""

import importlib
import os
from typing import TYPE_CHECKING

import jax

# In float32 a loss often cannot tell a minimum from its surroundings, and a scoped switch breaks later jits.
if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)

from taylorjax import forks as _forks  # noqa: F401  (it has to see every fork)
from taylorjax import losses as losses

# It adds to the key of all JAX's caches. Loaded during a user's first `jit`, it would make that compile twice.
from taylorjax.program import freshness as _freshness  # noqa: F401

# Names load on first use, so that a script pays only for the half that it calls.
_EXPORTS = {
    "boosting.boost": ["boost"],
    "boosting.model.forest": ["Forest", "load"],
    "boosting.row_derivatives": ["row_derivatives"],
    "expansion": ["expand"],
    "fitting.fit": ["fit"],
    "fitting.laplace": ["laplace"],
    "fitting.likelihood_ratio": ["likelihood_ratio"],
    "fitting.minimize": ["least_squares", "minimize", "root"],
    "fitting.result": ["Result"],
    "fitting.trace": ["Trace"],
    "inputs.constraints": ["Constraint"],
    "optimize.methods.first_order": ["GradientDescent", "Optax"],
    "optimize.methods.lbfgs": ["LBFGS"],
    "optimize.methods.newton": ["Newton"],
    "optimize.methods.newton_cg": ["NewtonCG"],
    "optimize.methods.protocol": ["Method", "Step"],
    "optimize.verdict.status": ["Status"],
    "search.grid": ["grid_search"],
    "search.surrogate": ["surrogate_search"],
    "search.sweep": ["sweep"],
}
_HOMES = {name: module for module, names in _EXPORTS.items() for name in names}
__all__ = [*_HOMES, "losses"]

if TYPE_CHECKING:
    from taylorjax.boosting.boost import boost as boost
    from taylorjax.boosting.model.forest import Forest as Forest
    from taylorjax.boosting.model.forest import load as load
    from taylorjax.boosting.row_derivatives import row_derivatives as row_derivatives
    from taylorjax.expansion import expand as expand
    from taylorjax.fitting.fit import fit as fit
    from taylorjax.fitting.laplace import laplace as laplace
    from taylorjax.fitting.likelihood_ratio import likelihood_ratio as likelihood_ratio
    from taylorjax.fitting.minimize import least_squares as least_squares
    from taylorjax.fitting.minimize import minimize as minimize
    from taylorjax.fitting.minimize import root as root
    from taylorjax.fitting.result import Result as Result
    from taylorjax.fitting.trace import Trace as Trace
    from taylorjax.inputs.constraints import Constraint as Constraint
    from taylorjax.optimize.methods.first_order import GradientDescent as GradientDescent
    from taylorjax.optimize.methods.first_order import Optax as Optax
    from taylorjax.optimize.methods.lbfgs import LBFGS as LBFGS
    from taylorjax.optimize.methods.newton import Newton as Newton
    from taylorjax.optimize.methods.newton_cg import NewtonCG as NewtonCG
    from taylorjax.optimize.methods.protocol import Method as Method
    from taylorjax.optimize.methods.protocol import Step as Step
    from taylorjax.optimize.verdict.status import Status as Status
    from taylorjax.search.grid import grid_search as grid_search
    from taylorjax.search.surrogate import surrogate_search as surrogate_search
    from taylorjax.search.sweep import sweep as sweep


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module 'taylorjax' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"taylorjax.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
