"""gpt-oss, Gemma 3 and Gemma 4 against transformers. The driver fills each block behind a window with NaN."""

import json
import shutil

import pytest
import torch

from kvrelay_proto.errors import StartupError
from node_runtime.models.registry import FusedArchitecture, read_config, resolve_architecture
from tests.support.generic_models import config_only, generic_model
from tests.support.model_variants import assert_logits_match, variant
from tests.support.runner_driver import Request, generate, random_prompt
from tests.support.saved_models import saved_model, tensor_names
from tests.support.transformers_checks import (
    assert_same_as_transformers,
    assert_within_twice_transformers_error,
    expected_logits,
    run_requests,
    start,
)
from tests.support.window_variants import VARIANTS

GEMMA4 = VARIANTS["gemma4"]
OTHER_SPELLINGS = {
    "gpt_oss with default rope": {k: v for k, v in VARIANTS["gpt_oss"].items() if not k.startswith("rope")}
    | {"max_position_embeddings": 131072, "attention_bias": False},
    "gemma4 with per_layer_config": GEMMA4
    | {"per_layer_config": {"02": {"head_dim": 24, "num_key_value_heads": 4}}, "attention_bias": True},
    "gemma4_unified": GEMMA4
    | {"model_type": "gemma4_unified_text", "architectures": ["Gemma4UnifiedForCausalLM"]},
}


@pytest.mark.parametrize("name", VARIANTS | OTHER_SPELLINGS)
def test_logits_and_tokens_match(name, caplog):
    folder = saved_model((VARIANTS | OTHER_SPELLINGS)[name])
    runner = start(folder, max_model_len=256)
    assert isinstance(resolve_architecture(folder), FusedArchitecture)
    assert not [record for record in caplog.records if record.name.startswith("node_runtime")]
    assert_same_as_transformers(folder, runner)
    (alone,) = generate(runner, [Request(random_prompt(45), 6)])  # a single token attends in NumPy
    expected = expected_logits(folder, alone.prompt, alone.tokens)
    torch.testing.assert_close(torch.stack(alone.logits), expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "tensors"),
    [
        ("gpt_oss", ["self_attn.sinks", "mlp.router.bias", "mlp.experts.gate_up_proj_bias"]),
        ("gemma3", ["pre_feedforward_layernorm.weight"]),
        ("gemma4_moe", ["router.per_expert_scale", "experts.gate_up_proj", "layer_scalar"]),
    ],
)
def test_the_checkpoints_have_the_published_names(name, tensors):
    prefix = {"gpt_oss": "model", "gemma3": "language_model.model", "gemma4_moe": "model.language_model"}[
        name
    ]
    assert {f"{prefix}.layers.N.{each}" for each in tensors} <= tensor_names(saved_model(VARIANTS[name]))


@pytest.mark.parametrize("name", ["gemma3", "gemma4_shared_kv"])
def test_bfloat16_is_within_twice_transformers_own_error(name):
    folder = saved_model(VARIANTS[name])
    assert_within_twice_transformers_error(folder, start(folder, dtype="bfloat16"))


@pytest.mark.parametrize("name", ["gpt_oss", "gemma3", "gemma4_moe", "gemma4_shared_kv"])
def test_fp8_kv_stays_close(name):
    folder = saved_model(VARIANTS[name])
    done = run_requests(start(folder, kv_cache_dtype="fp8"))
    ours = torch.stack([logits for each in done for logits in each.logits])
    exact = torch.cat([expected_logits(folder, each.prompt, each.tokens) for each in done])
    assert 1e-3 < ((ours - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.2


@pytest.mark.parametrize("name", ["gpt_oss", "gemma4_moe", "gemma4_shared_kv"])
def test_dummy_weights_generate(tmp_path, name):
    shutil.copy(saved_model(VARIANTS[name]) / "config.json", tmp_path)
    logits = torch.stack(run_requests(start(tmp_path, load_format="dummy"))[-1].logits)
    assert logits.isfinite().all() and logits.std() > 0.1


@pytest.mark.parametrize("kind", ["gpt_oss", "gemma3_text", "gemma4_text", "gemma4_unified_text"])
def test_missing_keys_have_transformers_defaults(tmp_path, kind):
    from transformers import CONFIG_MAPPING

    if kind not in CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {kind}")
    bare = read_config(config_only(tmp_path, kind))
    (tmp_path / "config.json").write_text(json.dumps(CONFIG_MAPPING[kind]().to_dict()))
    assert bare == read_config(tmp_path)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"use_bidirectional_attention": "all"}, "both directions"),
        ({"num_kv_shared_layers": 3}, "assistant model"),
        ({"per_layer_config": {"0": {"sliding_window": 8}}}, "per_layer_config sets sliding_window"),
        ({"hidden_size_per_layer_input": 8}, "vocab_size_per_layer_input"),
        ({"hidden_activation": "mish"}, "activation 'mish'"),
        ({"layer_types": ["chunked_attention"] * 3}, "chunked_attention"),
        ({"num_global_key_value_heads": 3}, "layer 2 has 3 KV heads"),
    ],
    ids=str,
)
def test_a_gemma_4_that_cannot_run_is_refused_by_name(tmp_path, changes, reason):
    with pytest.raises(StartupError, match=reason):
        resolve_architecture(config_only(tmp_path, "gemma4_text", **GEMMA4 | changes))


def test_a_gemma_3_that_the_family_cannot_compute_takes_the_generic_path():
    text = VARIANTS["gemma3"]["text_config"] | {"hidden_activation": "gelu"}
    folder = saved_model(VARIANTS["gemma3"] | {"text_config": text})
    assert not isinstance(resolve_architecture(folder), FusedArchitecture)
    assert_same_as_transformers(folder, start(folder))


@pytest.mark.parametrize(
    ("name", "windows"), [("mistral", [40]), ("qwen2 with some sliding layers", [0, 24])]
)
def test_a_sequence_outgrows_a_pool_that_could_not_keep_all_its_blocks(name, windows):
    folder, request = variant(name), Request(random_prompt(500), 3)
    runner = start(folder, kv_blocks=24 if all(windows) else 54)
    assert [group.window for group in runner.cache_groups] == windows
    assert runner.num_blocks * 16 // len(windows) < 503 <= runner.max_model_len
    assert_logits_match(folder, generate(runner, [request]))


def test_the_generic_path_frees_its_windows_too():
    assert [group.window for group in start(generic_model("gemma2")).cache_groups] == [0, 24]
