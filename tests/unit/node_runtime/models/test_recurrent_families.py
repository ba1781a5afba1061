"""The families with recurrent layers against transformers, on the CPU."""

import json
import logging
import math
import re
import shutil

import pytest
import torch
from torch.nn import functional

from kvrelay_proto.errors import StartupError
from kvrelay_proto.layout import FP8_DTYPE
from node_runtime.models.registry import read_config, resolve_architecture
from node_runtime.models.shard import Shard
from node_runtime.settings import EngineSettings
from tests.support.fp8_reference import compressed_tensors, rounded, row_scales, save_in_fp8
from tests.support.model_variants import assert_logits_match
from tests.support.recurrent_variants import VARIANTS
from tests.support.reference import greedy_tokens, next_logits, reference_model
from tests.support.runner_driver import Request, cpu_runner, generate, random_prompt
from tests.support.saved_models import saved_model, tensor_names
from tests.support.thread_ranks import cpu_ranks

ONE_OF_EACH = ["qwen3.5-moe", "nemotron 3 with latent experts and biases", "granite 4 with experts"]


def variant(name):
    return saved_model(VARIANTS[name])


def requests_of(*lengths, count=4):
    return [Request(random_prompt(length), count) for length in lengths]


def relative_error(request, expected):
    return float((request.logits[0] - expected).norm() / expected.norm())


def with_config(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_match_transformers_whole_in_chunks_and_token_by_token(name, caplog):
    folder = variant(name)
    runner = cpu_runner(folder, kv_blocks=256)
    assert not [
        record for record in caplog.records if record.levelno >= logging.WARNING and "stores" in record.msg
    ]
    assert_logits_match(folder, generate(runner, requests_of(1, 3, 150)))
    assert_logits_match(folder, generate(runner, requests_of(2, 38, 140), chunk=37))
    assert_logits_match(folder, generate(runner, requests_of(9), chunk=1))


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h"])
def test_a_prompt_may_be_cut_anywhere(name):
    runner = cpu_runner(variant(name))
    for chunk in (2, 3, 4, 5, 16, 63, 64, 65, 69):
        assert_logits_match(variant(name), generate(runner, requests_of(70, count=1), chunk))


@pytest.mark.parametrize("name", ["qwen3.5", "granite 4"])
def test_a_reused_slot_starts_from_an_empty_state(name):
    runner = cpu_runner(variant(name), max_num_seqs=2, max_num_batched_tokens=7)
    for request in generate(runner, requests_of(1, 9, 2, 12, 1)):
        assert request.tokens == greedy_tokens(variant(name), request.prompt, 4)


@pytest.mark.parametrize(
    ("name", "tp_size"),
    [("qwen3-next", 4), ("nemotron-h", 4), *((name, 2) for name in ONE_OF_EACH)],
)
def test_ranks_give_the_logits_of_transformers(name, tp_size):
    with cpu_ranks(variant(name), tp_size) as runner:
        assert_logits_match(variant(name), generate(runner, requests_of(1, 30, count=2), chunk=20))


def test_ranks_must_divide_the_recurrent_heads_too(tmp_path):
    config = read_config(with_config(tmp_path, VARIANTS["nemotron-h"] | {"mamba_num_heads": 6}))
    with pytest.raises(StartupError, match=r"4 ranks .* \[1, 2\]"):
        Shard.of(config, 0, 4)


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h", "granite 4"])
def test_sixteen_bit_logits_are_close(name):
    requests = generate(cpu_runner(variant(name), dtype="bfloat16"), requests_of(40, count=3), chunk=30)
    assert_logits_match(variant(name), requests, 0.6)


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_dummy_weights_stay_finite_and_are_the_same_on_any_ranks(name, tmp_path):
    folder = shutil.copytree(
        variant(name), tmp_path / "model", ignore=shutil.ignore_patterns("*.safetensors")
    )
    (long,) = generate(cpu_runner(folder, load_format="dummy", dtype="float16"), [Request([7] * 300, 2)])
    assert torch.stack(long.logits).isfinite().all()
    (whole,) = generate(cpu_runner(folder, load_format="dummy"), requests_of(20, count=2))
    with cpu_ranks(folder, 2, load_format="dummy") as runner:
        (shared,) = generate(runner, requests_of(20, count=2))
    assert whole.logits[0].std() > 0.1
    torch.testing.assert_close(shared.logits, whole.logits, atol=5e-4, rtol=0)


@pytest.mark.parametrize("name", [*ONE_OF_EACH, "qwen3-next"])
def test_fp8_weights_give_the_logits_of_transformers_with_the_same_rounding(name, monkeypatch):
    from transformers import AutoModelForCausalLM

    runner = cpu_runner(variant(name), quantization="fp8")
    requests = generate(runner, requests_of(1, 2, 3, 4, 5, count=1), chunk=3)
    model = AutoModelForCausalLM.from_pretrained(variant(name), experts_implementation="eager")
    kept = re.compile(r"lm_head|in_proj_(a|b|ba)\.|gate\.|router")
    exact, linear = (
        {each.data_ptr() for key, each in model.named_parameters() if kept.search(key)},
        functional.linear,
    )

    def with_rounding(states, weight, bias=None):
        if weight.data_ptr() not in exact:
            states, weight = (rounded(each, row_scales(each)) for each in (states, weight))
        return linear(states, weight, bias)

    monkeypatch.setattr(functional, "linear", with_rounding)
    with torch.inference_mode():
        errors = sorted(
            relative_error(each, model(torch.tensor([each.prompt])).logits[0, -1]) for each in requests
        )
    # A last bit of float32 now and then rounds a number the other way, so a few requests may stray.
    assert errors[2] < 1e-4, errors


@pytest.mark.parametrize("name", ["qwen3.5", "nemotron-h"])
def test_fp8_keys_and_values_stay_close_and_leave_the_states_alone(name):
    runner = cpu_runner(variant(name), kv_cache_dtype="fp8")
    assert {entry.spec.dtype for entry in runner.pool_plan.entries} == {FP8_DTYPE, "float32"}
    for request in generate(runner, requests_of(12, 30, count=1), chunk=20):
        assert 1e-3 < relative_error(request, next_logits(variant(name), request.prompt)) < 0.2


def test_a_checkpoint_in_fp8_is_the_model_that_is_quantised_as_it_loads(tmp_path):
    save_in_fp8(variant("nemotron 3"), tmp_path, compressed_tensors())
    runners = cpu_runner(tmp_path), cpu_runner(variant("nemotron 3"), quantization="fp8")
    saved, loaded = (generate(runner, requests_of(3, count=1))[0].logits for runner in runners)
    torch.testing.assert_close(saved, loaded, atol=1e-3, rtol=0)


def test_the_tiny_checkpoints_have_the_published_names():
    qwen, nemotron, granite = (tensor_names(variant(name)) for name in ONE_OF_EACH)
    assert {
        "model.language_model.layers.N.linear_attn.in_proj_qkv.weight",
        "model.visual.pos_embed.weight",
    } < qwen
    assert "model.layers.N.linear_attn.in_proj_qkvz.weight" in tensor_names(variant("qwen3-next"))
    assert {"backbone.norm_f.weight", "backbone.layers.N.mixer.experts.N.up_proj.weight"} < nemotron
    assert "model.layers.N.block_sparse_moe.router.layer.weight" in granite


@pytest.mark.parametrize("name", ONE_OF_EACH)
def test_a_checkpoint_in_the_names_and_keys_of_transformers_is_the_same_model(name, tmp_path):
    reference_model(variant(name)).save_pretrained(tmp_path, save_original_format=False)
    assert tensor_names(tmp_path) != tensor_names(variant(name))
    assert_logits_match(variant(name), generate(cpu_runner(tmp_path), requests_of(20, count=2)))


@pytest.mark.parametrize(
    "model_type", ["qwen3_5_text", "qwen3_5_moe_text", "qwen3_next", "nemotron_h", "granitemoehybrid"]
)
def test_absent_keys_take_the_defaults_of_transformers(model_type, tmp_path):
    from transformers import CONFIG_MAPPING

    if model_type not in CONFIG_MAPPING:
        pytest.skip(f"transformers has no {model_type}")
    CONFIG_MAPPING[model_type]().to_json_file(tmp_path / "config.json", use_diff=False)
    spelt_out = read_config(tmp_path)
    absent = {"model_type": model_type, "eos_token_id": spelt_out.end_token_ids}
    assert read_config(with_config(tmp_path, absent)) == spelt_out


@pytest.mark.parametrize("largest", [math.inf, 1e308, {"__float__": "Infinity"}])
def test_each_spelling_of_an_unlimited_time_step_is_the_same_model(largest, tmp_path):
    plain = read_config(with_config(tmp_path, VARIANTS["nemotron-h"]))
    assert (
        read_config(with_config(tmp_path, VARIANTS["nemotron-h"] | {"time_step_limit": [0, largest]}))
        == plain
    )


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3-next", {"layer_types": ["sliding_attention"] * 4}, "layers of type sliding_attention"),
        ("qwen3-next", {"layer_types": ["linear_attention"]}, "1 entries for 4 layers"),
        ("qwen3-next", {"linear_num_key_heads": 5}, "12 heads do not form 5 equal groups"),
        ("qwen3-next", {"linear_key_head_dim": 0}, "linear_key_head_dim is 0"),
        ("qwen3-next", {"output_gate_type": "sigmoid"}, "output_gate_type 'sigmoid'"),
        ("qwen3-next", {"quantization_config": {"quant_method": "modelopt"}}, "modelopt quantisation"),
        ("nemotron-h", {"hybrid_override_pattern": "M?"}, r"layers of type \?"),
        ("nemotron-h", {"hybrid_override_pattern": "--"}, "neither an attention layer nor a recurrent one"),
        ("nemotron-h", {"mlp_hidden_act": "gelu"}, "mlp_hidden_act 'gelu'"),
        ("nemotron-h", {"time_step_limit": [2, 1]}, "time_step_limit"),
        ("qwen3-next", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "dynamic rope"),
        ("granite 4", {"hidden_act": "gelu_pytorch_tanh"}, "hidden_act 'gelu_pytorch_tanh'"),
        ("granite 4", {"mamba_d_head": 7}, "mamba_n_heads times mamba_d_head"),
        ("granite 4", {"mamba_d_conv": 1}, "convolution has a width of 1"),
    ],
)
def test_a_configuration_that_cannot_be_run_is_refused_by_name(name, changes, message, tmp_path):
    with pytest.raises(StartupError, match=message):
        resolve_architecture(with_config(tmp_path, VARIANTS[name] | changes))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_scheme_that_only_the_file_of_modelopt_declares_is_refused_by_name(encoding, tmp_path):
    path = with_config(tmp_path, VARIANTS["nemotron 3"]) / "hf_quant_config.json"
    path.write_text(
        json.dumps({"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}), encoding
    )
    assert read_config(tmp_path).model_type == "nemotron_h"
    path.write_text(json.dumps({"quantization": {"quant_algo": "W4A8_AWQ"}}), encoding)
    with pytest.raises(StartupError, match="ModelOpt's W4A8_AWQ quantisation"):
        read_config(tmp_path)
    path.write_text("[]", encoding)
    with pytest.raises(StartupError, match=r"hf_quant_config\.json cannot be read"):
        read_config(tmp_path)


def test_a_device_refuses_by_name_what_it_has_no_kernels_for(tmp_path):
    folder = with_config(tmp_path, VARIANTS["nemotron 3"] | {"ssm_state_size": 512})
    with pytest.raises(StartupError, match="recurrent keys of over 256"):
        resolve_architecture(folder, EngineSettings(device="cuda"))


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3-next", "nemotron-h", "granite 4 with experts"])
def test_cuda_takes_the_fused_path(name, tmp_path):
    folder = with_config(tmp_path, VARIANTS[name])
    assert resolve_architecture(folder, EngineSettings(device="cuda")).config.recurrent


def test_cuda_refuses_a_state_that_is_too_wide_for_its_kernels(tmp_path):
    folder = with_config(tmp_path, VARIANTS["nemotron-h"] | {"ssm_state_size": 512})
    with pytest.raises(StartupError, match="recurrent keys of over 256 features"):
        resolve_architecture(folder, EngineSettings(device="cuda"))
