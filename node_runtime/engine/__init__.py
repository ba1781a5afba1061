"""The native engine, the sessions that every backend keeps, and the Backend interface."""
