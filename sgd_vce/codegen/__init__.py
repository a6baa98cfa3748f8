"""Write any jaxpr as CUDA C, and launch it with one thread for each path."""
