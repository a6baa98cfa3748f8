"""Figures of your own results. Each function takes an `ax`, or makes one, and returns it."""
