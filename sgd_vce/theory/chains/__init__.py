"""Means and covariances of a linear recursion, at any horizon."""
