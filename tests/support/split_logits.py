"""Compares the logits that come through the split with transformers' on the same weights."""

import asyncio

import numpy as np
import torch

from kvrelay.launch.local_nodes import start_node
from kvrelay.launch.placement import NodePlan
from kvrelay.tools.node_driver import attach_to
from node_runtime.models.registry import read_config
from node_runtime.settings import EngineSettings, HostSettings
from tests.support.fp8_reference import fp8_logits, scales_of
from tests.support.in_process import random_prompt
from tests.support.reference import all_logits, reference_model

NEW_TOKENS = 8


async def through_the_split(
    source, reader, number, tokens, between_pull_and_merge=lambda: None, count=NEW_TOKENS
):
    prompt, sampling = {"token_ids": tokens}, {"max_tokens": count, "return_logits": True}
    ticket, lent = reader.ticket(number), source.ticket(number)
    await reader.call("ReserveKv", ticket=ticket, prompt=prompt)
    await source.call("RunPrompt", ticket=lent, prompt=prompt, sampling=sampling, lend=True)
    assert (await reader.call("PullKv", ticket=ticket, source=lent)).kv_bytes > 0
    between_pull_and_merge()
    await reader.call("MergeKv", ticket=ticket)
    sampled = [await source.next_token(number)]
    first = [{"token_ids": [sampled[0].token_id]}]
    await reader.call("RunDecoder", ticket=ticket, prompt=prompt, sampling=sampling, continuations=first)
    sampled += [await reader.next_token(number) for _ in range(count - 1)]
    logits = torch.from_numpy(np.stack([np.frombuffer(token.logits, "<f4") for token in sampled]))
    return [*tokens, *(token.token_id for token in sampled[:-1])], logits


def error_ratio(folder, device, *runs):
    """Our distance from float32, over that of transformers in bf16."""
    exact, theirs = (
        torch.cat([all_logits(folder, tokens, dtype, device)[-NEW_TOKENS:] for tokens, _ in runs])
        for dtype in (torch.float32, torch.bfloat16)
    )
    return float((torch.cat([logits for _, logits in runs]) - exact).norm() / (theirs - exact).norm())


async def check_bfloat16_logits(lab, folder, device, transport):
    """Between two processes, the error is within twice that of transformers in bf16."""
    engine = {
        "device": device,
        "dtype": "bfloat16",
        "kv_blocks": 256,
        "max_num_batched_tokens": 512,
        "max_num_seqs": 8,
    }
    plan = NodePlan(EngineSettings(**engine), HostSettings(role="prompt", kv_transport=transport))
    child = start_node(folder, plan, "warning")
    try:
        decode = await lab.node("decode", folder, kv_transport=transport, **engine)
        reports = child.reports()
        started = await asyncio.to_thread(next, (each for each in reports if "progress" not in each))
        reader = await lab.driver(decode)
        async with attach_to(started["address"]) as source:
            assert (await reader.link(source)).transport == transport
            prompts = [random_prompt(length, "logits") for length in (15, 16, 100, 513, 1200)]
            runs = await asyncio.gather(
                *(through_the_split(source, reader, *each) for each in enumerate(prompts))
            )

            def swap_in_another_block():
                (staging,) = decode.engine.scheduler.staging
                pool = decode.runner.region.bytes.view(
                    decode.info.layout.layers, decode.runner.array_blocks, -1
                )
                pool[:, staging.kv.blocks[2]] = pool[:, staging.kv.blocks[3]]
                pool.sum().item()  # waits for the device

            damaged = await through_the_split(
                source, reader, 9, random_prompt(100, "damaged"), swap_in_another_block
            )
    finally:
        child.stop()
    assert decode.load.prefill_tokens == 0
    # Rounding sends a few tokens to another expert, here and in transformers. One run has too few of them.
    groups = [runs] if read_config(folder).moe else [[run] for run in runs]
    ratios, damaged_ratio = (
        [error_ratio(folder, device, *group) for group in groups],
        error_ratio(folder, device, damaged),
    )
    reference_model.cache_clear()
    print(f"error over transformers' own {np.round(ratios, 2)}; with a wrong block {damaged_ratio:.1f}")
    assert max(ratios) <= 2 < damaged_ratio


async def check_fp8_logits(lab, folder, device):
    """The error is near that of the same rounding in transformers."""
    engine = {
        "device": device,
        "dtype": "bfloat16",
        "max_num_batched_tokens": 256,
        "max_num_seqs": 4,
        "quantization": "fp8",
        "kv_cache_dtype": "fp8",
    }
    prompt, decode = [await lab.node(role, folder, **engine) for role in ("prompt", "decode")]
    source, reader = await lab.driver(prompt), await lab.driver(decode)
    await reader.link(source)

    def swap_in_another_block():
        (staging,) = decode.engine.scheduler.staging
        pool = decode.runner.region.bytes.view(decode.info.layout.layers, decode.runner.array_blocks, -1)
        pool[:, staging.kv.blocks[0]] = pool[:, staging.kv.blocks[1]]
        pool.sum().item()  # waits for the device

    async def error_ratio(length, *damage):
        tokens, logits = await through_the_split(
            source, reader, length, random_prompt(length, "fp8"), *damage
        )
        exact = all_logits(folder, tokens)[-NEW_TOKENS:]
        theirs = fp8_logits(folder, tokens, kv_scales=scales_of(decode.info.layout))[-NEW_TOKENS:]
        return float((logits - exact).norm() / (theirs - exact).norm())

    ratios = [await error_ratio(length) for length in (15, 33, 300)]
    damaged = await error_ratio(34, swap_in_another_block)
    print(f"error over that of the same rounding {torch.tensor(ratios)}; with a wrong block {damaged:.1f}")
    assert decode.load.prefill_tokens == 0
    assert max(ratios) <= 1.5 < damaged
