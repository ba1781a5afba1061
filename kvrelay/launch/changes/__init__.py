"""Brings a running deployment to a cluster file, on this machine or on Ray.

`plan` turns a file into the next `Revision` of the settings. `changer` takes one change at a time, and has
`rollout` move the processes to it, or back if that fails. All of it runs in the launcher, which outlives
every coordinator and node.
"""
