"""Grids of experiments. `sweep` checks one, and `run` takes it from there to its Dataset."""
