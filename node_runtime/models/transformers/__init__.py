"""The registry's fallback: transformers' own modules, with our paged attention behind its interface.

transformers takes seconds to import, so nothing here imports it until a model needs it.
"""
