"""Rows held in memory: their means, their solution, and the defaults of a fit."""
