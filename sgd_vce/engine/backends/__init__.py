"""The ways to take a tile of paths from one time to another."""
