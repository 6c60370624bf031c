"""Trying many points or settings: grids, surrogates and sweeps."""
