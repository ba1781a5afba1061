"""Quantised checkpoints on CUDA's kernels, against the plain forms on the CPU, and the memory of loading."""

import gc
import json

import pytest
import torch

from kvrelay_common.presets import PRESETS
from node_runtime.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from tests.support import quantized_checkpoints as saved
from tests.support.loaded_models import build_model, load_model, weight_loader
from tests.support.quantized_checkpoints import LINEARS, save_quantized
from tests.support.runner_driver import Request, cpu_runner, generate, random_prompt
from tests.support.saved_models import TINY, saved_model

pytestmark = pytest.mark.skipif(
    not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9),
    reason="needs a GPU with FP8",
)

# The second of two ranks begins inside a block of 128, in attention and in the experts.
MIXTRAL = TINY | {
    "model_type": "mixtral",
    "architectures": ["MixtralForCausalLM"],
    "num_hidden_layers": 1,
    "hidden_size": 384,
    "num_attention_heads": 6,
    "head_dim": 64,
    "intermediate_size": 384,
    "num_local_experts": 4,
    "num_experts_per_tok": 4,  # so that rounding cannot change the choice
}
ACT_ORDER = saved.gptq(128, act_order=True, symmetric=False)
CHECKPOINTS = {
    "block fp8": (
        {"quant_method": "fp8", "weight_block_size": [128, 128], "scale_fmt": "ue8m0"},
        {LINEARS: saved.block_fp8((128, 128), ue8m0=True)},
    ),
    "awq": ({"quant_method": "awq", "group_size": 32}, {LINEARS: saved.awq}),
    "act-order": (ACT_ORDER[0], {LINEARS: ACT_ORDER[1]}),
    "mixed": (
        {"quant_algo": "NVFP4"},
        {"[ko]_proj": saved.modelopt_fp8, f"{LINEARS}|lm_head": saved.modelopt_nvfp4},
    ),
}


def on_cuda():
    from node_runtime.platforms.cuda.device import TritonKernels

    return {"device": "cuda", "dtype": torch.bfloat16, "kernels": TritonKernels()}


@pytest.mark.parametrize("name", CHECKPOINTS)
def test_a_ranks_share_of_a_checkpoint_multiplies_as_on_the_cpu(name, tmp_path):
    folder, _ = save_quantized(saved_model(MIXTRAL), tmp_path, *CHECKPOINTS[name])
    ours, plain = (load_model(folder, 1, 2, **options).layers[0] for options in (on_cuda(), {}))
    pairs = [
        (own.gemm, other.gemm, own.shape[1])
        for own, other in zip(ours.walk(), plain.walk(), strict=True)
        if isinstance(own, ColumnParallelLinear | RowParallelLinear)
    ]
    pairs.append((lambda x: ours.mlp.experts(x, None), lambda x: plain.mlp.experts(x, None), 384))
    for gemm, reference, inputs in pairs:
        for tokens in (1, 70):
            states = torch.randn(tokens, inputs, generator=torch.Generator().manual_seed(0)).bfloat16()
            found, expected = gemm(states.cuda()).float().cpu(), reference(states.float())
            assert (found - expected).norm() < (
                0.08 if name in ("block fp8", "mixed") else 0.02
            ) * expected.norm()


def test_a_checkpoint_of_mixed_formats_generates_in_graphs(tmp_path):
    folder, _ = save_quantized(saved_model(MIXTRAL), tmp_path, *CHECKPOINTS["mixed"])
    sizes = {"max_num_seqs": 1, "max_num_batched_tokens": 16, "max_model_len": 64}
    (ours,) = generate(cpu_runner(folder, device="cuda:0", **sizes), [Request(random_prompt(9), 2)])
    (plain,) = generate(cpu_runner(folder, **sizes), [Request([*ours.prompt, ours.tokens[0]], 1)])
    assert (ours.logits[1] - plain.logits[0]).norm() < 0.15 * plain.logits[0].norm()


@pytest.mark.parametrize(
    ("preset", "flag", "layers"),
    [
        ("llama-3.1-8b", "int4", 32),
        ("llama-3.1-8b", "nvfp4", 32),
        ("gpt-oss-20b", "mxfp4", 8),
        ("qwen3.5-35b-a3b", "fp8-block", 4),
    ],
)
def test_loading_takes_little_more_than_the_weights(preset, flag, layers, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PRESETS[preset] | {"num_hidden_layers": layers}))
    gc.collect()
    torch.cuda.reset_peak_memory_stats()
    before, model = torch.cuda.memory_allocated(), build_model(tmp_path)
    loader = weight_loader(tmp_path, "dummy", quantization=flag, **on_cuda())
    size = model.weight_bytes(loader)
    model.load(loader, positions=1, progress=lambda phrase: None)
    peak = torch.cuda.max_memory_allocated() - before
    print(f"{preset} in {flag}: the loading peak is {peak / size:.3f} times {size / 1e9:.2f} GB")
    assert size <= peak <= 1.15 * size
