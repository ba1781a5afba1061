"""NPU nodes under a coordinator: hand-offs in each direction, and profiles. test_npu.py runs these."""

import json
from pathlib import Path

import pytest
from tokenizers import Tokenizer
from torch_npu import npu

from kvrelay_common.message_dicts import to_plain
from kvrelay_common.model_files import resolve_model
from kvrelay_proto.layout import ASCEND_ORDER, block_bytes
from kvrelay_proto.v1 import profiling_pb2, profiling_pb2_grpc
from node_runtime.kv_transfer import block_reader
from node_runtime.worker.model_runner import ModelRunner
from tests.integration.node.test_overflow import assert_only_overflows_fail
from tests.integration.npu.rig import assert_scores_match, model
from tests.support.clusters import SMOLLM
from tests.support.in_process import random_prompt, until
from tests.support.overflowing_model import overflowing_model
from tests.support.profile_traces import Trace, phases_of
from tests.support.reference import assert_greedy

ALIKE = {"dtype": "float16", "block_size": 128, "kv_blocks": 12, "max_num_seqs": 2}


async def pair(lab, prompt_device, decode_device, **settings):
    lab.folder = model()
    return await lab.pair(
        {"device": prompt_device},
        # Pools of different sizes keep their layers at different offsets.
        {"device": decode_device, "kv_blocks": 9},
        **ALIKE | {"max_num_batched_tokens": 256} | settings,
    )


@pytest.mark.parametrize(
    ("source", "target"),
    [("npu:0", f"npu:{npu.device_count() - 1}"), ("npu:0", "cpu"), ("cpu", "npu:0")],
)
async def test_kv_is_handed_over_and_nothing_is_recomputed(lab, monkeypatch, source, target):
    monkeypatch.setattr(block_reader, "_BATCH_BYTES", 300_000)  # two blocks, so three take two batches
    prompt_node, decode = await pair(lab, source, target, max_num_batched_tokens=400)
    orders = [node.info.layout.page_order for node in (prompt_node, decode)]
    assert orders == [ASCEND_ORDER if device != "cpu" else "" for device in (source, target)]
    one_block = block_bytes(decode.info.layout)

    prompt = random_prompt(300, 0)
    result = await lab.greedy(prompt, 5, logprobs=0)
    assert_scores_match(lab.folder, prompt, result.choices[0])
    assert (result.route.kv_bytes, result.route.decode_prefill_tokens) == (3 * one_block, 0)

    # Block keys are the same in both orders. The two answers share a partial block, which is copied.
    longer = [*prompt, *random_prompt(20, 1)]
    result = await lab.greedy(longer, 4, logprobs=0, n=2, temperature=1.0, seed=1)
    for choice in result.choices:
        assert_scores_match(lab.folder, longer, choice)
    assert (result.route.kv_bytes, result.route.decode_prefill_tokens) == (one_block, 0)
    await prompt_node.idle()
    await decode.idle()


async def test_what_the_pool_has_evicted_comes_from_the_host_tier(lab):
    lab.folder, prompts = model(), [random_prompt(300, seed) for seed in range(3)]
    await lab.start_coordinator(split="never")
    node = await lab.node(
        "decode",
        **ALIKE | {"kv_blocks": 4, "max_num_batched_tokens": 400},
        device="npu:0",
        host_cache_gib=0.01,
    )
    for prompt in prompts:
        await lab.greedy(prompt, 1)
        await until(lambda: node.engine.kv_cache.tiers.host.total, "memory is pinned")
    result = await lab.greedy(prompts[0], 3, logprobs=0)
    assert_scores_match(lab.folder, prompts[0], result.choices[0])
    assert result.route.host_cached_tokens == 256


async def test_the_real_model_gives_the_tokens_of_transformers_through_the_split(lab, monkeypatch):
    # These steps of the start cost more than all the rest, and the tiny models take them.
    monkeypatch.setattr(ModelRunner, "_largest_dummy_run", lambda *arguments: None)
    monkeypatch.setattr(ModelRunner, "_find_probe_token", lambda runner: 0)
    lab.folder = resolve_model(SMOLLM)
    small = {"kv_blocks": 4, "max_model_len": 256, "max_num_seqs": 1, "max_num_batched_tokens": 80}
    await lab.pair(**ALIKE | small, device="npu:0")
    text = "Paris is the capital of France, and Rome is the capital of Italy. " * 9 + "The capital of Spain"
    prompt = Tokenizer.from_file(str(lab.folder / "tokenizer.json")).encode(text).ids
    assert 128 < len(prompt) <= 160  # two blocks, and two chunks
    result = await lab.greedy(prompt, 8)
    assert_greedy(lab.folder, prompt, result.choices[0].token_ids, 8)
    route, one_block = result.route, 30 * 2 * 128 * 3 * 64 * 2
    assert (route.transport, route.kv_bytes, route.decode_prefill_tokens) == ("tcp", 2 * one_block, 0)


@pytest.mark.parametrize(
    ("level", "metrics"), [(0, "NONE"), (1, "PIPE_UTILIZATION"), (2, "PIPE_UTILIZATION")]
)
def test_each_level_is_torch_npus(tmp_path, level, metrics):
    from node_runtime.profiling.npu_recording import NpuRecording
    from node_runtime.profiling.options import Options

    recording = NpuRecording(Options(level=level), "npu:0", tmp_path)
    recording.begin()
    recording.end()
    config = json.loads((recording.slices[0] / "profiler_info.json").read_text())["config"]
    config = config["experimental_config"]
    assert (config["_profiler_level"], config["_aic_metrics"]) == (f"Level{level}", f"ACL_AICORE_{metrics}")


def test_a_profile_that_nobody_stops_ends_at_the_size_limit(tmp_path, monkeypatch):
    from node_runtime.profiling import npu_recording, options, recording

    running = npu_recording.NpuRecording(options.Options(), "npu:0", tmp_path)
    running.begin()
    running.cut()
    assert not running.slices
    monkeypatch.setattr(recording, "_MAX_SLICE_BYTES", 1)
    running.cut()
    running.end()
    assert (running.truncated, len(running.slices), running.failure) == (True, 1, None)


async def test_a_profile_has_the_marks_and_each_phases_kernels(lab, tmp_path):
    # One node is recorded, because torch_npu has one profiler a process.
    await pair(lab, "cpu", "npu:0", profiler_dir=str(tmp_path), enforce_eager=True)
    profiling = profiling_pb2_grpc.ProfilingStub(lab.channel)
    await profiling.StartProfile(profiling_pb2.StartProfileRequest(pool="decode"))
    await lab.greedy(random_prompt(150, 0), 4)
    (written,) = (await profiling.StopProfile(profiling_pb2.StopProfileRequest(pool="decode"))).traces

    phases, trace = phases_of(to_plain(written)), Trace(written.path)
    assert (phases["decode"]["count"], phases["merge"]["count"]) == (3, 1)
    attention = [each for each in phases["decode"]["operators"] if "attention" in each["name"].lower()]
    assert [each["calls"] for each in attention] == [3 * 2]
    assert trace.of("kernel")
    # The node's own marks and torch_npu's are on one clock.
    assert 0 < trace.marks("decode")[0]["ts"] - trace.marks("merge")[0]["ts"] < 60e6
    kept = Path(written.path.replace(".pt.trace.json.gz", ".ascend"))
    assert len(list(kept.glob("*_ascend_pt/ASCEND_PROFILER_OUTPUT/trace_view.json"))) == 1
    assert set(tmp_path.iterdir()) == {Path(written.path), kept}


async def test_an_overflow_fails_its_request_alone(lab, tmp_path):
    lab.folder = overflowing_model(tmp_path / "model", "float16", head_dim=64)
    nodes = await lab.pair(device="npu:0", **ALIKE | {"max_num_seqs": 4, "max_num_batched_tokens": 64})
    await assert_only_overflows_fail(lab, nodes)
