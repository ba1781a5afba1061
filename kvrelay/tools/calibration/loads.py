"""A load that takes a node through steps of many shapes, scaled to its speed."""

from __future__ import annotations

import asyncio
import math
import random

from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay_common.cost_model.model import CostModel

# A middling prompt takes as long as this many steps of one token.
_PROMPT_STEPS = 3
_LEAST_PROMPT_TOKENS = 64


async def run_mixed_load(
    client: GrpcClient, costs: CostModel, longest: int, users: int, seconds: float, seed: int
) -> None:
    """Users join ever faster, up to `users`, and all leave after `seconds`."""
    draw = random.Random(seed)
    middling = max(_LEAST_PROMPT_TOKENS, costs.tokens_within(_PROMPT_STEPS * costs.curve_seconds[0]))

    async def user(number: int) -> None:
        await asyncio.sleep(0.7 * seconds * math.log(number) / math.log(users + 1))
        while True:
            # Later users bring shorter prompts and stay longer, or the batch would never grow.
            crowd = number / users
            output = min(draw.randint(8, 32 + int(400 * crowd)), longest // 2)
            length = middling * draw.lognormvariate(-2 * crowd, 1)
            timing = await client.time(
                client.request(max(1, min(int(length), longest - output)), output), may_be_cached=True
            )
            if timing.error:
                raise BenchError(f"a request failed: {timing.error}")

    tasks = [asyncio.create_task(user(number)) for number in range(1, users + 1)]
    try:
        failed, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_EXCEPTION)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in failed:
        task.result()
    await client.nodes()
