"""Models that run transformers' own modules, on real hardware."""

import logging

import pytest
import torch

from tests.support.generic_models import GENERIC_MODELS, config_only, generic_model, save_random_model
from tests.support.transformers_checks import (
    assert_same_as_transformers,
    assert_within_twice_transformers_error,
    edited,
    start,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.mark.parametrize("kind", ["gpt2", "gemma3"])
def test_cuda_graphs_match(kind, caplog):
    assert_same_as_transformers(
        generic_model(kind), start(generic_model(kind), device="cuda", dtype="float32")
    )
    assert "without CUDA graphs" not in caplog.text


def test_cuda_bfloat16_with_gemmas_heads(tmp_path, caplog):
    folder = save_random_model(tmp_path, "gemma2", GENERIC_MODELS["gemma2"] | {"head_dim": 256})
    assert_within_twice_transformers_error(folder, start(folder, device="cuda", dtype="bfloat16"))
    assert "without CUDA graphs" not in caplog.text


def test_cuda_runs_a_model_that_cannot_be_captured(tmp_path, caplog):
    rope = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
    folder = edited(generic_model("olmo2"), tmp_path, rope_parameters=rope)
    with caplog.at_level(logging.WARNING):
        assert_same_as_transformers(folder, start(folder, device="cuda", dtype="float32"))
    assert "without CUDA graphs" in caplog.text


def test_cuda_holds_one_copy_of_the_weights_while_loading(tmp_path):
    sizes = {"hidden_size": 2304, "intermediate_size": 9216, "vocab_size": 256000, "head_dim": 256}
    folder = config_only(tmp_path, "gemma2", **GENERIC_MODELS["gemma2"] | sizes)
    memory = start(folder, device="cuda", load_format="dummy").memory_use()
    assert memory.weights <= memory.loading_peak <= 1.15 * memory.weights
