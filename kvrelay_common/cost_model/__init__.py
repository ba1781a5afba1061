"""What steps and transfers cost. Nodes measure it; schedulers, the router and the planner use it."""
