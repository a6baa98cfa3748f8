"""What gives a step its noisy gradient: a problem's parts, or a model on rows."""
