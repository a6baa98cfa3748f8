"""Experiments described in a file: reading them and running them."""
