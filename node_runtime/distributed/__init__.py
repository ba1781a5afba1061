"""A node of several ranks. The first rank of each replica schedules and samples, and its workers follow."""
