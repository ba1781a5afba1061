"""What the floor counts for each kind of layer, against arithmetic on the configurations."""

import json

import pytest

from kvrelay.tools.bench import floor
from kvrelay.tools.bench.engine import Floor
from kvrelay_common.presets import PRESETS
from tests.support import latent_variants, recurrent_variants
from tests.support.generic_models import config_only
from tests.support.saved_models import TINY


def work_of(folder, config, **options):
    (folder / "config.json").write_text(json.dumps(config))
    return floor.work_of(folder, "bfloat16", **options)


def test_a_generic_model_has_no_floor(tmp_path):
    assert floor.work_of(config_only(tmp_path, "gpt2"), "bfloat16") is None


@pytest.mark.parametrize(
    ("preset", "total", "active"),
    [
        ("qwen3.5-35b-a3b", 34.2, 2.9),
        ("glm-4.7-flash", 29.6, 3.6),
        ("gemma-4-26b-a4b", 25.2, 3.8),
        ("gpt-oss-20b", 20.3, 3.6),
        ("nemotron-3-nano", 31.2, 3.2),
    ],
)
def test_a_token_reads_its_own_experts_and_all_other_weights(tmp_path, preset, total, active):
    """In billions of parameters, without the embeddings unless the head is tied to them."""
    work = work_of(tmp_path, PRESETS[preset])
    one, many = (work.floor(sequences, 1, 1, 2e9) for sequences in (1, 1000))
    read = [(each.weight_bytes + each.most_experts * each.expert_bytes) / 2e9 for each in (many, one)]
    assert read == pytest.approx([total, active], abs=0.06)
    assert work.expert_flops == work.expert_bytes


def test_fp8_halves_the_experts_and_the_cache(tmp_path):
    config = TINY | {"model_type": "mixtral"}
    plain, fp8 = work_of(tmp_path, config), work_of(tmp_path, config, quantization="fp8", fp8_kv=True)
    assert plain.expert_bytes == 2 * 3 * 96 * 64 * 2
    assert 0.5 <= fp8.expert_bytes / plain.expert_bytes < 0.55  # with their scales
    assert plain.cache_bytes(100, 1) == 2 * fp8.cache_bytes(100, 1)


def test_experts_take_the_longer_of_their_bytes_and_their_arithmetic():
    parts = Floor(10, 100, 30, 20, 8, attention_seconds=1, gemm_seconds=12, expert_gemm_seconds=5)
    assert (parts.seconds(2), parts.seconds(8), parts.copy_seconds(2)) == (
        12 + 5 + 3 + 1,
        12 + 16 + 3 + 1,
        17,
    )


def test_full_attention_reads_everything_and_a_window_its_own_tokens(tmp_path):
    full = work_of(tmp_path, TINY | {"model_type": "llama"})
    assert full.gemm_shapes == [(128, 64), (64, 64), (192, 64), (64, 96)] * 2
    assert (full.cache_bytes(100, 1), full.cache_bytes(0, 100)) == (2 * 100 * 128, 0)
    assert (full.attention_flops(100), full.attention_flops(1)) == (2 * 2 * 100**2 * 64, 0)

    windowed = work_of(tmp_path, TINY | {"model_type": "mistral", "sliding_window": 30})
    assert (windowed.cache_bytes(100, 1), windowed.cache_bytes(20, 1)) == (2 * 30 * 128, 2 * 20 * 128)
    assert windowed.attention_flops(100) == 2 * 2 * (100**2 - 70**2) * 64


def test_a_state_is_read_and_written(tmp_path):
    work = work_of(tmp_path, recurrent_variants.VARIANTS["qwen3.5"])
    states = 3 * (160 * 3 * 2 + 12 * 8 * 16 * 4)
    assert (work.cache_bytes(100, 1), work.cache_bytes(0, 100)) == (100 * 256 + 2 * states, states)
    assert {(160 + 96, 64), (24, 64), (64, 96), (2 * 128 + 128, 64)} <= set(work.gemm_shapes)


def test_sparse_attention_reads_the_chosen_latents_and_all_the_indexers_keys(tmp_path):
    (config, *_) = (
        each for each in latent_variants.VARIANTS.values() if each["model_type"] == "deepseek_v32"
    )
    work = work_of(tmp_path, config | {"num_hidden_layers": 2, "first_k_dense_replace": 2})
    assert work.cache_bytes(100, 1) == 2 * 2 * (latent_variants.INDEX_TOP_K * (32 + 8) + 100 * 16)
    assert (4 * (12 + 20), 32) in work.gemm_shapes
