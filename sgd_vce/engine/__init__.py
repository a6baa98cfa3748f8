"""Monte Carlo: the random stream, the update rule, the time loop and its statistics."""
