"""Turns constraints and tools into grammars, and checks them before any node sees them."""
