"""The modules that the original keeps under `llm_datadist.v2`."""
