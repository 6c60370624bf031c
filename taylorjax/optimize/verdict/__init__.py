"""Whether a point is a minimum, and how a run ended."""
