"""Take tiles through a run: from the host, or inside a caller's traced program."""
