"""Every setting, declared once. Flags, variables, cluster files and `LLM` arguments come from here."""
