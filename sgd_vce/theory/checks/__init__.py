"""Each hypothesis of both theorems, judged on a problem."""
