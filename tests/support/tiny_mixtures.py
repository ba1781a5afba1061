"""Tiny random mixtures of experts, with each tensor named as in the published checkpoints."""

import hashlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from tests.support.tiny_models import tiny_model

_QWEN = {
    "model_type": "qwen3_moe",
    "architectures": ["Qwen3MoeForCausalLM"],
    "num_experts": 12,
    "num_experts_per_tok": 3,
    "moe_intermediate_size": 40,
}
_MIXTRAL = {
    "model_type": "mixtral",
    "architectures": ["MixtralForCausalLM"],
    "num_local_experts": 4,
    "num_experts_per_tok": 2,
}
_SOME_DENSE = {
    "decoder_sparse_step": 2,
    "mlp_only_layers": [3],
    "use_sliding_window": True,
    "sliding_window": 24,
}
# The dense family and its changes, what the mixture adds to the configuration, and the layers with experts.
MIXTURES = {
    "qwen3-moe": ("qwen3", {}, {**_QWEN, "norm_topk_prob": True}, (0, 1)),
    "qwen3-moe with dense layers": (
        "qwen3",
        {"num_hidden_layers": 4, "attention_bias": True},
        {**_QWEN, **_SOME_DENSE},
        (1,),
    ),
    "mixtral": ("mistral", {}, _MIXTRAL, (0, 1)),
}


def tiny_mixture(name="qwen3-moe"):
    """A checkpoint folder that is shared between tests: copy it before changing it."""
    family, overrides, additions, layers = MIXTURES[name]
    dense = tiny_model(family, **overrides)
    recipe = hashlib.sha256(name.encode() + Path(__file__).read_bytes()).hexdigest()[:12]
    folder = dense.with_name(f"{dense.name}-mixture-{recipe}")
    if not folder.exists():
        draft = shutil.copytree(dense, Path(tempfile.mkdtemp(dir=dense.parent)), dirs_exist_ok=True)
        config = json.loads((dense / "config.json").read_text()) | additions
        (draft / "config.json").write_text(json.dumps(config, indent=2))
        tensors = _with_experts(load_file(dense / "model.safetensors"), config, layers)
        save_file(tensors, str(draft / "model.safetensors"), metadata={"format": "pt"})
        try:
            draft.rename(folder)
        except OSError:  # another test process finished first
            shutil.rmtree(draft)
    return folder


def _with_experts(tensors, config, layers):
    random, hidden = np.random.default_rng(0), config["hidden_size"]
    if config["model_type"] == "mixtral":
        block, kinds = "block_sparse_moe", ("w1", "w3", "w2")
        count, inner = config["num_local_experts"], config["intermediate_size"]
    else:
        block, kinds = "mlp", ("gate_proj", "up_proj", "down_proj")
        count, inner = config["num_experts"], config["moe_intermediate_size"]
    for layer in layers:
        prefix = f"model.layers.{layer}"
        tensors = {name: tensor for name, tensor in tensors.items() if not name.startswith(f"{prefix}.mlp.")}
        shapes = {"gate": (count, hidden)}
        for expert in range(count):
            for kind, shape in zip(kinds, [(inner, hidden), (inner, hidden), (hidden, inner)], strict=True):
                shapes[f"experts.{expert}.{kind}"] = shape
        for name, shape in shapes.items():
            tensors[f"{prefix}.{block}.{name}.weight"] = random.normal(0, shape[1] ** -0.5, shape).astype(
                "f4"
            )
    return tensors
