"""Sends a check's load to a real cluster."""

from __future__ import annotations

import asyncio
import time

import numpy as np

from kvrelay.tools.loadgen.grpc_client import GrpcClient, Timing
from kvrelay.tools.loadgen.timing import BenchError, percentiles_ms
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.check.measurements import MeasuredLoad
from kvrelay_proto.v1 import inference_pb2


async def measure(client: GrpcClient, name: str, workload: Workload) -> MeasuredLoad:
    calls = [client.request_like(each) for each in workload.requests]

    async def send(call: inference_pb2.GenerateRequest, due: float) -> Timing:
        await asyncio.sleep(due - time.perf_counter())
        return await client.time(call, may_be_cached=workload.shares_prefixes)

    if workload.concurrency:
        timings = await client.time_all(calls, workload.concurrency)
    else:
        began = time.perf_counter()
        dues = (began + each.arrival for each in workload.requests)
        timings = await asyncio.gather(*map(send, calls, dues))
    if error := next((each.error for each in timings if each.error), None):
        raise BenchError(f"a request failed: {error}")
    seconds = max(each.arrivals[-1] for each in timings) - min(each.sent_at for each in timings)
    gaps = [np.diff(each.arrivals) for each in timings]
    return MeasuredLoad(
        name=name,
        concurrency=workload.concurrency,
        tokens_per_s=sum(len(each.arrivals) for each in timings) / seconds,
        latencies_ms={
            "first_token_ms": percentiles_ms([each.arrivals[0] - each.sent_at for each in timings]),
            "mean_inter_token_ms": percentiles_ms([each.mean() for each in gaps]),
            "inter_token_ms": percentiles_ms(np.concatenate(gaps)),
        },
        requests=workload.requests,
    )
