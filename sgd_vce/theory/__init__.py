"""What the theorems say about a problem, with no simulation."""
