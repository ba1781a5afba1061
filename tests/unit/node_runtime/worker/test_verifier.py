"""Drafts change no token and no log probability, whatever a model caches and however it samples."""

import pytest

from node_runtime.platforms.cpu.device import CpuDevice
from node_runtime.scheduler.draft_lengths import Offer
from node_runtime.scheduler.speculation import Speculator
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.integration.families.test_split import checkpoint
from tests.support.generic_models import generic_model
from tests.support.overflowing_model import OUTLIER, overflowing_model
from tests.support.speculation import (
    LOOKUP,
    OverlappingCpu,
    assert_same_text,
    mixed_requests,
    overlapping_runner,
    run_streams,
)
from tests.support.thread_ranks import cpu_ranks
from tests.support.tiny_models import tiny_model

SETTINGS = {"dtype": "float32", "kv_blocks": 512, "max_num_batched_tokens": 64, "max_model_len": 256}
REQUESTS = mixed_requests((45, 7, 30))
FAMILIES = ["gpt_oss", "gemma4_shared_kv", "qwen3.5", "nemotron 3", "deepseek v3", "glm-5.2"]


@pytest.mark.parametrize("name", FAMILIES)
def test_every_kind_of_cache_rolls_back(name):
    runner = overlapping_runner(checkpoint(name), speculative_config=LOOKUP, **SETTINGS)
    speculator = assert_same_text(runner, runner, REQUESTS, 40)
    assert 30 < speculator.accepted_tokens < speculator.drafted_tokens


@pytest.mark.parametrize("name", ["qwen3.5", "deepseek v3"])
def test_every_rank_rolls_back(name):
    with cpu_ranks(checkpoint(name), 2, speculative_config=LOOKUP, **SETTINGS) as runner:
        runner.pipeline_depth = 2
        speculator = assert_same_text(runner, runner, REQUESTS, 24)
    assert 0 < speculator.accepted_tokens < speculator.drafted_tokens


def test_the_pool_leaves_room_for_the_inputs_that_recurrent_layers_keep(monkeypatch):
    rooms = []
    monkeypatch.setattr(CpuDevice, "memory_for_kv", lambda *arguments: 1 << 30)
    monkeypatch.setattr(
        CpuDevice, "default_pool_bytes", lambda _, room, *sizes: rooms.append(room) or 1 << 22
    )
    for config in ({"method": "none"}, LOOKUP):
        settings = EngineSettings(threads=1, speculative_config=config, **SETTINGS | {"kv_blocks": None})
        model = ModelRunner(checkpoint("qwen3.5"), settings).model
    channels = sum(each.conv_weight.shape[1] for each in model.cache_layers if hasattr(each, "conv_weight"))
    assert 0 < 64 * channels * 4 < rooms[0] - rooms[1] < 2 * 64 * channels * 4


def test_a_model_on_the_generic_path_is_verified_outside_graphs(monkeypatch):
    monkeypatch.setattr(OverlappingCpu, "capture", lambda *arguments: pytest.fail("its head was captured"))
    runner = overlapping_runner(generic_model("olmo2"), speculative_config=LOOKUP, **SETTINGS)
    assert assert_same_text(runner, runner, REQUESTS, 24).accepted_tokens


def test_quantised_weights():
    runner = overlapping_runner(tiny_model(), speculative_config=LOOKUP, quantization="mxfp4", **SETTINGS)
    assert assert_same_text(runner, runner, REQUESTS, 24).accepted_tokens


def drafted_by(folder):
    return {"method": "draft_model", "model": str(folder), "adaptive": False}


@pytest.mark.parametrize("name", ["mistral", "deepseek v3"])
def test_a_model_that_drafts_for_itself_is_always_right_even_when_it_samples(name):
    runner = overlapping_runner(checkpoint(name), speculative_config=drafted_by(checkpoint(name)), **SETTINGS)
    speculator = assert_same_text(runner, runner, REQUESTS, 40, Speculator)
    assert speculator.accepted_tokens == speculator.drafted_tokens > 80


def test_ranks_share_a_draft_model():
    with cpu_ranks(tiny_model(), 2, speculative_config=drafted_by(tiny_model()), **SETTINGS) as runner:
        runner.pipeline_depth = 2
        speculator = assert_same_text(runner, runner, REQUESTS[::2], 24, Speculator)
    assert speculator.accepted_tokens == speculator.drafted_tokens


@pytest.mark.parametrize("vocab_size", [480, 544])
def test_a_draft_model_of_another_shape_and_padding(vocab_size):
    drafter = tiny_model("qwen3", vocab_size=vocab_size, num_hidden_layers=1)
    runner = overlapping_runner(checkpoint("qwen3.5"), speculative_config=drafted_by(drafter), **SETTINGS)
    assert_same_text(runner, runner, REQUESTS, 20, Speculator)


def test_a_draft_that_overflows_fails_nothing(tmp_path):
    class Overflowing(Speculator):
        def _offers(self, sequences):
            return {each: Offer([1.0] * 2, [5, OUTLIER]) for each in sequences if not each.drafts_overflowed}

        def observe_drafts(self, *arguments):
            raise AssertionError("a row that computed NaN was used")

    runner = overlapping_runner(overflowing_model(tmp_path / "model"), speculative_config=LOOKUP, **SETTINGS)
    requests = [([7, 8, 9], spec) for _, spec in REQUESTS]
    assert run_streams(runner, requests, 20, Overflowing)[0] == run_streams(runner, requests, 20)[0]
