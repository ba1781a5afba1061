"""Front ends in processes of their own, which share the coordinator's ports and its one dispatcher."""
