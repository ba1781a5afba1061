"""Mixtures of experts on real hardware."""

import dataclasses
import json

import pytest
import torch

from kvrelay_common.presets import PRESETS
from node_runtime.platforms.selection import open_device
from tests.hardware.test_cuda import CUDA, cuda_runner
from tests.hardware.test_cuda_recurrent import SHAPES as RECURRENT_SHAPES
from tests.hardware.test_cuda_recurrent import error_ratios
from tests.support.kernels.expert_cases import (
    GEMMA,
    GPT_OSS,
    NEMOTRON,
    SIGMOID,
    ExpertCases,
    QuantizedRig,
    mixture,
    plain_experts,
    plain_routing,
    random_experts,
    random_states,
    triton_experts,
)
from tests.support.loaded_models import build_model, weight_loader
from tests.support.model_variants import assert_logits_match
from tests.support.runner_driver import Request, generate, random_prompt
from tests.support.saved_models import TINY
from tests.support.tiny_mixtures import tiny_mixture

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

# A layer and its hidden size. The largest models' experts are narrowed, as on one of many ranks.
LAYERS = {
    "qwen3.5-35b-a3b": (mixture(256, 8, 512), 2048),
    "gpt-oss-20b": (mixture(32, 4, 2880, **GPT_OSS), 2880),
    "gemma-4-26b-a4b": (mixture(128, 8, 704, **GEMMA), 2816),
    "nemotron-3-nano": (mixture(128, 6, 1856, **NEMOTRON), 2688),
    "nemotron-3-super": (mixture(512, 22, 336, **NEMOTRON), 1024),
    "deepseek-v2": (mixture(160, 6, 96, renormalize=False, groups=8, top_groups=3, scale=16.0), 5120),
    "deepseek-v3": (mixture(256, 8, 128, groups=8, top_groups=4, **SIGMOID), 7168),
    "kimi-k2": (mixture(384, 8, 128, **SIGMOID), 7168),
}
_SMALL_VOCABULARY = {key: TINY[key] for key in ("vocab_size", "pad_token_id", "bos_token_id", "eos_token_id")}
# One layer of each kind. GLM's and MiniMax's experts are narrowed, so that float32 copies of them fit.
SHAPES = {
    "qwen3.5-35b-a3b": RECURRENT_SHAPES["qwen3.5-35b-a3b"] | {"moe_intermediate_size": 512},
    "nemotron-3-nano": {
        **PRESETS["nemotron-3-nano"],
        **_SMALL_VOCABULARY,
        "num_hidden_layers": 3,
        "hybrid_override_pattern": "M*E",
    },
    "granite-4.0-h-small": {
        **TINY,
        "model_type": "granitemoehybrid",
        "architectures": ["GraniteMoeHybridForCausalLM"],
        "layer_types": ["mamba", "attention"],
        "position_embedding_type": "nope",
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "intermediate_size": 768,
        "shared_intermediate_size": 1536,
        "num_local_experts": 72,
        "num_experts_per_tok": 10,
        "mamba_n_heads": 128,
        "mamba_d_head": 64,
        "mamba_d_state": 128,
        "mamba_chunk_size": 32,
        "attention_multiplier": 0.0078125,
        "residual_multiplier": 0.22,
    },
    "glm-4.5": {
        **TINY,
        "model_type": "glm4_moe",
        "architectures": ["Glm4MoeForCausalLM"],
        "hidden_size": 5120,
        "num_attention_heads": 96,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "partial_rotary_factor": 0.5,
        "attention_bias": True,
        "use_qk_norm": True,
        "intermediate_size": 12288,
        "first_k_dense_replace": 1,
        "n_routed_experts": 160,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 384,
        "routed_scaling_factor": 2.5,
    },
    "minimax-m2": {
        **TINY,
        "model_type": "minimax_m2",
        "architectures": ["MiniMaxM2ForCausalLM"],
        "hidden_size": 3072,
        "num_attention_heads": 48,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "rotary_dim": 64,
        "partial_rotary_factor": 0.5,  # transformers 5.17 ignores rotary_dim
        "intermediate_size": 192,
        "num_local_experts": 256,
        "num_experts_per_tok": 8,
    },
}


class TestCompiled(ExpertCases):
    test_a_mixture_matches_the_cpu = None  # graphs are compared with transformers below


def test_graphs_give_the_logits_of_transformers_and_compile_nothing(monkeypatch):
    import triton

    folder, compiled = tiny_mixture("qwen3-moe with dense layers"), []
    runner = cuda_runner(folder, max_num_seqs=16, max_num_batched_tokens=128)
    monkeypatch.setattr(triton.knobs.runtime, "jit_cache_hook", lambda **kernel: compiled.append(kernel))
    requests = generate(runner, [Request(random_prompt(length), 6) for length in (1, 15, 17, 40, 300)])
    assert compiled == []
    assert_logits_match(folder, requests, tolerance=2e-3)


@pytest.mark.parametrize("name", LAYERS)
def test_every_tiling_is_right_repeatable_and_never_waits_for_the_device(name):
    moe, hidden = LAYERS[name]
    weights = random_experts(moe, hidden, torch.bfloat16)
    experts, use = triton_experts(moe, weights)
    for tokens in (1, 13, *(load * moe.num_experts // moe.top_k for load in (4, 20, 50, 150))):
        states = random_states(tokens, hidden, torch.bfloat16)
        first = experts(states, None)
        use.zero_()
        torch.cuda.set_sync_debug_mode("error")
        try:
            shares, chosen = experts.route(states, None)
            again = experts.run(states, shares, chosen)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert torch.equal(first, again)
        assert use.tolist() == [1, len(chosen.unique())]

        expected_shares, expected_chosen = plain_routing(moe, weights, states)
        agrees = (chosen == expected_chosen).all(1)
        assert (~agrees).sum() <= tokens // 50  # near-ties in float32 can go either way
        torch.testing.assert_close(shares[agrees], expected_shares[agrees], atol=0, rtol=1e-3)
        expected = plain_experts(moe, weights, states, shares, chosen)
        assert ((first - expected).norm(dim=1) < 0.01 * expected.norm(dim=1)).all(), tokens


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("fp8 blocks", "qwen3.5-35b-a3b"),
        ("mxfp4", "gpt-oss-20b"),
        ("nvfp4", "nemotron-3-nano"),
        ("int4", "kimi-k2"),
        ("fp8", "gemma-4-26b-a4b"),
        ("fp8 blocks", "gemma-4-26b-a4b"),
        ("fp8 static", "nemotron-3-super"),
        ("fp8 weights", "deepseek-v3"),
        ("int4 zero points", "qwen3.5-35b-a3b"),
    ],
)
def test_every_tiling_is_right_in_each_format(name, layer):
    moe, hidden = LAYERS[layer]
    moe = dataclasses.replace(moe, num_experts=32, top_k=2, groups=1, top_groups=1)
    rig = QuantizedRig(name, moe, hidden, torch.bfloat16)
    errors = [rig.error(tokens) for tokens in (1, 13, 320, 800, 2400, 4000)]
    print("errors:", [f"{error:.4f}" for error in errors])
    # Rounding to bf16 first sends some inputs of the second GEMM to the next FP8 value.
    assert all(error < (0.06 if name.startswith("fp8") else 0.012) for error in errors)


@pytest.mark.parametrize("name", SHAPES)
def test_logits_are_within_twice_transformers_own_error(name, tmp_path):
    # Rounding sends a few tokens to another expert, here and in transformers, so it takes many prompts.
    each, together = error_ratios(SHAPES[name], tmp_path, "cuda:0", lengths=(1, 100, 600, *range(10, 55)))
    print(f"error over transformers' own {each}, together {together:.2f}")
    assert together <= 2


def test_loading_takes_little_more_than_the_weights(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS["qwen3-30b-a3b"] | {"num_hidden_layers": 2}))
    model = build_model(tmp_path)
    loader = weight_loader(tmp_path, "dummy", torch.bfloat16, "cuda", open_device(CUDA).kernels)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    model.load(loader, positions=1, progress=lambda phrase: None)
    ratio = (torch.cuda.max_memory_allocated() - before) / model.weight_bytes(loader)
    assert 1 <= ratio <= 1.15
