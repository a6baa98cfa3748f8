"""Upper bounds on the error, and the constants that they rest on."""
