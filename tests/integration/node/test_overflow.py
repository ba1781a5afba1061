"""A row that computes NaN or infinity fails its own request, and leaves nothing behind."""

import asyncio
import shutil

import pytest
import torch
from safetensors.numpy import load_file, save_file

from kvrelay_proto.errors import NodeFault, Reason, StartupError
from kvrelay_proto.v1.node_pb2 import ManualClient
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.integration.cluster.test_partial_split import HEAD
from tests.integration.node.test_manual import merge, prompt, step
from tests.support.fixed_costs import SplitAtHead
from tests.support.in_process import random_prompt, refused, until
from tests.support.overflowing_model import OUTLIER, overflowing_model
from tests.support.reference import greedy_tokens
from tests.support.tensor_parallel_nodes import tensor_parallel_node, workers_on_threads
from tests.support.tiny_models import tiny_model

SOUND = random_prompt(100, 0, vocab=OUTLIER)


def with_outlier(place):
    return [*SOUND[:place], OUTLIER, *SOUND[place + 1 :]]


def holds_nan(node):
    if node.runner.region.bytes.is_cuda:
        torch.cuda.synchronize()
    return bool(node.runner.region.bytes.view(getattr(torch, node.info.layout.dtype)).float().isnan().any())


async def assert_only_overflows_fail(lab, nodes):
    for node in nodes:
        node.runner.region.bytes.zero_()
    expected = (await lab.greedy(SOUND, 12, cache_salt="apart")).choices[0].token_ids
    cases = [
        (with_outlier(99), {}),
        (with_outlier(40), {"n": 2}),  # in a chunk that samples nothing, and spreads to later blocks
        (with_outlier(40), {"prompt_logprobs": 1}),
        (SOUND[:47], {"logit_bias": {OUTLIER: 100}, "n": 2}),  # in its output
    ]
    neighbour = lab.greedy(SOUND[:9], 60)
    for tokens, fields in cases:
        with refused(Reason.NUMERIC_OVERFLOW, "--dtype bfloat16"):
            await lab.greedy(tokens, 8, **fields)
    assert len((await neighbour).choices[0].token_ids) == 60
    with refused(Reason.NUMERIC_OVERFLOW):  # alone, so that it takes a probe
        await lab.greedy([OUTLIER], 1)
    after = await lab.greedy(SOUND, 12)
    assert (after.choices[0].token_ids, after.route.attempts) == (expected, 1)
    for node in nodes:
        await node.idle()
        assert not node.engine.steps.failure.done()
        assert not holds_nan(node)
    return list(expected)


@pytest.mark.parametrize(
    ("dtype", "depth", "settings"),
    [
        ("float32", 1, {}),
        ("float32", 2, {}),
        ("float16", 2, {}),
        ("float32", 1, {"quantization": "fp8", "kv_cache_dtype": "fp8"}),
    ],
    ids=str,
)
async def test_an_overflow_fails_its_request_alone(lab, tmp_path, dtype, depth, settings):
    tokens = await assert_a_pair_survives_overflows(lab, tmp_path, dtype, depth, **settings)
    if dtype == "float32" and not settings:
        assert tokens == greedy_tokens(lab.folder, SOUND, 12)


async def assert_a_pair_survives_overflows(lab, tmp_path, dtype, depth, **settings):
    lab.folder = overflowing_model(tmp_path / "model", dtype)
    nodes = await lab.pair(dtype=dtype, max_num_seqs=8, **settings)
    for node in nodes:
        node.runner.pipeline_depth = depth
    return await assert_only_overflows_fail(lab, nodes)


async def test_corrupt_cached_blocks_fail_only_the_first_request_that_reads_them(lab):
    await lab.start_coordinator(split="never")
    node = await lab.node("decode")
    expected = (await lab.greedy(SOUND, 4)).choices
    await node.idle()
    node.runner.region.bytes.view(torch.float32).mul_(1e38).mul_(1e38)  # zeros stay, the rest is infinite
    with refused(Reason.NUMERIC_OVERFLOW):
        await lab.greedy(SOUND, 4)
    for cached_tokens in (0, 96):
        result = await lab.greedy(SOUND, 4)
        assert (result.choices, result.usage.cached_tokens) == (expected, cached_tokens)


async def test_ranks_go_on_after_an_overflow(lab, tmp_path):
    lab.folder = overflowing_model(tmp_path / "model")
    await lab.start_coordinator(split="never")
    node = await tensor_parallel_node(lab, "decode", 2, workers_on_threads)
    assert await assert_only_overflows_fail(lab, [node]) == greedy_tokens(lab.folder, SOUND, 12)


async def test_the_head_of_a_partial_split_is_not_lent(lab, tmp_path):
    lab.folder = overflowing_model(tmp_path / "model")
    source, reader = await lab.pair()
    lab.coordinator.dispatcher.router = SplitAtHead(HEAD)
    with refused(Reason.NUMERIC_OVERFLOW):
        await lab.greedy(with_outlier(HEAD - 1) + SOUND[:26], 4)
    await asyncio.gather(source.idle(), reader.idle())
    assert source.load.prefill_tokens and not reader.load.steps and not reader.engine.pool.cached_keys


async def test_a_node_exits_if_the_probe_fails_too_and_its_request_goes_on_elsewhere(lab):
    await lab.start_coordinator(split="never")
    sick = await lab.node("decode")
    sick.runner.model.final_norm.weight = sick.runner.model.final_norm.weight * torch.nan
    call = lab.greedy(SOUND, 5)
    with pytest.raises(NodeFault, match="sound at the start"):
        await sick.hosted.run()
    await sick.stop()
    await lab.node("decode")
    assert list((await call).choices[0].token_ids) == greedy_tokens(lab.folder, SOUND, 5)


def test_a_model_that_overflows_on_any_prompt_does_not_start(tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    tensors = load_file(folder / "model.safetensors")
    for name in ("gate_proj", "up_proj"):
        tensors[f"model.layers.0.mlp.{name}.weight"] *= 1e4
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    with pytest.raises(StartupError, match="NaN or infinity for every prompt"):
        ModelRunner(folder, EngineSettings(dtype="float16", kv_blocks=8, threads=1))


async def manual_requests(lab, tmp_path, count):
    lab.folder = overflowing_model(tmp_path / "model")
    nodes = [await lab.node("prompt"), await lab.node("decode")]
    nodes[1].runner.pipeline_depth = 2
    source, reader = [await lab.driver(node, ManualClient(cluster_id=5, slots=2)) for node in nodes]
    await reader.link(source)
    for number in range(1, count + 1):
        await prompt(source, number, SOUND[:20])
        await merge(source, reader, number)
    return nodes[1], reader


async def test_a_manual_step_loses_no_other_row(lab, tmp_path):
    _, reader = await manual_requests(lab, tmp_path, 2)
    with refused(Reason.NUMERIC_OVERFLOW, "request 1 has ended"):
        await step(reader, {1: OUTLIER, 2: 7})
    with refused(Reason.BAD_REQUEST, "took token 7"):
        await step(reader, {2: 8})
    (first,) = (await step(reader, {2: 7})).token_ids
    (second,) = (await step(reader, {2: first})).token_ids
    assert [first, second] == greedy_tokens(lab.folder, [*SOUND[:20], 7], 2)


@pytest.mark.parametrize("feeds_it", [False, True])
async def test_a_step_launched_ahead_of_a_manual_client_fails_only_if_it_is_wanted(lab, tmp_path, feeds_it):
    node, reader = await manual_requests(lab, tmp_path, 1)
    # After token 7 the bias samples 9, which the penalty then lowers below the outlier.
    sampling = {"logit_bias": {9: 200, OUTLIER: 100}, "presence_penalty": 1000}
    assert (await step(reader, {1: 7}, **sampling)).token_ids == [9]
    assert (await step(reader, {1: 9}, **sampling)).token_ids == [OUTLIER]
    await until(lambda: node.load.steps == 3, "the step that was launched ahead has finished")
    if feeds_it:
        with refused(Reason.NUMERIC_OVERFLOW):
            await step(reader, {1: OUTLIER}, **sampling)
    else:
        reply = await step(reader, {1: 8})
        assert reply.token_ids == greedy_tokens(lab.folder, [*SOUND[:20], 7, 9, 8], 1)


async def test_a_prefix_that_overflows_is_not_pinned_and_its_id_stays_free(lab, tmp_path):
    node = await lab.node("prompt", overflowing_model(tmp_path / "model"))
    driver = await lab.driver(node)
    with refused(Reason.NUMERIC_OVERFLOW):
        await driver.call("PreloadPrefix", prefix_id=1, token_ids=with_outlier(20))
    await node.idle()
    assert not node.engine.pool.cached_keys and not node.engine.capacity.blocks_being_pinned
    assert (await driver.call("PreloadPrefix", prefix_id=1, token_ids=SOUND)).pinned_blocks == 6
