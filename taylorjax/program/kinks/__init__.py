"""A function's kinks: the forms in which they are written, and rounding them off."""
