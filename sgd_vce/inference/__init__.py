"""A user's own model and data: optax transformations, `fit`, and intervals."""
