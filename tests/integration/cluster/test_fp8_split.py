"""FP8 through the hand-off, and nodes that disagree about it."""

import itertools

import pytest

from kvrelay_proto import layout
from kvrelay_proto.errors import StartupError
from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.fp8_reference import fp8_logits, scales_of
from tests.support.generic_models import generic_model
from tests.support.in_process import random_prompt
from tests.support.reference import all_logits
from tests.support.runner_driver import Request, generate
from tests.support.tensor_parallel_nodes import bytes_for, tensor_parallel_node, workers_on_threads
from tests.support.tiny_models import tiny_model

BOTH = {"quantization": "fp8", "kv_cache_dtype": "fp8"}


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
    """Each rank scales its own part of a GEMM's input, so tensor-parallel sizes round differently."""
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
