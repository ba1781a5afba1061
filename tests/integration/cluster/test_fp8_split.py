"""FP8 through the hand-off, and nodes that disagree about it."""

import itertools

import pytest
import torch

from kvrelay_proto import layout
from kvrelay_proto.errors import StartupError
from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.integration.cluster.test_logits import NEW_TOKENS, needs_gpu, through_the_split
from tests.support.fp8_reference import fp8_logits, scales_of
from tests.support.generic_models import generic_model
from tests.support.in_process import random_prompt
from tests.support.reference import all_logits
from tests.support.runner_driver import Request, generate
from tests.support.tensor_parallel_nodes import bytes_for, tensor_parallel_node, workers_on_threads
from tests.support.tiny_models import tiny_model

BOTH = {"quantization": "fp8", "kv_cache_dtype": "fp8"}
WIDE = {"hidden_size": 1024, "intermediate_size": 3584, "num_attention_heads": 8}


def start(**settings):
    return ModelRunner(tiny_model(), EngineSettings(threads=1, kv_blocks=64, **settings))


async def test_the_pool_and_the_transfer_are_half_of_bfloat16s(lab):
    _, decode = await lab.pair(**BOTH)
    prompt, plain = random_prompt(48, "half"), start(dtype="bfloat16")
    result = await lab.greedy(prompt, 6)
    await decode.idle()
    assert list(result.choices[0].token_ids) == generate(start(**BOTH), [Request(prompt, 6)])[0].tokens
    assert decode.load.prefill_tokens == 0
    assert 2 * decode.load.kv_bytes_received == 3 * layout.block_bytes(plain.layout)
    assert 2 * decode.runner.region.nbytes == plain.region.nbytes


@pytest.mark.parametrize(("device", "shape"), [("cpu", {}), pytest.param("cuda:0", WIDE, marks=needs_gpu)])
async def test_logits_lose_no_more_than_fp8s_rounding_loses_in_transformers(lab, device, shape):
    folder = tiny_model(**shape)
    engine = {"device": device, "dtype": "bfloat16", "max_num_batched_tokens": 256, "max_num_seqs": 4, **BOTH}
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


def test_layouts_that_disagree_are_told_apart_and_share_no_keys():
    changes = ({}, {"quantization": "fp8"}, {"kv_cache_dtype": "fp8"}, BOTH, BOTH | {"dtype": "bfloat16"})
    plain, weights, pool, both, narrower = layouts = [start(**each).layout for each in changes]
    rescaled = KvLayout.FromString(both.SerializeToString())
    rescaled.kv_scales = (scales_of(both) * 2).numpy().tobytes()
    assert [each.version for each in layouts] == [1, 2, 2, 2, 2]
    for ours, theirs in itertools.permutations([*layouts, rescaled], 2):
        assert layout.mismatch(ours, theirs) and layout.identity(ours) != layout.identity(theirs)
    assert layout.mismatch(plain, weights) == "quantization is fp8, not none"
    assert layout.mismatch(plain, pool) == "dtype (--kv-cache-dtype) is float8_e4m3fn, not float32"
    assert layout.mismatch(both, narrower) == "compute_dtype (--dtype) is bfloat16, not float32"
    assert layout.mismatch(both, rescaled) == "kv_scales are not the same"
    assert layout.identity(both) == layout.identity(start(**BOTH).layout)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"quantization": None}, "quantization is none, not fp8"),
        ({"kv_cache_dtype": "auto"}, "--kv-cache-dtype"),
    ],
)
async def test_a_node_that_disagrees_cannot_join(lab, change, named):
    await lab.start_coordinator()
    await lab.node("decode", **BOTH)
    stranger = await lab.node("prompt", ready=False, **BOTH | change)
    with pytest.raises(StartupError, match=named):
        await stranger.hosted.run()


async def test_ranks_of_unequal_pools_share_fp8_weights_and_heads(lab):
    """Each rank scales its own part of a product's input, so widths round differently."""
    await lab.start_coordinator()
    await tensor_parallel_node(lab, "prompt", 2, workers_on_threads, **BOTH)
    decode = await lab.node("decode", **BOTH)
    prompt = random_prompt(48, "ranks")
    result = await lab.greedy(prompt, 8)
    tokens = list(result.choices[0].token_ids)
    exact = all_logits(lab.folder, prompt + tokens[:-1])[-8:]
    assert (exact.amax(1) - exact[range(8), tokens]).mean() < 0.5 * exact.std()
    assert (result.route.kv_bytes, result.route.decode_prefill_tokens) == (bytes_for(decode, 48), 0)


async def test_a_generic_model_has_an_fp8_pool_too(lab):
    lab.folder, prompt = generic_model("olmo2"), random_prompt(16, "generic")
    _, decode = await lab.pair(kv_cache_dtype="fp8")
    result, scales = await lab.greedy(prompt, 4), scales_of(decode.info.layout)
    tokens = list(result.choices[0].token_ids)
    assert tokens == fp8_logits(lab.folder, prompt + tokens[:-1], None, scales)[-4:].argmax(1).tolist()
    assert decode.info.layout.dtype == "float8_e4m3fn" and (scales == 1).all()
    assert (result.route.kv_bytes, result.route.decode_prefill_tokens) == (bytes_for(decode, 16), 0)
