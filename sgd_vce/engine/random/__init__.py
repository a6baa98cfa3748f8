"""The random stream, and its distributions."""
