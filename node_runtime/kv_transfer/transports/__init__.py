"""Moves pages of registered memory between processes. Nothing here depends on a model or a pool."""

from node_runtime.kv_transfer.transports.errors import TransportError, TransportTimeout
from node_runtime.kv_transfer.transports.local_copy import LocalCopier
from node_runtime.kv_transfer.transports.reader import Reader
from node_runtime.kv_transfer.transports.selection import TRANSPORTS, Exporter, check_transport, connect
from node_runtime.kv_transfer.transports.spans import Spans
from node_runtime.memory.region import Region, allocate_region

__all__ = [
    "TRANSPORTS",
    "Exporter",
    "LocalCopier",
    "Reader",
    "Region",
    "Spans",
    "TransportError",
    "TransportTimeout",
    "allocate_region",
    "check_transport",
    "connect",
]
