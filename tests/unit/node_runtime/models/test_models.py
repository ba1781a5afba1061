"""The fused families against transformers, on the CPU."""

import json
import shutil

import pytest
import torch

from kvrelay_common.model_files import resolve_model
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.scheduler.output import BlockWrite, SchedulerOutput, SlotLoad
from tests.support.model_variants import VARIANTS, assert_logits_match, variant
from tests.support.reference import assert_greedy, greedy_tokens, reference_model
from tests.support.runner_driver import WITH_LOGITS, Request, cpu_runner, generate, random_prompt
from tests.support.tiny_models import tiny_model


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_transformers_in_chunked_and_mixed_batches(name):
    folder = variant(name)
    requests = [Request(random_prompt(length), 6) for length in (1, 15, 16, 33, 140)]
    assert_logits_match(folder, generate(cpu_runner(folder), requests, chunk=50))


@pytest.mark.parametrize("block_size", [16, 32, 64, 128])
def test_prompts_around_a_block_edge(block_size):
    requests = [Request(random_prompt(block_size + offset), 3) for offset in (-2, -1, 0, 1)]
    runner = cpu_runner(tiny_model(), block_size=block_size)
    assert_logits_match(tiny_model(), generate(runner, requests))


def test_rows_of_very_different_lengths_decode_together():
    requests = [Request(random_prompt(length), 5) for length in (3, 700, 20, 650, 4)]
    assert_logits_match(tiny_model(), generate(cpu_runner(tiny_model()), requests))


def test_slots_are_reused_under_a_token_budget_below_the_slot_count():
    runner = cpu_runner(tiny_model(), max_num_seqs=4, max_num_batched_tokens=3)
    for request in generate(runner, [Request(random_prompt(5 + index), 4) for index in range(7)]):
        assert request.tokens == greedy_tokens(tiny_model(), request.prompt, 4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 0.1), ("bfloat16", 0.6)])
def test_sixteen_bit_logits_are_close(dtype, tolerance):
    requests = generate(cpu_runner(tiny_model(), dtype=dtype), [Request(random_prompt(40), 3)], chunk=30)
    assert_logits_match(tiny_model(), requests, tolerance)


def test_choices_share_a_prompt_and_go_on_from_a_copied_block():
    folder, prompt = tiny_model(), random_prompt(20)
    runner = cpu_runner(folder)
    forced = [SamplingSpec(logit_bias={token: 100.0}) for token in (7, 9)]
    first = SchedulerOutput(
        loads=[SlotLoad(slot, prompt, 20, forced[slot], slot) for slot in (0, 1)],
        block_writes=[BlockWrite(0, 0, [4, 5])],
        slots=[0],
        starts=[0],
        counts=[20],
        sample_rows=[0, 0],
        sample_slots=[0, 1],
    )
    assert runner.launch(first).result().tokens == [7, 9]
    shared = SchedulerOutput(block_writes=[BlockWrite(1, 0, [4, 5]), BlockWrite(1, 1, [6])], copies=[(5, 6)])
    assert runner.launch(shared).result().tokens == []

    loads = [SlotLoad(slot, [*prompt, token], 20, WITH_LOGITS, slot) for slot, token in enumerate((7, 9))]
    second = SchedulerOutput(
        loads, slots=[0, 1], starts=[20, 20], counts=[1, 1], sample_rows=[0, 1], sample_slots=[0, 1]
    )
    expected = [greedy_tokens(folder, [*prompt, token], 1)[0] for token in (7, 9)]
    assert runner.launch(second).result().tokens == expected


def test_the_region_holds_keys_and_values_in_the_stated_layout():
    folder, prompt = tiny_model(), random_prompt(16)
    runner = cpu_runner(folder)
    (request,) = generate(runner, [Request(prompt, 1)])
    layout = runner.layout
    shape = (layout.layers, runner.array_blocks, 2, layout.head_count, layout.block_size, layout.head_dim)
    pool = runner.region.bytes.view(torch.float32).view(shape)
    with torch.no_grad():
        cache = reference_model(folder)(torch.tensor([prompt]), use_cache=True).past_key_values
    for index, layer in enumerate(cache.layers):
        expected = torch.cat((layer.keys, layer.values))
        torch.testing.assert_close(pool[index, request.blocks[0]], expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama3 rope", "yarn rope", "qwen2 with some sliding layers"])
def test_a_checkpoint_that_transformers_saved_in_shards_is_the_same_model(name, tmp_path):
    folder = variant(name)
    reference_model(folder).save_pretrained(tmp_path, max_shard_size="100KB")
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    runner = cpu_runner(tmp_path)
    assert runner.layout == cpu_runner(folder).layout
    assert_logits_match(folder, generate(runner, [Request(random_prompt(70), 2)]))


def test_absent_keys_take_the_defaults_of_transformers(tmp_path):
    folder = shutil.copytree(tiny_model(num_key_value_heads=4), tmp_path / "model")
    config = json.loads((folder / "config.json").read_text())
    for key in ("num_key_value_heads", "rms_norm_eps", "rope_theta", "tie_word_embeddings", "architectures"):
        del config[key]
    (folder / "config.json").write_text(json.dumps(config))
    assert_logits_match(folder, generate(cpu_runner(folder), [Request(random_prompt(30), 2)]))


def test_weights_that_cannot_be_prepacked_give_the_same_logits(monkeypatch):
    monkeypatch.setattr("platform.machine", lambda: "arm64")
    folder = variant("llama with biases and tied embeddings")
    assert_logits_match(folder, generate(cpu_runner(folder), [Request(random_prompt(30), 3)]))


def test_a_real_model_gives_the_greedy_tokens_of_transformers():
    from tokenizers import Tokenizer

    folder = resolve_model("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    texts = (
        "The capital of France is",
        "Here is a short story about a lighthouse keeper and her old cat. Once",
    )
    requests = [Request(tokenizer.encode(text).ids, 12, SamplingSpec()) for text in texts]
    for request in generate(cpu_runner(folder, kv_blocks=8), requests, chunk=10):
        assert_greedy(folder, request.prompt, request.tokens, 12)
