"""`minimize` and `least_squares` on top of the solver, with their results."""
