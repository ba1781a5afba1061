"""Lets a running node correct its fit under one load, and then judges the frozen fit under another."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.bench.client import BenchClient
from kvrelay.bench.figures import BenchError
from kvrelay.calibration.mixed_load import run_mixed_load
from kvrelay.calibration.steady_load import run_steady_load
from kvrelay_proto.costs.messages import decode_pace
from kvrelay_proto.costs.model import CostModel
from kvrelay_proto.costs.profile import CostProfile
from kvrelay_proto.credentials import PeerAccess
from kvrelay_proto.layout import token_bytes
from kvrelay_proto.rpc import join_address, open_channel, relay_errors
from kvrelay_proto.v1 import node_pb2, node_pb2_grpc

# Unless told otherwise, the loads together last this many steps of one token, within these bounds.
_DEFAULT_STEPS = 2400
_LEAST_SECONDS, _MOST_SECONDS = 4.0, 60.0
_LONE_REQUESTS = 9


@dataclass(frozen=True, slots=True)
class Errors:
    """Of predictions, as fractions of the time that the steps took."""

    steps: int
    median: float
    p90: float


@dataclass(frozen=True, slots=True)
class Calibration:
    profile: CostProfile
    # On steps that came after the fit was frozen, by kind: "all", "mixed", "decode" and "prefill".
    errors: dict[str, Errors]
    first_fit_error: float  # the median on those steps of the fit that the node had before any load


async def measure_profile(
    client: BenchClient,
    model: str,
    peers: PeerAccess | None = None,
    seconds: float | None = None,
    announce: Callable[[str], object] = lambda stage: None,
) -> Calibration:
    """For a cluster that is otherwise idle, and that sends whole requests to its one decode node."""
    (status,) = (node for node in await client.status() if node.role == "decode")
    address = join_address(status.host, status.port)
    async with open_channel(address, (peers or PeerAccess()).credentials) as channel:
        node = node_pb2_grpc.NodeStub(channel)
        with relay_errors():
            info = await node.Describe(node_pb2.DescribeRequest())
            first = decode_pace((await node.GetStepCosts(node_pb2.GetStepCostsRequest())).costs, info).costs
            seconds = seconds or min(
                max(_DEFAULT_STEPS * first.curve_seconds[0], _LEAST_SECONDS), _MOST_SECONDS
            )
            longest = min(info.max_model_len, status.blocks.total * info.layout.block_size // 2)
            load = client, first, max(2, longest), info.max_num_seqs

            announce("fitting to a mixed load")
            await run_mixed_load(*load, seconds * 0.35, seed=1)
            announce("fitting to steady batches")
            await run_steady_load(*load, seconds * 0.4)
            request_seconds = await _request_seconds(client, min(64, info.max_model_len - 1))
            fitted = await node.GetStepCosts(node_pb2.GetStepCostsRequest())
            announce("checking on another load")
            await run_mixed_load(*load, seconds * 0.25, seed=2)
            checked = await node.GetStepCosts(node_pb2.GetStepCostsRequest())

    if not (unseen := checked.timed_steps - fitted.timed_steps):
        raise BenchError(f"the node finished no step in {seconds * 0.25:g} s. Raise --seconds.")
    costs, steps = decode_pace(fitted.costs, info).costs, checked.steps[-unseen:]
    kinds = {"all": steps} | {
        kind: [step for step in steps if _kind(step) == kind] for kind in ("mixed", "decode", "prefill")
    }
    errors = {kind: _errors(costs, some) for kind, some in kinds.items() if some}
    profile = CostProfile(
        model=model,
        hardware=info.hardware,
        dtype=info.layout.dtype,
        devices=info.layout.width,
        block_size=info.layout.block_size,
        kv_blocks=status.blocks.total,
        kv_bytes_per_token=token_bytes(info.layout),
        max_model_len=info.max_model_len,
        max_num_seqs=info.max_num_seqs,
        step_tokens=info.max_num_batched_tokens,
        pipeline_depth=info.pipeline_depth,
        request_seconds=request_seconds,
        turnaround_seconds=checked.turnaround_seconds,
        median_error=errors["all"].median,
        costs=costs,
    )
    return Calibration(profile, errors, _errors(first, steps).median)


async def _request_seconds(client: BenchClient, tokens: int) -> float:
    timings = await client.time_all((client.request(tokens, 1) for _ in range(_LONE_REQUESTS)), at_once=1)
    return max(
        0.0,
        statistics.median(each.arrivals[0] - each.sent_at - each.route.prefill_ms / 1000 for each in timings),
    )


def _kind(step: node_pb2.TimedStep) -> str:
    return "decode" if not step.pairs else "mixed" if step.rows > 1 else "prefill"


def _errors(costs: CostModel, steps: list[node_pb2.TimedStep]) -> Errors:
    errors = sorted(
        abs(costs.step_seconds(step.tokens, step.rows, step.context, step.pairs) / step.seconds - 1)
        for step in steps
    )
    return Errors(len(errors), statistics.median(errors), errors[len(errors) * 9 // 10])
