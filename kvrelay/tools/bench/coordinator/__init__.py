"""Measures one coordinator process, in front of nodes whose tokens cost nothing."""
