"""The loads that take a node through steps of many shapes. Each is scaled to the node's speed."""

from __future__ import annotations

import asyncio
import math
import random

from kvrelay.tools.loadgen.driver import background_tasks
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import require_success
from kvrelay_common.cost_model.model import CostModel

# A typical prompt takes as long as this many steps of one token.
_PROMPT_STEPS = 3
_LEAST_PROMPT_TOKENS = 64
_BATCHES = (256, 128, 64, 32, 16, 4)
_PREFILL_SHARE = 0.35
_LEAST_TOKENS = 8
_LONGEST_CONTEXT = 32768
_LONE_TOKENS = 48


async def run_mixed_load(
    client: GrpcClient, costs: CostModel, longest: int, users: int, seconds: float, seed: int
) -> None:
    """Users join ever faster, up to `users`, and all leave after `seconds`."""
    rng = random.Random(seed)
    typical = max(_LEAST_PROMPT_TOKENS, costs.tokens_within(_PROMPT_STEPS * costs.curve_seconds[0]))

    async def user(number: int) -> None:
        await asyncio.sleep(0.7 * seconds * math.log(number) / math.log(users + 1))
        while True:
            # Later users bring shorter prompts and stay longer, or the batch would never grow.
            lateness = number / users
            output = min(rng.randint(8, 32 + int(400 * lateness)), longest // 2)
            length = typical * rng.lognormvariate(-2 * lateness, 1)
            timing = await client.send(
                client.request(max(1, min(int(length), longest - output)), output), may_be_cached=True
            )
            require_success([timing])

    async with background_tasks(map(user, range(1, users + 1))) as tasks:
        failed, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
    for task in failed:
        task.result()
    await client.idle_nodes()


async def run_steady_load(
    client: GrpcClient, costs: CostModel, longest: int, users: int, seconds: float
) -> None:
    """Runs batches that only decode. A mixed load has few such steps, and runs them at a GPU's power limit.

    Each batch size gets an equal share of the time, and is left out if it would need more.
    """
    batches = [batch for batch in _BATCHES if batch <= users]
    share = seconds / len(batches)
    for batch in batches:
        prompt = min(int(_PREFILL_SHARE * share / costs.token_seconds / batch), longest // batch // 2, 1024)
        step = costs.step_seconds(batch, batch, batch * costs.context(prompt))
        output = min(int((1 - _PREFILL_SHARE) * share / step), longest // batch // 2)
        if min(prompt, output) >= _LEAST_TOKENS:
            await client.send_all((client.request(prompt, output) for _ in range(batch)), concurrency=batch)


async def run_lone_streams(client: GrpcClient, costs: CostModel, longest: int, seconds: float) -> None:
    """One stream with a long context, between two with short ones, so that a drift in speed cancels."""
    output = max(1, min(_LONE_TOKENS, longest // 4))
    long = min(_LONGEST_CONTEXT, longest - output)
    while long > 1 and costs.prefill_seconds(0, long, costs.curve_tokens[-1]) > seconds:
        long //= 2
    short = min(long, _LEAST_TOKENS)
    await client.send_all((client.request(prompt, output) for prompt in (short, long, short)), concurrency=1)
