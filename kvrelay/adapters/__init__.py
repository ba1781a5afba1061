"""The programming interfaces of other inference stacks, served by kvrelay."""
