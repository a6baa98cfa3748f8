"""Grids of experiments: describing them, running them in blocks, and storing the results."""
