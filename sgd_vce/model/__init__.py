"""What is studied: objectives, noise, error processes and the problem that joins them."""
