"""Optimisation by Taylor expansion: write a loss in JAX, never a derivative."""

import os

import jax

# In float32 a loss often cannot tell a minimum from its surroundings, and a scoped switch breaks later jits.
if "JAX_ENABLE_X64" not in os.environ:
    jax.config.update("jax_enable_x64", True)
