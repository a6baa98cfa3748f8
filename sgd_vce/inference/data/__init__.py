"""From a user's data to checked rows."""
