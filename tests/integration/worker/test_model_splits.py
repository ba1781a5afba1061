"""Mixtures of experts, and models that run transformers' own modules, through the split."""

import pytest

from coordinator.frontend.tokenizer import ModelTokenizer
from kvrelay_common.model_files import resolve_model
from kvrelay_proto.layout import block_bytes
from tests.support.generic_models import GENERIC_MODELS, generic_model
from tests.support.reference import greedy_tokens
from tests.support.runner_driver import random_prompt
from tests.support.tiny_mixtures import tiny_mixture
from tests.support.transformers_checks import expected_logits, reference


async def split_twice(lab, folder, prompt, count, **settings):
    """Returns the tokens. The second request finds the prompt's full blocks cached."""
    lab.folder = folder
    source, reader = await lab.pair(**settings)
    first = await lab.greedy(prompt, count)
    sizes, one_block = reader.runner.cache_sizes, block_bytes(reader.info.layout)
    assert first.route.kv_bytes == sizes.blocks_held(len(prompt)) * one_block
    assert source.load.prefill_tokens == len(prompt)
    again = await lab.greedy(prompt, count)
    assert again.choices[0].token_ids == first.choices[0].token_ids
    assert again.route.kv_bytes == len(sizes.groups) * one_block
    assert source.load.prefill_tokens == len(prompt) + len(prompt) % 16
    assert reader.load.prefill_tokens == 0
    return list(first.choices[0].token_ids)


@pytest.mark.parametrize("kind", GENERIC_MODELS)
async def test_the_split_gives_transformers_tokens(lab, kind):
    folder, prompt = generic_model(kind), random_prompt(70)
    tokens = await split_twice(lab, folder, prompt, 12)
    assert tokens == expected_logits(folder, prompt, tokens).argmax(-1).tolist()


async def test_gpt2_with_its_real_weights(lab):
    folder = resolve_model("openai-community/gpt2")
    text = "The Eiffel Tower is a wrought-iron tower on the Champ de Mars. It stands in the French city of"
    prompt = ModelTokenizer(folder).encode(text, add_special_tokens=True)
    tokens = await split_twice(lab, folder, prompt, 8, kv_blocks=72)
    assert tokens == expected_logits(folder, prompt, tokens).argmax(-1).tolist()
    reference.cache_clear()


@pytest.mark.parametrize("name", ["qwen3-moe", "mixtral"])
async def test_a_mixture_of_experts_gives_transformers_tokens(lab, name):
    lab.folder, prompt = tiny_mixture(name), random_prompt(64)
    _, decode = await lab.pair()
    before = decode.runner.expert_use()
    result = await lab.greedy(prompt, 8)
    assert list(result.choices[0].token_ids) == greedy_tokens(lab.folder, prompt, 8)
    live_tokens = 16 * decode.runner.cache_sizes.blocks_held(64)
    assert live_tokens == (48 if name == "mixtral" else 64)  # the first has a window
    assert result.route.kv_bytes == live_tokens * 2 * 2 * 2 * decode.info.layout.head_dim * 4
    load, top_k = await (await lab.driver(decode)).call("GetBlockStatus"), {"mixtral": 2}.get(name, 3)
    assert load.prefill_tokens == 0
    assert load.expert_use.layers_run - before.layers_run == 7 * 2
    assert load.expert_use.experts_read - before.experts_read == 7 * 2 * top_k
