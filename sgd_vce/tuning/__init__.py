"""Choose a step size and a gain by minimising a target."""
