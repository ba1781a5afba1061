"""Fits a node's cost model to the steps that it has timed."""
