"""The soak: mixed requests under repeated faults, each checked against an undisturbed run."""
