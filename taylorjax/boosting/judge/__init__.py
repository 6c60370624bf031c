"""Held-out rows decide: how much each output learns, and its level."""
