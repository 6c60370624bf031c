"""Minimising a loss by its Taylor expansion."""

from taylorjax.optimize.api import least_squares, minimize
from taylorjax.optimize.first_order import GradientDescent, Optax
from taylorjax.optimize.lbfgs import LBFGS
from taylorjax.optimize.newton import Newton
from taylorjax.optimize.newton_cg import NewtonCG
from taylorjax.optimize.result import Result
from taylorjax.optimize.status import Status
from taylorjax.optimize.trace import Trace

__all__ = [
    "LBFGS",
    "GradientDescent",
    "Newton",
    "NewtonCG",
    "Optax",
    "Result",
    "Status",
    "Trace",
    "least_squares",
    "minimize",
]
