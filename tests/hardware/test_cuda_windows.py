"""Attention, norms and MLPs at published shapes, and the logits of Gemma and gpt-oss with CUDA graphs."""

import pytest
import torch

from kvrelay_common.presets import PRESETS
from node_runtime.models.base import AttentionLayer
from node_runtime.models.config import Activation
from node_runtime.models.kernels import Kernels
from node_runtime.platforms.selection import open_device
from tests.hardware.test_cuda_recurrent import error_ratios
from tests.support.kernels.triton_cases import TritonCases
from tests.support.kernels.window_cases import WindowCases
from tests.support.saved_models import TINY, saved_model
from tests.support.window_variants import VARIANTS

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

_SLIDING, _FULL = "sliding_attention", "full_attention"
_SMALL = {key: TINY[key] for key in ("vocab_size", "num_hidden_layers", "pad_token_id", "eos_token_id")}
_WINDOWED = _SMALL | {"layer_types": [_SLIDING, _FULL], "max_position_embeddings": 2048}
_GEMMA4 = PRESETS["gemma-4-26b-a4b"] | _WINDOWED
# One layer of each kind. Small vocabularies and narrow experts make the checkpoints quick to save.
SHAPES = {
    "gemma-3-27b": PRESETS["gemma-3-27b"] | _WINDOWED,
    "gemma-4-26b-a4b": _GEMMA4 | {"moe_intermediate_size": 128},
    "gemma-4-31b": _GEMMA4
    | {
        "enable_moe_block": False,
        "hidden_size": 5376,
        "intermediate_size": 21504,
        "num_attention_heads": 32,
        "num_key_value_heads": 16,
        "num_global_key_value_heads": 4,
    },
    # transformers' default sizes, with what only the small models have.
    "gemma-4 with shared KV": _WINDOWED
    | {
        "model_type": "gemma4_text",
        "architectures": ["Gemma4ForCausalLM"],
        "num_hidden_layers": 4,
        "layer_types": [_SLIDING, _FULL] * 2,
        "num_kv_shared_layers": 2,
        "use_double_wide_mlp": True,
        "vocab_size_per_layer_input": TINY["vocab_size"],
        "final_logit_softcapping": 30.0,
    },
    "gpt-oss-20b": PRESETS["gpt-oss-20b"] | _SMALL | {"intermediate_size": 320},
}
_MIXTURES = ("gemma-4-26b-a4b", "gpt-oss-20b")


class TestSmallShapes(WindowCases):
    @pytest.fixture
    def open_triton(self):
        return lambda settings: open_device(settings.replace(device="cuda:0"))

    @pytest.mark.parametrize("name", ["gpt_oss", "gemma3", "gemma4_moe"])
    def test_float32_logits_match_the_cpu_past_the_window(self, open_triton, name):
        TritonCases().compare_logits(open_triton, saved_model(VARIANTS[name]), lengths=(1, 30, 70), chunk=40)


@pytest.mark.parametrize("fp8", [False, True], ids=["bf16", "fp8"])
@pytest.mark.parametrize(
    ("query_heads", "kv_heads", "head_dim", "window", "sinks"),
    [
        pytest.param(32, 8, 128, 0, False, id="llama"),
        pytest.param(32, 16, 128, 1024, False, id="gemma 3 window"),
        pytest.param(16, 8, 256, 1024, False, id="gemma 4 window"),
        pytest.param(16, 2, 512, 0, False, id="gemma 4 full"),
        pytest.param(64, 8, 64, 128, True, id="gpt-oss window"),
        pytest.param(64, 8, 64, 0, True, id="gpt-oss full"),
        pytest.param(96, 8, 128, 0, False, id="glm-4.5"),
        pytest.param(8, 1, 128, 0, False, id="a rank of llama-70b"),
    ],
)
def test_attention_matches_float64(query_heads, kv_heads, head_dim, window, sinks, fp8):
    from tests.support.kernels.attention_rig import AttentionRig

    layer = AttentionLayer(index=0, kv_heads=kv_heads, head_dim=head_dim, window=window, rotates=False)
    layer.sinks = torch.linspace(-2, 8, query_heads, device="cuda") if sinks else None
    layer.kv_scales = torch.full((2, kv_heads), 0.5, device="cuda") if fp8 else None
    assert_close_to_float64(AttentionRig(layer, 5, 1900, query_heads, kv_heads, head_dim, torch.bfloat16))


@pytest.mark.parametrize(("block_size", "window"), [(32, 200), (128, 0)])
def test_attention_takes_larger_blocks_and_float16(monkeypatch, block_size, window):
    from tests.support.kernels import attention_rig

    monkeypatch.setattr(attention_rig, "BLOCK_SIZE", block_size)
    layer = AttentionLayer(index=0, kv_heads=4, head_dim=128, window=window, rotates=False)
    assert_close_to_float64(attention_rig.AttentionRig(layer, 5, 1900, 28, 4, 128, torch.float16))


def assert_close_to_float64(rig):
    """Whole prompts, then a mixed step, and then chunks so short that they split their contexts."""
    slots, first = [0, 1, 2, 3, 4], [1, 1300, 127, 1504, 1100]
    steps = (
        (slots, [0] * 5, first),
        (slots, first, [1, 1, 2, 333, 17]),
        ([1, 3, 2], [1301, 1837, 129], [9, 5, 3]),
    )
    for step in steps:
        ours, exact = rig.run(*step), rig.expected(*step)
        assert ((ours - exact).norm(dim=1) / exact.norm(dim=1)).max() < 0.01, step


@pytest.mark.parametrize("name", SHAPES)
def test_logits_are_within_twice_transformers_own_error(name, tmp_path):
    each, together = error_ratios(SHAPES[name], tmp_path, "cuda:0", lengths=(1, 15, 200, 1400))
    print(f"error over transformers' own {each}, together {together:.2f}")
    # Rounding sends a few tokens to another expert, here and in transformers. One prompt has too few of them.
    assert (together if name in _MIXTURES else each.max()) <= 2


@pytest.mark.parametrize(("activation", "tokens"), [("silu", 2048), ("gelu_tanh", 3001)])
def test_a_long_prompts_mlp_gives_what_short_ones_give(activation, tokens):
    from node_runtime.platforms.cuda.linear import CudaLinear
    from node_runtime.platforms.cuda.pdl import is_hopper

    weight, states = (torch.randn(rows, 4096, device="cuda").bfloat16() for rows in (2 * 14336, tokens))
    linear, activation = CudaLinear(weight / 64, None), Activation(activation)
    if not is_hopper(weight.device):
        pytest.skip("needs Hopper")
    assert linear.activates(tokens) and not linear.activates(1280)
    fused, apart = (
        linear.activated(states, activation),
        Kernels().activate(activation, linear(states).float()),
    )
    assert ((fused - apart).norm(dim=1) / apart.norm(dim=1)).max() < 0.01
