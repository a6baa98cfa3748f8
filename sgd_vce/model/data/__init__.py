"""A plug-in model on rows: where the rows come from, the problem, and its solution."""
