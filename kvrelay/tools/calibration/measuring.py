"""Fits a profile to a running node's steps under some loads, and then tests it under another."""

from __future__ import annotations

import statistics
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.tools.calibration.loads import run_lone_streams, run_mixed_load, run_steady_load
from kvrelay.tools.calibration.refit import Timed, profile_costs
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay_common.cost_model.cache_shape import CacheShape, group_sizes
from kvrelay_common.cost_model.messages import decode_token_budget
from kvrelay_common.cost_model.model import CostModel, StepLoad
from kvrelay_common.cost_model.profile import CostProfile
from kvrelay_common.credentials import PeerAccess
from kvrelay_common.parallel import ParallelLayout
from kvrelay_common.rpc import join_address, open_channel, relay_errors
from kvrelay_proto.layout import FP8_DTYPE, token_bytes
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
    # On steps that it was not fitted to, by kind: "all", "mixed", "decode" and "prefill".
    errors: dict[str, Errors]
    first_fit_error: float  # the median on those steps of the fit that the node had before any load
    running_error: float  # the node's own median at the end, of a fit that it goes on correcting


class _StepLog:
    def __init__(self, node: node_pb2_grpc.NodeStub) -> None:
        self.reply = node_pb2.GetStepCostsReply()
        self._node = node

    async def read(self) -> list[Timed]:
        """The steps since the last reading, as far as the node still has them."""
        known = self.reply.timed_steps
        self.reply = await self._node.GetStepCosts(node_pb2.GetStepCostsRequest())
        new = self.reply.timed_steps - known
        return [
            Timed(StepLoad(step.tokens, step.rows, step.context, step.pairs), step.seconds)
            for step in (self.reply.steps[-new:] if new else ())
        ]


async def measure_profile(
    client: GrpcClient,
    model: str,
    peers: PeerAccess | None = None,
    seconds: float | None = None,
    announce: Callable[[str], object] = lambda stage: None,
) -> Calibration:
    """For a cluster that is otherwise idle, and that sends whole requests to its one decode node."""
    (status,) = (node for node in await client.nodes() if node.role == "decode" and not node.replica)
    address = join_address(status.host, status.port)
    async with open_channel(address, (peers or PeerAccess()).credentials) as channel:
        node = node_pb2_grpc.NodeStub(channel)
        with relay_errors():
            info = await node.Describe(node_pb2.DescribeRequest())
            log = _StepLog(node)
            await log.read()
            first = decode_token_budget(log.reply.costs, info).costs
            seconds = seconds or min(
                max(_DEFAULT_STEPS * first.curve_seconds[0], _LEAST_SECONDS), _MOST_SECONDS
            )
            room = CacheShape(group_sizes(info.layout), info.layout.block_size).tokens_in(status.blocks.total)
            longest = max(2, min(info.max_model_len, room // 2))
            load = client, first, longest, info.max_num_seqs

            announce("fitting to a mixed load")
            await run_mixed_load(*load, seconds * 0.3, seed=1)
            mixed = await log.read()
            announce("fitting to steady batches")
            await run_steady_load(*load, seconds * 0.3)
            steady = await log.read()
            announce("fitting to a long context")
            await run_lone_streams(client, first, longest, seconds * 0.15)
            request_seconds = await _request_seconds(client, min(64, info.max_model_len - 1))
            lone = await log.read()
            announce("checking on another load")
            await run_mixed_load(*load, seconds * 0.25, seed=2)
            steps = await log.read()

    if not steps:
        raise BenchError(f"the node finished no step in {seconds * 0.25:g} s. Raise --seconds.")
    costs = profile_costs(first, mixed, steady, lone)
    (status,) = (node for node in await client.nodes() if node.role == "decode" and not node.replica)
    kinds = {"all": steps} | {
        kind: [step for step in steps if _kind(step.load) == kind] for kind in ("mixed", "decode", "prefill")
    }
    errors = {kind: _errors(costs, some) for kind, some in kinds.items() if some}
    parallel = ParallelLayout.from_message(info.parallel)
    profile = CostProfile(
        model=model,
        hardware=info.hardware,
        dtype=info.layout.compute_dtype or info.layout.dtype,
        quantization=info.layout.quantization or None,
        kv_cache_dtype="fp8" if info.layout.dtype == FP8_DTYPE else "auto",
        devices=parallel.ranks,
        layout=None if parallel == ParallelLayout(tensor=parallel.ranks) else parallel,
        block_size=info.layout.block_size,
        kv_blocks=status.blocks.total,
        kv_bytes_per_token=max(1, token_bytes(info.layout)),
        cache_groups=group_sizes(info.layout) if info.layout.groups else (),
        max_model_len=info.max_model_len,
        max_num_seqs=info.max_num_seqs,
        step_tokens=info.max_num_batched_tokens,
        pipeline_depth=info.pipeline_depth - (parallel.pipeline - 1),
        request_seconds=request_seconds,
        turnaround_seconds=log.reply.turnaround_seconds,
        median_error=errors["all"].median,
        costs=costs,
    )
    return Calibration(profile, errors, _errors(first, steps).median, status.cost_error)


async def _request_seconds(client: GrpcClient, tokens: int) -> float:
    timings = await client.send_all((client.request(tokens, 1) for _ in range(_LONE_REQUESTS)), concurrency=1)
    return max(
        0.0,
        statistics.median(each.first_token_seconds - each.route.prefill_ms / 1000 for each in timings),
    )


def _kind(load: StepLoad) -> str:
    return "decode" if not load.pairs else "mixed" if load.rows > 1 else "prefill"


def _errors(costs: CostModel, steps: list[Timed]) -> Errors:
    errors = sorted(abs(costs.step_seconds(*load) / seconds - 1) for load, seconds in steps)
    return Errors(len(errors), statistics.median(errors), errors[len(errors) * 9 // 10])
