"""Serve language models from separate prefill and decode pools."""
