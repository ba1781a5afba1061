"""Runs requests for the sessions that own them: the back-end interface, and the native engine."""
