"""Replays a trace's arrivals and lengths against a cluster."""

from __future__ import annotations

import time

import numpy as np

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import errors_of, percentiles_ms
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.traces import TraceRequest


async def replay(client: GrpcClient, trace: list[TraceRequest], speed: float) -> Figure:
    """`speed` divides the gaps between arrivals."""
    workload = Workload(trace).sped_up(speed)
    timings = (await client.run(workload)).timings
    seconds = time.perf_counter() - timings[0].sent_at
    served = [timing for timing in timings if not timing.error]
    errors = errors_of(timings)
    nodes = await client.idle_nodes()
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
            "first_token_ms": percentiles_ms([timing.first_token_seconds for timing in served]),
            "inter_token_ms": percentiles_ms([gap for timing in served for gap in np.diff(timing.arrivals)]),
            "first_errors": errors[:3],
        },
    )
