class FitError(ValueError):
    """The data or the run does not support an estimate."""
