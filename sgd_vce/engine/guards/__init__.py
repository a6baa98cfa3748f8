"""What a run's numbers cannot be trusted for, and why."""
