"""What the floor counts for each kind of layer, against arithmetic on the configurations."""

import json

from kvrelay.tools.bench.floor import StepWork, model_with_floor
from tests.support import latent_variants, recurrent_variants
from tests.support.generic_models import config_only
from tests.support.saved_models import TINY


def work_of(folder, config):
    (folder / "config.json").write_text(json.dumps(config))
    return StepWork(model_with_floor(folder), "bfloat16")


def test_only_a_dense_fused_model_has_a_floor(tmp_path):
    assert model_with_floor(config_only(tmp_path, "gpt2")) is None
    assert model_with_floor(config_only(tmp_path, "mixtral")) is None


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
