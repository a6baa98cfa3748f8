"""A sweep's Dataset: filling it, and reading it by cell."""
