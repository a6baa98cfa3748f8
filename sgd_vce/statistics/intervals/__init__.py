"""Confidence intervals that each path estimates online, and their coverage over the paths."""
