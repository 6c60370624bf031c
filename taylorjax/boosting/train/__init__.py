"""Many trees: the objective, the start, the rounds, and how many of them to run."""
