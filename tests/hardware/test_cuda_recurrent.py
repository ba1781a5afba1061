"""The recurrent layers' kernels, and their families' logits with CUDA graphs, at published shapes."""

import json
import shutil

import pytest
import torch

from node_runtime.platforms.selection import open_device
from node_runtime.settings import EngineSettings
from node_runtime.worker.model_runner import ModelRunner
from tests.support.kernels.recurrent_cases import RecurrentCases, recurrence_rig
from tests.support.runner_driver import Request, generate, poison_pool, random_prompt
from tests.support.saved_models import TINY, _random_values
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

NEW_TOKENS = 6
_QWEN = {
    **TINY,
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 256,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {
        "rope_type": "default",
        "rope_theta": 1e7,
        "partial_rotary_factor": 0.25,
        "mrope_interleaved": True,
        "mrope_section": [11, 11, 10],
    },
}
# One layer of each kind. Small vocabularies and narrow experts make the checkpoints quick to save.
SHAPES = {
    "qwen3.5-27b": {
        **_QWEN,
        "model_type": "qwen3_5_text",
        "architectures": ["Qwen3_5ForCausalLM"],
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
    "qwen3.5-35b-a3b": {
        **_QWEN,
        "model_type": "qwen3_5_moe_text",
        "architectures": ["Qwen3_5MoeForCausalLM"],
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 512,
    },
    "nemotron-h-8b": {
        **TINY,
        "model_type": "nemotron_h",
        "architectures": ["NemotronHForCausalLM"],
        "num_hidden_layers": 3,
        "hybrid_override_pattern": "M*-",
        "hidden_size": 4096,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "mamba_num_heads": 128,
        "mamba_head_dim": 64,
        "n_groups": 8,
        "ssm_state_size": 128,
    },
}


class TestSmallShapes(RecurrentCases):
    @pytest.fixture
    def open_triton(self):
        return lambda settings: open_device(settings.replace(device="cuda:0"))


@pytest.mark.parametrize(
    ("delta", "heads", "page", "planes"),
    [(True, (16, 48, 128), (4, 256), 16), (False, (8, 64, 64), (2, 128), 6)],
    ids=["qwen3.5-27b", "nemotron-3-nano"],
)
def test_the_kernels_match_plain_torch_in_bfloat16(delta, heads, page, planes):
    sizes = dict(zip(("key_heads", "value_heads", "value_dim"), heads, strict=True))
    sizes |= {"key_dim": 128, "conv_width": 4, "conv_bias": not delta}
    rig, slots = recurrence_rig(sizes, delta, torch.bfloat16, 42, page, planes), list(range(42))
    counts = [1] * 35 + [700, 2, 64, 65, 1, 3, 129]
    errors = [
        *rig.errors(slots, [0] * 42, counts, padding=3),
        *rig.errors(slots, counts, counts, repeats=True),
        *rig.errors(slots, [2 * count for count in counts], [1] * 42),
    ]
    print("errors of the outputs and the states:", [f"{error:.4f}" for error in errors])
    assert all(error < 0.05 for error in errors)


def error_ratios(config, folder, device, lengths=(1, 15, 100, 600)):
    """For each prompt and then for all: our distance from float32, over that of transformers in bf16."""
    import transformers

    if not hasattr(transformers, name := config["architectures"][0]):
        pytest.skip(f"transformers {transformers.__version__} has no {name}")
    torch.manual_seed(0)
    with torch.device(device):
        settings = getattr(transformers, name).config_class.from_dict(json.loads(json.dumps(config)))
        model = transformers.AutoModelForCausalLM.from_config(settings, dtype=torch.bfloat16).eval()
    for key, tensor in model.state_dict().items():
        tensor.copy_(_random_values(key, tensor, torch.randn_like(tensor)))
    model.save_pretrained(folder)
    (folder / "config.json").write_text(json.dumps(config))
    shutil.copy(tiny_model() / "tokenizer.json", folder)

    sizes = {"kv_blocks": 2048, "max_num_batched_tokens": 384, "max_num_seqs": 8}
    runner = ModelRunner(folder, EngineSettings(device=device, dtype="bfloat16", **sizes))
    poison_pool(runner)
    requests = [Request(random_prompt(length), NEW_TOKENS) for length in lengths]
    generate(runner, requests, chunk=300)
    ours = torch.stack([torch.stack(request.logits) for request in requests])
    assert device == "cpu" or runner._launcher._forward._graphs

    def reference(model):
        texts = (torch.tensor([[*each.prompt, *each.tokens[:-1]]], device=device) for each in requests)
        with torch.inference_mode():
            logits = [model(text, use_cache=False).logits[0, -NEW_TOKENS:] for text in texts]
        return torch.stack(logits).float().cpu()

    theirs, exact = reference(model), reference(model.float())
    ratios = (ours - exact).norm(dim=(1, 2)) / (theirs - exact).norm(dim=(1, 2))
    return ratios, float((ours - exact).norm() / (theirs - exact).norm())


@pytest.mark.parametrize("name", SHAPES)
def test_logits_are_within_twice_transformers_own_error(name, tmp_path):
    each, together = error_ratios(SHAPES[name], tmp_path, "cuda:0")
    print(f"error over transformers' own {each}, together {together:.2f}")
    # Rounding sends a few tokens to another expert, here and in transformers. One prompt has too few of them.
    assert (together if "num_experts" in SHAPES[name] else each.max()) <= 2
