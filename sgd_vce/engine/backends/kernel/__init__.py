"""A function of one path, written as CUDA C and run with a thread for each path."""
