"""The weights with which an error reuses old noise."""
