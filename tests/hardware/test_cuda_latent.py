"""Latent and sparse attention's kernels, and their families' logits with CUDA graphs, at published shapes."""

import json
import shutil

import pytest
import torch

from node_runtime.platforms.selection import open_device
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.hardware.test_cuda_recurrent import error_ratios
from tests.support.kernels.latent_cases import LatentCases, latent_rig
from tests.support.runner_driver import Request, generate, poison_pool, random_prompt
from tests.support.saved_models import TINY
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

_YARN = {"type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
# A dense layer, and one with experts. Few and narrow experts make the checkpoints quick to save. Every
# token takes them all, or a near tie that rounding decides otherwise would outweigh attention's error.
_LAYERS = {
    **TINY,
    "max_position_embeddings": 8192,
    "first_k_dense_replace": 1,
    "intermediate_size": 1024,
    "moe_intermediate_size": 256,
    "n_routed_experts": 8,
    "num_experts_per_tok": 8,
    "n_group": 1,
    "topk_group": 1,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
}
_GLM_HEADS = {"qk_nope_head_dim": 192, "v_head_dim": 256}
_DEEPSEEK_HEADS = {
    "qk_nope_head_dim": 128,
    "v_head_dim": 128,
    "rope_scaling": _YARN | {"mscale_all_dim": 1.0, "mscale": 1.0},
}
_INDEXER = {"index_head_dim": 128, "index_topk": 2048}


def _shape(model_type, architecture, hidden, heads, query_rank, **more):
    names = {"model_type": model_type, "architectures": [f"{architecture}ForCausalLM"]}
    sizes = {"hidden_size": hidden, "num_attention_heads": heads, "num_key_value_heads": heads}
    return _LAYERS | names | sizes | {"q_lora_rank": query_rank, **more}


SHAPES = {
    "glm-4.7-flash": _shape("glm4_moe_lite", "Glm4MoeLite", 2048, 20, 768, **_GLM_HEADS),
    "deepseek-v2-lite": _shape("deepseek_v2", "DeepseekV2", 2048, 16, None, **_DEEPSEEK_HEADS),
    "deepseek-v3": _shape("deepseek_v3", "DeepseekV3", 7168, 128, 1536, **_DEEPSEEK_HEADS),
    "deepseek-v3.2": _shape(
        "deepseek_v32",
        "DeepseekV32",
        7168,
        128,
        1536,
        **_DEEPSEEK_HEADS,
        **_INDEXER,
        index_n_heads=64,
    ),
    "glm-5.2": _shape(
        "glm_moe_dsa",
        "GlmMoeDsa",
        6144,
        64,
        2048,
        **_GLM_HEADS,
        **_INDEXER,
        index_n_heads=32,
        indexer_types=["full", "shared"],
    ),
}


class TestSmallShapes(LatentCases):
    @pytest.fixture
    def open_triton(self):
        return lambda settings: open_device(settings.replace(device="cuda:0"))


@pytest.mark.parametrize(
    ("name", "heads", "fp8", "plain"),
    [
        ("glm-4.7-flash", 20, False, False),
        ("deepseek-v3", 128, False, False),
        ("deepseek-v3", 16, True, False),
        ("deepseek-v3.2", 16, False, False),
        ("glm-5.2", 64, True, False),
        ("glm-4.7-flash", 20, False, True),  # the kernels of other cards
    ],
)
def test_the_kernels_match_plain_torch_in_bfloat16(name, heads, fp8, plain, monkeypatch):
    if plain:
        monkeypatch.setattr("node_runtime.platforms.cuda.latent_launchers.runs_gluon", lambda device: False)
    rig = latent_rig(SHAPES[name] | {"num_attention_heads": heads}, torch.bfloat16, 8, 9216, fp8)
    slots, counts = list(range(8)), [1, 1, 2, 64, 65, 700, 2040, 4000]
    more = [1, 1, 1, 3, 129, 2, 20, 4500]  # the last context takes two pieces
    ends = [count + added for count, added in zip(counts, more, strict=True)]
    errors = [
        rig.error(slots, [0] * 8, counts, graphed=False, padding=3),
        rig.error(slots, counts, more, graphed=False),
        rig.error(slots, ends, [1] * 8, padding=8),
        rig.error(slots, [end + 1 for end in ends], [1, 1, 1, 1, 200, 2, 3, 7], padding=5),
    ]
    print("errors:", [f"{error:.4f}" for error in errors])
    assert all(error < (0.06 if fp8 else 0.02) for error in errors)


@pytest.mark.parametrize("name", SHAPES)
def test_logits_are_within_twice_transformers_own_error(name, tmp_path):
    lengths = (1, 100, 2040, 2900) if "index_topk" in SHAPES[name] else (1, 15, 100, 1900)
    each, together = error_ratios(SHAPES[name], tmp_path, "cuda:0", lengths)
    print(f"error over transformers' own {each}, together {together:.2f}")
    # Past the top-k, rounding changes the last few of an indexer's choices, here and in transformers.
    assert together <= 2 and (each[:-1] if "index_topk" in SHAPES[name] else each).max() <= 2


@pytest.mark.parametrize("name", ["glm-4.7-flash", "glm-5.2"])
def test_nothing_is_compiled_or_allocated_while_serving(name, tmp_path, monkeypatch):
    import triton

    (tmp_path / "config.json").write_text(json.dumps(SHAPES[name]))
    shutil.copy(tiny_model() / "tokenizer.json", tmp_path)
    sizes = {"kv_blocks": 2048, "max_num_batched_tokens": 2048, "max_num_seqs": 8}
    runner = ModelRunner(
        tmp_path, EngineSettings(device="cuda:0", dtype="bfloat16", load_format="dummy", **sizes)
    )
    poison_pool(runner)
    compiled, held = [], runner.memory_use().held
    monkeypatch.setattr(
        triton.knobs.runtime, "jit_cache_hook", lambda **kernel: compiled.append(kernel["repr"])
    )
    for lengths, chunk in [((1,), 1), ((2, 17, 300), 129), ((8000, 3, 1500), 2048), ((8000, 40), 1200)]:
        done = generate(runner, [Request(random_prompt(length), 3) for length in lengths], chunk)
        assert all(torch.stack(request.logits).isfinite().all() for request in done)
    assert compiled == []
    assert runner.memory_use().held <= held
