"""Constraints and kinks: the method of multipliers, and the surface on which its answer lies."""
