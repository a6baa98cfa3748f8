"""What is measured on each path, and its estimate over the paths."""
