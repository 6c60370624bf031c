"""`minimize`, `least_squares` and `fit` on top of the solver, with their results and what can be inferred."""
