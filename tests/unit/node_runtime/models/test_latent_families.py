"""DeepSeek, Kimi, GLM, MiniMax and multimodal checkpoints' text models, against transformers."""

import json
import logging
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay_proto.errors import StartupError
from node_runtime.models import torch_latent_attention
from node_runtime.models.kv_pool import StepCache
from node_runtime.models.latent_config import LatentLayer
from node_runtime.models.quantization.fp8 import quantize
from node_runtime.models.registry import read_config, resolve_architecture
from node_runtime.models.shard import Shard
from node_runtime.settings import EngineSettings
from tests.support.fp8_reference import FP8, rounded
from tests.support.latent_variants import INDEX_TOP_K, VARIANTS, latent_variant
from tests.support.loaded_models import build_model, weight_loader
from tests.support.model_variants import assert_logits_match
from tests.support.reference import reference_model
from tests.support.runner_driver import Request, cpu_runner, generate, random_prompt
from tests.support.saved_models import saved_model, tensor_names
from tests.support.thread_ranks import cpu_ranks

TEXT_ONLY = [name for name, config in VARIANTS.items() if "text_config" not in config]


def requests(*lengths, count=4):
    return [Request(random_prompt(length), count) for length in lengths]


def copied(name, folder, **changes):
    shutil.copytree(latent_variant(name), folder, dirs_exist_ok=True)
    return configured(name, folder, **changes)


def configured(name, folder, **changes):
    (folder / "config.json").write_text(json.dumps(VARIANTS[name] | changes))
    return folder


def first_logits(runner):
    done = generate(runner, [Request([token], 1) for token in range(16)])
    return torch.stack([request.logits[0] for request in done])


@pytest.mark.parametrize("name", VARIANTS)
def test_logits_are_those_of_transformers(name, caplog):
    folder = latent_variant(name)
    with caplog.at_level(logging.WARNING, "node_runtime"):
        runner = cpu_runner(folder)
    assert "has no place" not in caplog.text
    # Decoding rows share steps with prompts' chunks, and one of them passes the indexer's top-k.
    assert_logits_match(folder, generate(runner, requests(1, INDEX_TOP_K - 2, 60, 100), chunk=37))
    assert_logits_match(folder, generate(runner, requests(30)))


@pytest.mark.parametrize("expands", [False, True])
@pytest.mark.parametrize("name", ["deepseek v3", "glm-5.2"])
def test_absorbed_and_expanded_heads_agree_in_pieces_of_any_size(name, expands, monkeypatch):
    monkeypatch.setattr(
        torch_latent_attention, "expands_heads", lambda _, queries, __: expands and queries > 1
    )
    for constant, value in {"_PIECE_NUMBERS": 6000, "_TILE_QUERIES": 7, "_GROUP_POSITIONS": 150}.items():
        monkeypatch.setattr(torch_latent_attention, constant, value)
    folder = latent_variant(name)
    assert_logits_match(folder, generate(cpu_runner(folder), requests(15, 27, 66, 70, 71), chunk=40))


def test_long_prefills_expand_the_heads_and_short_or_sparse_ones_absorb(tmp_path):
    def expands(model_type, queries, length):
        (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))
        return torch_latent_attention.expands_heads(read_config(tmp_path), queries, length)

    assert expands("deepseek_v3", 512, 512) and expands("deepseek_v3", 512, 100_000)
    assert not expands("deepseek_v3", 1, 1) and not expands("deepseek_v3", 64, 4096)
    assert expands("deepseek_v32", 512, 2048) and not expands("deepseek_v32", 512, 100_000)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("deepseek v3.2", {"index_topk": INDEX_TOP_K + 1}),
        ("glm-5.2", {"indexer_types": ["full", "shared", "shared", "shared"]}),
    ],
)
def test_the_indexers_choice_shows_only_past_its_top_k(name, changes, tmp_path):
    runner = cpu_runner(copied(name, tmp_path, **changes))
    assert_logits_match(latent_variant(name), generate(runner, requests(INDEX_TOP_K, count=1)))
    with pytest.raises(AssertionError, match="not close"):
        assert_logits_match(latent_variant(name), generate(runner, requests(60, count=1)), tolerance=0.01)


def test_the_cache_holds_a_latent_a_layer_and_keys_only_where_there_is_an_indexer():
    specs = [
        layer.cache_specs("float32")[0] for layer in build_model(latent_variant("glm-5.2"), 1, 4).cache_layers
    ]
    assert [spec.dim for spec in specs] == [32 + 8, 16, 32 + 8] * 2


@pytest.mark.parametrize(
    "spelling",
    [
        {"index_topk_pattern": "FFSSF"},
        {"index_topk_freq": 3},
        {"index_topk_freq": 2, "index_skip_topk_offset": 3},
    ],
)
def test_reused_choices_are_read_as_transformers_reads_them(spelling, tmp_path):
    transformers = pytest.importorskip("transformers.models.glm_moe_dsa")
    written = {"model_type": "glm_moe_dsa", "num_hidden_layers": 5, **spelling}
    (tmp_path / "config.json").write_text(json.dumps(written))
    kinds = transformers.GlmMoeDsaConfig.from_pretrained(tmp_path).indexer_types
    assert read_config(tmp_path).indexer.layers == tuple(n for n, kind in enumerate(kinds) if kind == "full")


@pytest.mark.parametrize(
    ("name", "published"),
    [
        ("deepseek v3.2", "model.layers.N.mlp.experts.N.gate_proj.weight"),
        ("glm-4.7-flash", "model.layers.N.mlp.gate.e_score_correction_bias"),
        ("minimax m2", "model.layers.N.block_sparse_moe.experts.N.w1.weight"),
        ("minimax m2", "model.layers.N.block_sparse_moe.e_score_correction_bias"),
        ("kimi k2.5", "language_model.model.layers.N.self_attn.kv_b_proj.weight"),
        ("qwen3-vl-moe", "model.language_model.layers.N.mlp.experts.gate_up_proj"),
        ("mistral small 3", "language_model.lm_head.weight"),
    ],
)
def test_the_tiny_checkpoints_have_the_published_names(name, published):
    assert published in tensor_names(latent_variant(name))


@pytest.mark.parametrize("name", ["glm-4.7-flash", "minimax m2", "qwen3-vl-moe", "mistral small 3"])
def test_transformers_own_names_and_stacks_load_too(name):
    folder = saved_model(VARIANTS[name], save_original_format=False)
    assert torch.equal(first_logits(cpu_runner(folder)), first_logits(cpu_runner(latent_variant(name))))


def test_kimi_loads_as_transformers_saves_it():
    folders = saved_model(VARIANTS["kimi k2.5"]), latent_variant("kimi k2.5")
    assert torch.equal(*(first_logits(cpu_runner(folder)) for folder in folders))


@pytest.mark.parametrize("options", [{}, {"quantization": "fp8"}], ids=str)
def test_qwen3_vls_stacked_experts_may_lie_either_way_round(tmp_path, options):
    source = latent_variant("qwen3-vl-moe")
    tensors = load_file(source / "model.safetensors")
    turned = {name: tensor.mT.contiguous() for name, tensor in tensors.items() if ".experts." in name}
    save_file(tensors | turned, copied("qwen3-vl-moe", tmp_path) / "model.safetensors")
    assert turned
    assert torch.equal(*(first_logits(cpu_runner(folder, **options)) for folder in (source, tmp_path)))


def test_kimi_k2_is_deepseek_v3_and_its_prediction_layer_is_left_out_silently(tmp_path, caplog):
    folder = copied("deepseek v3", tmp_path, model_type="kimi_k2", auto_map={}, num_nextn_predict_layers=1)
    extra = {f"model.layers.{layer}.eh_proj.weight": torch.ones(2, 2) for layer in (2, 3)}
    save_file(
        load_file(latent_variant("deepseek v3") / "model.safetensors") | extra, folder / "model.safetensors"
    )
    assert_logits_match(latent_variant("deepseek v3"), generate(cpu_runner(folder), requests(9)))
    assert "layers.3.eh_proj" in caplog.text and "layers.2.eh_proj" not in caplog.text


@pytest.mark.parametrize("name", TEXT_ONLY)
def test_the_weights_are_counted(name):
    folder = latent_variant(name)
    matrices = sum(tensor.nbytes for tensor in reference_model(folder).parameters() if tensor.ndim > 1)
    assert build_model(folder).weight_bytes(weight_loader(folder)) == matrices


@pytest.mark.parametrize("name", ["deepseek v2 lite", "glm-5.2", "glm-4.5", "minimax m2", "qwen3-vl-moe"])
@pytest.mark.parametrize("options", [{"quantization": "fp8"}, {"dtype": "bfloat16"}], ids=["fp8", "bfloat16"])
def test_dummy_weights_give_close_logits_in_fewer_bits(name, options, tmp_path):
    folder = configured(name, tmp_path)
    runners = cpu_runner(folder, load_format="dummy"), cpu_runner(folder, load_format="dummy", **options)
    exact, rounded = (
        torch.stack([request.logits[0] for request in generate(runner, requests(*range(1, 45, 4), count=2))])
        for runner in runners
    )
    assert 0 < ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.3
    assert runners[1].memory_use().weights < runners[0].memory_use().weights * 0.6


def test_an_fp8_checkpoint_equals_quantising_while_loading(tmp_path):
    source = latent_variant("deepseek v3.2")
    folder = copied("deepseek v3.2", tmp_path, quantization_config={"quant_method": "fp8"})
    tensors = load_file(source / "model.safetensors")
    for name, tensor in list(tensors.items()):
        if tensor.ndim == 2 and ".layers." in name and name.split(".")[-2] not in ("gate", "weights_proj"):
            tensors[name], tensors[f"{name}_scale"] = quantize(tensor)
    save_file(tensors, folder / "model.safetensors")
    # kv_b_proj is widened again, so the other copy gets it with the same rounding.
    widened = load_file(source / "model.safetensors")
    for name in [name for name in widened if "kv_b_proj" in name]:
        widened[name] = tensors[name].float() * tensors[f"{name}_scale"][:, None]
    save_file(widened, copied("deepseek v3.2", tmp_path / "widened") / "model.safetensors")
    runners = cpu_runner(folder), cpu_runner(tmp_path / "widened", quantization="fp8")
    saved, quantised = (torch.stack(generate(runner, requests(40))[0].logits) for runner in runners)
    assert torch.equal(saved, quantised)


def test_glm_4_5_takes_fp8_kv():
    runners = (cpu_runner(latent_variant("glm-4.5"), kv_cache_dtype=each) for each in ("auto", "fp8"))
    exact, rounded = (
        torch.stack([request.logits[0] for request in generate(runner, requests(*range(2, 40, 4), count=1))])
        for runner in runners
    )
    assert 0 < ((rounded - exact).norm(dim=1) / exact.norm(dim=1)).median() < 0.15


@pytest.mark.parametrize("name", ["deepseek v2", "glm-5.2"])
def test_an_fp8_latent_cache_only_rounds_what_is_written(name, monkeypatch):
    def logits(runner):
        done = generate(runner, requests(3, 40, 70), chunk=37)
        return torch.stack([request.logits[0] for request in done])

    plain, runner = (cpu_runner(latent_variant(name), kv_cache_dtype=each) for each in ("auto", "fp8"))
    exact, ours, write = logits(plain), logits(runner), StepCache.write

    def write_rounded(cache, layer, vectors):
        if isinstance(layer, LatentLayer):
            assert runner.pool.pages(layer.index).dtype == FP8
            key, latent = runner.model.cache_layers[layer.index].kv_scales
            scales = torch.cat((latent.expand(32), key.expand(8)))
            assert 16 < (vectors / scales).abs().max() < 448
            vectors = rounded(vectors, scales)
        write(cache, layer, vectors)

    monkeypatch.setattr(StepCache, "write", write_rounded)
    torch.testing.assert_close(ours, logits(plain))
    assert not torch.allclose(ours, exact, atol=1e-3)


def test_fp8_kv_is_refused_by_name():
    with pytest.raises(StartupError, match=r"--kv-cache-dtype fp8 .* minimax_m2"):
        cpu_runner(latent_variant("minimax m2"), kv_cache_dtype="fp8")


@pytest.mark.parametrize(
    ("name", "tp_size"),
    [
        ("deepseek v2 lite", 4),
        ("deepseek v2", 2),
        ("glm-5.2", 2),
        ("glm-4.5", 2),
        ("minimax m2", 2),
        ("minimax m2", 4),  # more ranks than KV heads
        ("qwen3-vl-moe", 2),
    ],
)
def test_ranks_give_the_same_logits(name, tp_size):
    with cpu_ranks(latent_variant(name), tp_size) as runner:
        assert_logits_match(latent_variant(name), generate(runner, requests(1, 60, count=2), chunk=50))


def test_cuda_refuses_only_sizes_beyond_its_kernels(tmp_path):
    on_cuda = EngineSettings(device="cuda:1")
    assert resolve_architecture(configured("glm-5.2", tmp_path), on_cuda).config.indexer
    with pytest.raises(StartupError, match=r"--device cuda .* a latent of over 512 features"):
        resolve_architecture(configured("glm-5.2", tmp_path, kv_lora_rank=1024), on_cuda)


def test_the_tp_size_must_divide_the_heads_and_the_experts(tmp_path):
    with pytest.raises(StartupError, match=r"\[1, 2\]"):
        Shard.of(read_config(configured("deepseek v3", tmp_path, moe_intermediate_size=34)), 0, 4)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("deepseek v2", {"norm_topk_prob": True}, "norm_topk_prob is true, but only false"),
        ("deepseek v2", {"topk_method": "noaux_tc"}, "topk_method 'noaux_tc'"),
        ("deepseek v3", {"scoring_func": "softmax"}, 'scoring_func is "softmax"'),
        ("deepseek v3", {"moe_layer_freq": 2}, "moe_layer_freq is 2"),
        ("deepseek v3", {"hidden_act": "gelu"}, 'hidden_act is "gelu"'),
        ("deepseek v3", {"n_group": 3}, "n_group is 3"),
        ("deepseek v3", {"topk_group": 1}, "topk_group is 1 of 4, for a choice of 3"),
        ("deepseek v3", {"kv_lora_rank": 0}, "kv_lora_rank is 0"),
        ("deepseek v3", {"rope_scaling": {"type": "dynamic", "factor": 2}}, "dynamic rope"),
        ("deepseek v3.2", {"q_lora_rank": None}, "q_lora_rank is None"),
        ("deepseek v3.2", {"index_head_dim": 4}, "index_head_dim is 4"),
        (
            "deepseek v3.2",
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [8, 0]}},
            "block",
        ),
        ("glm-5.2", {"indexer_types": ["shared", "full", "full", "full"]}, "first layer has no indexer"),
        ("glm-5.2", {"indexer_types": ["full"]}, "indexer_types has 1 entries for 4 layers"),
        ("glm-5.2", {"mlp_layer_types": ["dense", "hash"] * 2}, "mlp_layer_types has 'hash'"),
        ("glm-4.5", {"partial_rotary_factor": 0.3}, "partial_rotary_factor leaves rope 7"),
        ("minimax m2", {"qk_norm_type": "per_head"}, "qk_norm_type"),
        ("kimi k2.5", {"quantization_config": {"quant_method": "modelopt"}}, "modelopt quantisation"),
        ("qwen3-vl", {"text_config": {"head_dim": 7}}, "head_dim is odd"),
    ],
)
def test_a_wrong_configuration_is_refused_by_name(tmp_path, name, changes, words):
    with pytest.raises(StartupError, match=words):
        read_config(configured(name, tmp_path, **changes))
