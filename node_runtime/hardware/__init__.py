"""What the machine has: cores, memory, GPUs and NPUs. Importing these modules does not load torch."""
