"""Checkpoints in each published spelling, against plain ones with the weights that they stand for."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay_proto.errors import StartupError
from node_runtime.models.registry import resolve_architecture
from tests.support import latent_variants, recurrent_variants, window_variants
from tests.support import quantized_checkpoints as saved
from tests.support.loaded_models import build_model, load_model, weight_loader
from tests.support.model_variants import assert_logits_match
from tests.support.quantized_checkpoints import LINEARS, by_compressed_tensors, save_quantized
from tests.support.runner_driver import Request, cpu_runner, generate, random_prompt
from tests.support.saved_models import saved_model
from tests.support.thread_ranks import cpu_ranks
from tests.support.tiny_mixtures import tiny_mixture
from tests.support.tiny_models import tiny_model

FAMILIES = latent_variants.VARIANTS | recurrent_variants.VARIANTS | window_variants.VARIANTS
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "GEMM"}
NVFP4 = {"quantization": {"quant_algo": "NVFP4", "kv_cache_quant_algo": "FP8", "group_size": 16}}
DOWN = "model.layers.0.mlp.down_proj"


def logits(runner):
    return torch.stack(generate(runner, [Request(random_prompt(9), 2)])[0].logits)


def assert_stands_for(packed, plain, caplog, tp_size=2, tolerance=1e-4):
    with cpu_ranks(packed, tp_size, dtype="float32", max_num_seqs=1, max_model_len=64) as runner:
        found, expected = logits(runner), logits(cpu_runner(plain, max_num_seqs=1, max_model_len=64))
    assert (found - expected).norm() < tolerance * expected.norm()
    assert "has no place" not in caplog.text
    return runner


def weights_only(config):
    config["config_groups"]["group_0"]["input_activations"] = None
    return config


@pytest.mark.parametrize(
    ("preset", "changes", "name", "tolerance"),
    [
        ("W4A16", {"group_size": 32}, "int4", 1e-4),
        ("W4A16_ASYM", {"group_size": 32}, "int4", 1e-4),
        ("W4A16_ASYM", {"group_size": None, "strategy": "channel"}, "int4", 1e-4),
        ("MXFP4A16", {}, "mxfp4", 1e-4),
        ("NVFP4", {}, "nvfp4", 0.02),  # the library dequantises it to bfloat16
        ("FP8_BLOCK", {"block_structure": [48, 64]}, "fp8-weights", 1e-4),
    ],
)
def test_what_compressed_tensors_writes_has_its_weights(preset, changes, name, tolerance, tmp_path, caplog):
    _, config, encode = by_compressed_tensors(preset, **changes)
    config = weights_only(config) if preset == "FP8_BLOCK" else config
    folders = save_quantized(tiny_model("qwen2"), tmp_path, config, {LINEARS: encode})
    assert assert_stands_for(*folders, caplog, tolerance=tolerance).layout.quantization == name


@pytest.mark.parametrize(
    ("preset", "changes"), [("FP8", {}), ("FP8_DYNAMIC", {}), ("FP8_BLOCK", {"block_structure": [48, 32]})]
)
def test_activations_are_rounded_as_compressed_tensors_rounds_them(preset, changes, tmp_path):
    scheme, config, encode = by_compressed_tensors(preset, **changes)
    from compressed_tensors.quantization import fake_quantize
    from compressed_tensors.quantization.utils import compute_dynamic_scales_and_zp

    packed, plain = save_quantized(tiny_model(), tmp_path, config, {LINEARS: encode})
    states = torch.randn(
        1, 5, 96, generator=torch.Generator().manual_seed(0)
    )  # a static scale saturates some
    numbers = scheme.input_activations.model_copy(update={"group_size": 32} if changes else {})
    scale, zero = (
        compute_dynamic_scales_and_zp(states, numbers, None)
        if numbers.dynamic
        else (torch.tensor(1 / 256), None)
    )
    weight = load_file(plain / "model.safetensors")[f"{DOWN}.weight"]
    expected = fake_quantize(states, scale, zero, numbers)[0] @ weight.T
    torch.testing.assert_close(load_model(packed).layers[0].mlp.down_proj.gemm(states[0]), expected)


@pytest.mark.parametrize(
    ("config", "encode"),
    [
        (AWQ, saved.awq),
        saved.gptq(32),
        saved.gptq(-1, symmetric=False, version=2),
        saved.gptq(64, act_order=True, symmetric=False),
    ],
    ids=["awq", "gptq", "gptq v2 by channel", "act-order"],
)
@pytest.mark.parametrize("source", [tiny_model, lambda: tiny_mixture("mixtral")], ids=["dense", "experts"])
def test_awq_and_gptq_have_their_weights_on_any_rank(config, encode, source, tmp_path, caplog):
    folders = save_quantized(source(), tmp_path, config, {f"{LINEARS}|lm_head": encode})
    runner = assert_stands_for(*folders, caplog)
    assert runner.memory_use().weights < cpu_runner(folders[1]).memory_use().weights / 4


def test_gpt_oss_in_mxfp4_gives_the_logits_of_transformers_on_the_same_files(tmp_path):
    source = saved_model(FAMILIES["gpt_oss"])
    config = {
        "quant_method": "mxfp4",
        "modules_to_not_convert": ["model.layers.*.self_attn"],
        "dequantize": True,
    }
    packed, _ = save_quantized(source, tmp_path, config, {r"experts\.\w+_proj$": saved.gpt_oss_mxfp4})
    with cpu_ranks(packed, 2, max_num_seqs=1) as runner:  # which cannot halve 96 inputs in groups of 32
        assert_logits_match(packed, generate(runner, [Request(random_prompt(9), 2)]))


@pytest.mark.parametrize(
    "family",
    [
        *("deepseek v3.2", "kimi k2.5", "minimax m2", "qwen3-vl-moe", "qwen3.5-moe", "qwen3-next"),
        *("nemotron 3 with latent experts and biases", "granite 4 with experts", "gemma4_moe", "gpt_oss"),
    ],
)
def test_every_family_reads_partial_blocks_on_two_ranks(family, tmp_path, caplog):
    group = {"weights": {"type": "float", "strategy": "block", "block_structure": [16, 16]}}
    config = {"quant_method": "compressed-tensors", "config_groups": {"all": group}}
    encoders = {"conv1d": None, LINEARS: saved.block_fp8((16, 16), ue8m0=family == "deepseek v3.2")}
    folders = save_quantized(saved_model(FAMILIES[family]), tmp_path, config, encoders)
    assert_stands_for(*folders, caplog)


def test_modelopt_may_mix_formats_even_in_one_gemm_and_only_say_so_in_its_own_file(tmp_path, caplog):
    def weights_in_fp8(weight):
        tensors, meant = saved.modelopt_fp8(weight)
        del tensors["input_scale"]
        return tensors, meant

    encoders = {
        r"k_proj|experts\.1\.w3": weights_in_fp8,
        "v_proj": None,
        f"{LINEARS}|lm_head": saved.modelopt_nvfp4,
    }
    source = tiny_mixture("mixtral")
    packed, plain = save_quantized(source, tmp_path, NVFP4, encoders, "hf_quant_config.json")
    assert_stands_for(packed, plain, caplog)
    formats = [scheme.format for scheme, _ in load_model(packed).layers[0].attention.qkv_proj.kind()[0]]
    assert formats == ["nvfp4", "fp8-weights", "unquantized"]


def test_experts_that_llmcompressor_has_renamed_are_found(tmp_path, caplog):
    packed, plain = save_quantized(tiny_mixture("mixtral"), tmp_path, AWQ, {LINEARS: saved.awq})
    tensors = load_file(packed / "model.safetensors")
    for old, new in {".w1.": ".gate_proj.", ".w3.": ".up_proj.", ".w2.": ".down_proj."}.items():
        tensors = {name.replace(old, new): tensor.clone() for name, tensor in tensors.items()}
    save_file(tensors, packed / "model.safetensors")
    assert_stands_for(packed, plain, caplog)


def declaring(folder, config, source=None):
    written = json.loads(
        ((source or tiny_mixture("qwen3-moe with dense layers")) / "config.json").read_text()
    )
    (folder / "config.json").write_text(
        json.dumps(written | {"moe_intermediate_size": 32, "quantization_config": config})
    )
    return folder


INT4_GROUP = {"weights": {"type": "int", "num_bits": 4, "group_size": 32}}
FP8_GROUP = {"weights": {"type": "float"}, "input_activations": {"type": "float", "dynamic": True}}


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        (
            {
                "quant_method": "fp8",
                "fmt": "float8_e4m3fn",
                "weight_block_size": [128, 128],
                "modules_to_not_convert": ["gate", "layers.1.self_attn"],
            },
            "fp8-block fp8-block - fp8-block -",
        ),
        (
            {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]},
            "- mxfp4 - mxfp4 -",
        ),
        (AWQ | {"modules_to_not_convert": ["model.language_model.layers.0."]}, "- - int4 int4 -"),
        (saved.gptq(32)[0] | {"lm_head": True, "dynamic": {"-:.*attn.*": {}}}, "- int4 - int4 int4"),
        ({"quant_algo": "FP8", "ignore": ["language_model.model.layers.1*"]}, "fp8-static fp8-static - - -"),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {
                    "model.layers.0.self_attn.o_proj": {"quant_algo": "FP8"},
                    "model.layers.1.mlp.experts": {"quant_algo": "W4A16_NVFP4"},
                    "lm_head": {"quant_algo": "NVFP4"},
                },
            },
            "fp8-static - - nvfp4 nvfp4",
        ),
        (
            {
                "quant_method": "compressed-tensors",
                "ignore": ["lm_head", r"re:.*mlp\.(gate|up|gate_up|down)_proj.*"],
                "config_groups": {
                    "rest": FP8_GROUP | {"targets": ["Linear"]},
                    "experts": INT4_GROUP | {"targets": [r"re:.*experts\.\d+\.(gate|up|down)_proj$"]},
                },
            },
            "fp8 - fp8 int4 -",
        ),
    ],
)
def test_dummy_weights_follow_the_patterns_of_the_configuration(config, expected, tmp_path):
    folder = declaring(tmp_path, config)
    model, loader = build_model(folder), weight_loader(folder, "dummy")
    first, second = model.layers[:2]
    expert = second.mlp.find_parts(loader.checkpoint)[1][0]
    gemms = [
        first.attention.o_proj.parts,
        first.mlp.gate_up_proj.parts,
        second.attention.o_proj.parts,
        expert,
        [model.head._part],
    ]
    assert " ".join(loader.method_for(parts).name for parts in gemms).replace("unquantized", "-") == expected
    assert logits(cpu_runner(folder, load_format="dummy", max_num_seqs=1, max_model_len=64)).isfinite().all()


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (AWQ | {"version": "gemv"}, "AWQ in the layout gemv"),
        (AWQ | {"group_size": "many"}, "config.json cannot be read"),
        (saved.gptq(32)[0] | {"bits": 8}, "GPTQ in 8 bits"),
        (saved.gptq(32)[0] | {"dynamic": {"+:.*down.*": {"bits": 3}}}, "GPTQ in 3 bits"),
        (saved.gptq(32)[0] | {"checkpoint_format": "marlin"}, "GPTQ in the layout marlin"),
        (
            {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": "W4A8_AWQ"}}},
            "W4A8_AWQ",
        ),
        ({"quant_algo": "NVFP4", "group_size": 32}, "NVFP4 in groups of 32"),
        ({"quant_method": "compressed-tensors", "ignore": ["re:("]}, "no regular expression"),
        ({"quant_method": "bitsandbytes"}, "bitsandbytes quantisation is not supported"),
    ],
)
def test_what_cannot_run_is_refused_from_the_configuration_alone(config, words, tmp_path):
    with pytest.raises(StartupError, match=words):
        resolve_architecture(declaring(tmp_path, config))


@pytest.mark.parametrize(
    ("word", "change", "words"),
    [
        ("scales", lambda each: None, "lack .*down_proj.scales"),
        ("scales", lambda each: each / 0, "holds no valid scales"),
        ("qweight", lambda each: each[:-1], r"does not fit: config.json calls for \[64, 96\]"),
        ("qzeros", lambda each: each[:1], "does not fit"),
        ("g_idx", lambda each: each * 0, "does not fit"),
    ],
)
def test_a_damaged_tensor_is_named(word, change, words, tmp_path):
    config, encode = saved.gptq(32, symmetric=False)
    packed, _ = save_quantized(tiny_model(), tmp_path, config, {LINEARS: encode})
    tensors = {name: each.clone() for name, each in load_file(packed / "model.safetensors").items()}
    if (changed := change(tensors.pop(f"{DOWN}.{word}"))) is not None:
        tensors[f"{DOWN}.{word}"] = changed
    save_file(tensors, packed / "model.safetensors")
    with pytest.raises(StartupError, match=words):
        load_model(packed)


@pytest.mark.parametrize(
    ("numbers", "stored"),
    [(torch.bfloat16, torch.bfloat16), (torch.float16, torch.float32), (torch.float32, torch.float32)],
)
def test_a_cpu_keeps_tied_embeddings_in_16_bits_if_that_is_exact(numbers, stored, tmp_path, monkeypatch):
    for size in ("_CHECKED_ELEMENTS", "_WIDENED_ELEMENTS"):
        monkeypatch.setattr(f"node_runtime.models.quantization.unquantized.{size}", 200 * 64)
    folder = shutil.copytree(tiny_model(tie_word_embeddings=True), tmp_path / "model")
    tensors, name = load_file(folder / "model.safetensors"), "model.embed_tokens.weight"
    table = tensors[name].to(numbers).to(stored)
    table[:300] = table[:300].bfloat16()  # only a later piece tells
    save_file(tensors | {name: table}, folder / "model.safetensors")
    runner = cpu_runner(folder, max_num_seqs=1)
    assert runner.model.embed_tokens.weight.dtype == numbers
    assert_logits_match(folder, generate(runner, [Request(random_prompt(9), 2)]))
