"""All that differs between a CPU and an accelerator, behind `base.Device`."""
