"""Solving for a step: by factorising, by products alone, and within a trust region."""
