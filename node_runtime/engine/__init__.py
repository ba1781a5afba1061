"""The native engine, the sessions that every back end keeps, and the Backend interface."""
