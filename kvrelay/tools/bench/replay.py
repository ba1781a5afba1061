"""Replays a trace's arrivals and lengths against a cluster."""

from __future__ import annotations

import asyncio
import time

import numpy as np

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.loadgen.grpc_client import GrpcClient, Timing
from kvrelay.tools.loadgen.timing import percentiles_ms
from kvrelay.tools.traces import TraceRequest
from kvrelay_proto.v1 import inference_pb2


async def replay(client: GrpcClient, trace: list[TraceRequest], speed: float) -> Figure:
    """`speed` divides the gaps between arrivals."""
    requests = [client.request_like(each) for each in trace]
    began, shares_prefixes = time.perf_counter(), any(each.piece_ids for each in trace)

    async def send(request: inference_pb2.GenerateRequest, arrival: float) -> Timing:
        await asyncio.sleep(began + arrival / speed - time.perf_counter())
        return await client.time(request, may_be_cached=shares_prefixes)

    timings = await asyncio.gather(*map(send, requests, (each.arrival for each in trace)))
    seconds = time.perf_counter() - began
    served = [timing for timing in timings if not timing.error]
    errors = [str(timing.error) for timing in timings if timing.error]
    nodes = await client.nodes()
    return Figure(
        "trace",
        f"Failures among {len(trace):,} requests of the trace, at {speed:g} times its speed",
        len(errors),
        "requests",
        details={
            "blocks_left_in_use": sum(node.blocks.in_use for node in nodes),
            "handed_over": sum(bool(timing.route.transport) for timing in served),
            "retried": sum(timing.route.attempts > 1 for timing in served),
            "decode_prefill_tokens": sum(timing.route.decode_prefill_tokens for timing in served),
            "kv_bytes": sum(timing.route.kv_bytes for timing in served),
            "seconds": seconds,
            "output_tokens": sum(len(timing.arrivals) for timing in served),
            "first_token_ms": percentiles_ms([timing.arrivals[0] - timing.sent_at for timing in served]),
            "inter_token_ms": percentiles_ms([gap for timing in served for gap in np.diff(timing.arrivals)]),
            "first_errors": errors[:3],
        },
    )
