"""Batches that only decode. A mixed load has few such steps, and runs them on a GPU at its power limit."""

from __future__ import annotations

from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay_common.cost_model.model import CostModel

_BATCHES = (256, 128, 64, 32, 16, 4)
_PREFILL_SHARE = 0.35
_LEAST_TOKENS = 8
_LONGEST_CONTEXT = 32768
_LONE_TOKENS = 48


async def run_steady_load(
    client: GrpcClient, costs: CostModel, longest: int, users: int, seconds: float
) -> None:
    """Each batch gets an equal share of the time, and is left out if it would need more."""
    batches = [batch for batch in _BATCHES if batch <= users]
    share = seconds / len(batches)
    for batch in batches:
        prompt = min(int(_PREFILL_SHARE * share / costs.token_seconds / batch), longest // batch // 2, 1024)
        step = costs.step_seconds(batch, batch, batch * prompt)
        output = min(int((1 - _PREFILL_SHARE) * share / step), longest // batch // 2)
        if min(prompt, output) >= _LEAST_TOKENS:
            await client.time_all((client.request(prompt, output) for _ in range(batch)), at_once=batch)


async def run_lone_streams(client: GrpcClient, costs: CostModel, longest: int, seconds: float) -> None:
    """One stream with a long context, between two with short ones, so that a drift in speed cancels."""
    output = max(1, min(_LONE_TOKENS, longest // 4))
    long = min(_LONGEST_CONTEXT, longest - output)
    while long > 1 and costs.prefill_seconds(0, long, costs.curve_tokens[-1]) > seconds:
        long //= 2
    short = min(long, _LEAST_TOKENS)
    await client.time_all((client.request(prompt, output) for prompt in (short, long, short)), at_once=1)
