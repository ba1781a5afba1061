"""Runs a cluster on Ray, which places and restarts processes and carries no tokens or KV.

The command (driver) starts a supervisor. That gives each coordinator and node a placement group with one
ProcessActor, whose child is the same process that runs anywhere else.

During an upgrade, actors of two releases exchange DeploymentSpec, Process and Run. Those have no slots, so
that they are pickled by field name, and any new field needs a default.
"""
