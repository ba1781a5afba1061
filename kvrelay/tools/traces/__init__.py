"""Reads request traces: Azure's CSV and Mooncake's JSON Lines."""

from kvrelay.tools.traces.reader import TraceRequest, read_trace

__all__ = ["TraceRequest", "read_trace"]
