"""One tree: its formulas, its growth on any kernels, and its leaf values."""
