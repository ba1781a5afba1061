"""FP8 on the CPU: the numbers, the runner against transformers, and checkpoints."""

import pytest
import torch

from kvrelay_proto.errors import StartupError
from node_runtime.models.checkpoint import open_checkpoint
from node_runtime.models.kernels import Kernels
from node_runtime.models.quantization import fp8, packed
from node_runtime.models.quantization.fp8 import fp8_linear
from node_runtime.models.shard import MatrixPart
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.fp8_reference import (
    FP8,
    by_channel,
    compressed_tensors,
    fp8_logits,
    save_in_fp8,
    scales_of,
)
from tests.support.runner_driver import Request, generate, poison_pool, random_prompt
from tests.support.tiny_models import tiny_model

SETTINGS = EngineSettings(threads=1, kv_blocks=16, max_num_seqs=8)
DOWN = "model.layers.0.mlp.down_proj.weight"


def start(folder, **changes):
    return ModelRunner(folder, SETTINGS.replace(**changes))


def assert_matches(runner, folder, weights):
    """A last bit of float32 now and then rounds a number the other way, so a few requests may stray."""
    poison_pool(runner)
    scales = scales_of(runner.layout) if runner.layout.kv_scales else None
    errors = []
    for request in generate(runner, [Request(random_prompt(length), 3) for length in (1, 5, 9, 17, 20)], 8):
        expected = fp8_logits(folder, [*request.prompt, *request.tokens[:-1]], weights, scales)[-3:]
        errors.append(float((torch.stack(request.logits) - expected).norm() / expected.norm()))
    assert sorted(errors)[2] < 1e-4 and max(errors) < 0.2, errors


def test_every_finite_number_is_multiplied_exactly():
    numbers = torch.tensor([byte for byte in range(256) if byte % 128 != 127], dtype=torch.uint8).view(FP8)
    weight = fp8.Fp8Tensor(numbers[:, None], torch.full((254,), 0.5))
    assert torch.equal(fp8_linear(weight, None, torch.tensor([[448.0]]))[0], numbers.float() * 224)


@pytest.mark.parametrize("seed", range(3))
def test_rows_of_any_size_keep_four_bits(seed):
    random = torch.Generator().manual_seed(seed)
    rows = torch.randn(200, 50, generator=random) * 10 ** (torch.rand(200, 1, generator=random) * 45 - 15)
    rows[0] = 0
    numbers, scales = fp8.quantize(rows)
    error = (numbers.float() * scales[:, None] - rows).abs()
    assert (error <= 1.001 * torch.maximum(rows.abs() / 16, scales[:, None] / 1024)).all()
    assert (numbers.float().abs().amax(1)[1:] == 448).all()


def test_a_rank_gets_its_part_of_the_same_numbers_piece_by_piece(monkeypatch):
    checkpoint = open_checkpoint(tiny_model(), "auto", torch.device("cpu"))
    whole = fp8.quantize(checkpoint.stored(DOWN))
    monkeypatch.setattr(packed, "_CPU_PIECE_ELEMENTS", 96 * 7)
    method = fp8.Fp8Method(checkpoint, Kernels(), torch.float32, torch.device("cpu"))
    part = method.read([MatrixPart(DOWN, (64, 96), range(10, 40), range(48, 96))])
    assert torch.equal(part.values.float(), whole.values[10:40, 48:].float())
    assert torch.equal(part.scales, whole.scales[10:40])


@pytest.mark.parametrize(
    ("family", "quantization", "kv_dtype"),
    [("llama", "fp8", "auto"), ("llama", None, "fp8"), ("qwen2", "fp8", "fp8"), ("qwen3", "fp8", "fp8")],
)
def test_logits_are_those_of_transformers_with_the_same_rounding(family, quantization, kv_dtype):
    runner = start(tiny_model(family), quantization=quantization, kv_cache_dtype=kv_dtype)
    assert_matches(runner, tiny_model(family), quantization and by_channel)


def test_derived_scales_are_powers_of_two_that_use_the_range_and_never_saturate():
    runner = start(tiny_model("qwen2"), kv_cache_dtype="fp8")
    assert (scales_of(runner.layout).frexp().mantissa == 0.5).all()
    runner.region.bytes.zero_()
    generate(runner, [Request(random_prompt(250), 1)])
    peaks = runner.region.bytes.view(FP8).float().view(2, 16, 2, 2, -1).abs().amax((1, 4))
    assert peaks.min() > 32 and peaks.max() < 448


@pytest.mark.parametrize(
    ("scheme", "form"),
    [
        ({"quant_method": "fp8", "ignored_layers": ["lm_head"]}, {"per_channel": False}),
        ({"quant_method": "FP8", "weight_block_size": None}, {"per_channel": False, "suffix": "_scale_inv"}),
        (compressed_tensors(), {}),
        (compressed_tensors("tensor"), {"per_channel": False}),
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, {"ignored": ("self_attn", ".1.")}),
    ],
)
def test_a_checkpoint_loads_with_its_own_numbers_and_scales(tmp_path, scheme, form):
    meant = save_in_fp8(tiny_model("qwen2"), tmp_path, scheme, **form)
    runner = start(tmp_path)
    assert runner.layout.quantization == "fp8"
    saved = start(tiny_model("qwen2")).memory_use().weights - runner.memory_use().weights
    assert saved == 3 * sum(weight.numel() for weight in meant.values())
    assert_matches(runner, tiny_model("qwen2"), lambda name, weight: (meant.get(name, weight), name in meant))


def test_what_is_fused_with_an_ignored_projection_stays_in_fp8(tmp_path):
    meant = save_in_fp8(tiny_model(), tmp_path, compressed_tensors(), ignored=("k_proj",))
    runner = start(tmp_path, quantization="int4")
    assert_matches(runner, tiny_model(), lambda name, weight: (meant.get(name, weight), name in meant))


def test_a_checkpoint_of_weights_only_leaves_activations_alone(tmp_path):
    scheme = compressed_tensors()
    scheme["config_groups"]["group_0"]["input_activations"] = None
    meant = save_in_fp8(tiny_model(), tmp_path, scheme)
    runner = start(tmp_path)
    assert runner.layout.quantization == "fp8-weights"
    assert_matches(runner, tiny_model(), lambda name, weight: (meant[name], False))


def test_a_checkpoints_kv_scales_are_used_and_saturate(tmp_path):
    extra = {
        "model.layers.0.self_attn.k_scale": torch.tensor([0.003]),
        "model.layers.0.self_attn.v_scale": torch.tensor([0.02, 0.001]).view(2, 1, 1),
        "model.layers.1.self_attn.kv_scale": torch.tensor(0.03),
    }
    meant = save_in_fp8(tiny_model(), tmp_path, {"quant_method": "fp8"}, extra=extra)
    runner = start(tmp_path, kv_cache_dtype="fp8")
    assert scales_of(runner.layout).flatten().tolist() == pytest.approx(
        [0.003, 0.003, 0.02, 0.001] + [0.03] * 4
    )
    assert_matches(runner, tiny_model(), lambda name, weight: (meant[name], True))
    assert (runner.region.bytes.view(FP8).float() == 448).any()


@pytest.mark.parametrize(
    ("scheme", "extra", "words"),
    [
        ({"quant_method": "fp8", "weight_block_size": [128]}, {}, r"blocks of \[128\]"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, {}, "format e5m2"),
        ({"quant_method": "modelopt"}, {}, "modelopt quantisation"),
        (compressed_tensors(type="int"), {}, "weights to int8"),
        (compressed_tensors(num_bits=4), {}, "weights to float4"),
        (compressed_tensors(symmetric=False), {}, "zero points"),
        (compressed_tensors() | {"config_groups": {"W8A8": ["Linear"]}}, {}, "W8A8"),
        (compressed_tensors() | {"sparsity_config": {"format": "sparse-24-bitmask"}}, {}, "sparse-24"),
        (compressed_tensors() | {"transform_config": {"config_groups": {"u": {}}}}, {}, "transform_config"),
        ({"quant_method": "fp8"}, {f"{DOWN}_scale": torch.ones(7, 8)}, r"\[7, 8\], which does not fit"),
        ({"quant_method": "fp8"}, {f"{DOWN}_scale": None}, "lack .*down_proj.weight_scale"),
        ({"quant_method": "fp8"}, {f"{DOWN}_scale": torch.tensor(torch.nan)}, "no valid scales"),
        ({"quant_method": "fp8"}, {DOWN: torch.ones(64, 96).to(torch.float8_e5m2)}, "F8_E5M2"),
        ({"quant_method": "fp8"}, {DOWN: torch.ones(96, 64).to(FP8)}, r"calls for \[64, 96\]"),
        (None, {}, "F8_E4M3"),
    ],
)
def test_other_schemes_and_damaged_files_are_refused_by_name(tmp_path, scheme, extra, words):
    save_in_fp8(tiny_model(), tmp_path, scheme, extra=extra)
    with pytest.raises(StartupError, match=words):
        start(tmp_path)
