"""Measures kvrelay and other servers on the CPU, one after another, with the same client."""
