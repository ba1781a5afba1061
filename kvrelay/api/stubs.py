"""A coordinator's services on one channel, blocking or asyncio."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from kvrelay_proto.v1 import admin_pb2_grpc, inference_pb2_grpc, profiling_pb2_grpc


class Stubs:
    def __init__(self, channel: Any) -> None:
        self.channel = channel
        self.inference = inference_pb2_grpc.InferenceStub(channel)
        self.admin = admin_pb2_grpc.AdminStub(channel)
        self.profiling = profiling_pb2_grpc.ProfilingStub(channel)


# Picks a call, on whichever coordinator is tried.
Method = Callable[[Stubs], Any]
