"""bf16 logits through the split, between two processes, against transformers on the same weights.

On a GPU this runs with CUDA graphs, and with the layers of the presets' shapes.
"""

import asyncio
import shutil

import numpy as np
import pytest
import torch

from kvrelay.launch.local_nodes import start_node
from kvrelay.launch.placement import NodePlan
from kvrelay.tools.node_driver import attach_to
from kvrelay_common.model_files import resolve_model
from node_runtime.models.registry import read_config
from node_runtime.settings import EngineSettings, HostSettings
from tests.support.in_process import random_prompt
from tests.support.reference import all_logits, reference_model
from tests.support.tiny_models import tiny_model

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
NEW_TOKENS = 8
LAYERS_ON_GPU = 4


def random_checkpoint(preset, folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = resolve_model(preset, load_format="dummy")
    config = AutoConfig.from_pretrained(shape, num_hidden_layers=LAYERS_ON_GPU)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:LAYERS_ON_GPU]
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    shutil.copy(shape / "tokenizer.json", folder)
    return folder


async def through_the_split(source, reader, number, tokens, between_pull_and_merge=lambda: None):
    prompt, sampling = {"token_ids": tokens}, {"max_tokens": NEW_TOKENS, "return_logits": True}
    ticket, lent = reader.ticket(number), source.ticket(number)
    await reader.call("ReserveKv", ticket=ticket, prompt=prompt)
    await source.call("RunPrompt", ticket=lent, prompt=prompt, sampling=sampling, lend=True)
    assert (await reader.call("PullKv", ticket=ticket, source=lent)).kv_bytes > 0
    between_pull_and_merge()
    await reader.call("MergeKv", ticket=ticket)
    drawn = [await source.next_token(number)]
    first = [{"token_ids": [drawn[0].token_id]}]
    await reader.call("RunDecoder", ticket=ticket, prompt=prompt, sampling=sampling, continuations=first)
    drawn += [await reader.next_token(number) for _ in range(NEW_TOKENS - 1)]
    logits = torch.from_numpy(np.stack([np.frombuffer(token.logits, "<f4") for token in drawn]))
    return [*tokens, *(token.token_id for token in drawn[:-1])], logits


def error_ratio(folder, device, *runs):
    """Our distance from float32, over that of transformers in bf16."""
    exact, theirs = (
        torch.cat([all_logits(folder, tokens, dtype, device)[-NEW_TOKENS:] for tokens, _ in runs])
        for dtype in (torch.float32, torch.bfloat16)
    )
    return float((torch.cat([logits for _, logits in runs]) - exact).norm() / (theirs - exact).norm())


@pytest.mark.parametrize(
    ("model", "device", "transport"),
    [
        ("tiny", "cpu", "shm"),
        pytest.param("llama-3.1-8b", "cuda:0", "cuda-ipc", marks=needs_gpu),
        pytest.param("qwen3-8b", "cuda:0", "tcp", marks=needs_gpu),
        pytest.param("qwen3-30b-a3b", "cuda:0", "cuda-ipc", marks=needs_gpu),
    ],
)
async def test_logits_are_within_twice_transformers_own_error(lab, tmp_path, model, device, transport):
    folder = tiny_model() if model == "tiny" else random_checkpoint(model, tmp_path)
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
    print(
        f"{model}: error over transformers' own {np.round(ratios, 2)}; with a wrong block {damaged_ratio:.1f}"
    )
    assert max(ratios) <= 2 < damaged_ratio
