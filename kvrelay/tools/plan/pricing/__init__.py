"""Prices a model's steps from its configuration, for a GPU and a layout on which it has not been measured."""
