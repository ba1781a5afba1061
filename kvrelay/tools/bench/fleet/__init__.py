"""The `fleet` suite: what one coordinator spends on hundreds of nodes."""
