"""The wire contract, and the few rules that the coordinator and the nodes must apply alike."""

RELEASE = "0.1.0"
PROTOCOL_VERSION = 2
