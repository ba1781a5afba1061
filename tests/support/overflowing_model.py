"""A tiny model in which one token overflows, as outlier tokens of real models do in float16."""

import shutil

from safetensors.numpy import load_file, save_file

from tests.support.tiny_models import tiny_model

OUTLIER = 300


def overflowing_model(folder, dtype="float32", family="llama", **config):
    """Only OUTLIER has feature 0, which the first layer's MLP squares beyond the range of `dtype`."""
    shutil.copytree(tiny_model(family, **config), folder)
    tensors = load_file(folder / "model.safetensors")
    embeddings, layer = tensors["model.embed_tokens.weight"], "model.layers.0"
    embeddings[:, 0] = 0
    embeddings[OUTLIER, 0] = 100
    tensors[f"{layer}.self_attn.o_proj.weight"][0] = 0
    for name in ("gate_proj", "up_proj"):
        tensors[f"{layer}.mlp.{name}.weight"][0] = 0
        tensors[f"{layer}.mlp.{name}.weight"][0, 0] = 400 if dtype == "float16" else 1e20
    tensors["lm_head.weight"][OUTLIER] = 0  # so that it is drawn only with a bias
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder
