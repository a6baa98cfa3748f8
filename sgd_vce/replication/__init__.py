"""Each claim of the theory, checked by simulation and by exact computation."""
