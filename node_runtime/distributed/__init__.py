"""A node of several ranks: rank 0 schedules and draws, and the others follow its plans."""
