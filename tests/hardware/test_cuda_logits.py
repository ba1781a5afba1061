"""Logits through the split with CUDA graphs, on a few layers of the presets' shapes."""

import shutil

import pytest
import torch

from kvrelay_common.model_files import resolve_model
from tests.support.split_logits import check_bfloat16_logits, check_fp8_logits
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


LAYERS_ON_GPU = 4


def random_checkpoint(preset, folder):
    from transformers import AutoConfig, AutoModelForCausalLM

    shape = resolve_model(preset, load_format="dummy")
    config = AutoConfig.from_pretrained(shape, num_hidden_layers=LAYERS_ON_GPU)
    if getattr(config, "layer_types", None):
        config.layer_types = config.layer_types[:LAYERS_ON_GPU]
    torch.manual_seed(0)
    with torch.device("cuda"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    shutil.copy(shape / "tokenizer.json", folder)
    return folder


@pytest.mark.parametrize(
    ("model", "transport"), [("llama-3.1-8b", "cuda-ipc"), ("qwen3-8b", "tcp"), ("qwen3-30b-a3b", "cuda-ipc")]
)
async def test_logits_are_within_twice_transformers_own_error(lab, tmp_path, model, transport):
    await check_bfloat16_logits(lab, random_checkpoint(model, tmp_path), "cuda:0", transport)


async def test_logits_lose_no_more_than_fp8s_rounding_loses_in_transformers(lab):
    folder = tiny_model(hidden_size=1024, intermediate_size=3584, num_attention_heads=8)
    await check_fp8_logits(lab, folder, "cuda:0")
