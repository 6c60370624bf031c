"""The solver, which knows no statistics."""
