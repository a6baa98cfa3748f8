"""The moments of the iterates: exact at a horizon, and in the limit."""
