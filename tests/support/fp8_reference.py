"""transformers with FP8's rounding put in, and FP8 checkpoints as the common quantisers write them."""

import json
import shutil

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.support.reference import reference_model

FP8 = torch.float8_e4m3fn


def rounded(tensor, scales):
    return (tensor / scales).clamp(-448, 448).to(FP8).float() * scales


def row_scales(tensor):
    return tensor.abs().amax(-1, keepdim=True) / 448


def scales_of(layout):
    scales = np.frombuffer(layout.kv_scales, "<f4").reshape(layout.layers, 2, layout.kv_heads)
    return torch.from_numpy(scales.copy())


def by_channel(name, weight):
    return rounded(weight, row_scales(weight)), True


def fp8_logits(folder, ids, weights=by_channel, kv_scales=None, model=None):
    """`weights` gives a projection's weight in float32, and whether its input is rounded too.

    `model` may be one of peft's, whose adapters then get the inputs as they were before the rounding.
    """
    from transformers import DynamicCache

    class RoundingCache(DynamicCache):
        def update(self, keys, values, layer, *arguments, **options):
            if kv_scales is not None:
                keys, values = map(rounded, (keys, values), kv_scales[layer, :, :, None, None])
            return super().update(keys, values, layer, *arguments, **options)

    def product(name):
        def hook(module, inputs, output):
            weight, rounds_input = weights(name, module.weight)
            states = rounded(inputs[0], row_scales(inputs[0])) if rounds_input else inputs[0]
            return torch.nn.functional.linear(states, weight, module.bias)

        return hook

    model = model or reference_model(folder)
    projections = [each for each in model.named_modules() if weights and each[0].endswith("_proj")]
    hooks = [
        getattr(module, "base_layer", module).register_forward_hook(product(name))
        for name, module in projections
    ]
    try:
        with torch.inference_mode():
            return model(torch.tensor([list(ids)]), past_key_values=RoundingCache()).logits[0]
    finally:
        for hook in hooks:
            hook.remove()


def compressed_tensors(strategy="channel", **changes):
    numbers = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**numbers, "strategy": strategy, "dynamic": False, **changes},
        "input_activations": {**numbers, "strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "config_groups": {"group_0": group},
        "ignore": ["lm_head"],
        "kv_cache_scheme": None,
        "sparsity_config": {},
    }


def save_in_fp8(source, folder, scheme, per_channel=True, suffix="_scale", ignored=(), extra=None):
    """Returns each quantised projection's weight as the checkpoint means it. None in `extra` removes."""
    shutil.copytree(source, folder, dirs_exist_ok=True)
    tensors, meant = load_file(source / "model.safetensors"), {}
    for name, weight in list(tensors.items()):
        if name.endswith("_proj.weight") and not any(part in name for part in ignored):
            scales = row_scales(weight) if per_channel else row_scales(weight).max()
            tensors[name], tensors[name + suffix] = (weight / scales).to(FP8), scales
            meant[name.removesuffix(".weight")] = rounded(weight, scales)
    tensors = {name: each for name, each in (tensors | (extra or {})).items() if each is not None}
    save_file(tensors, folder / "model.safetensors")
    config = json.loads((source / "config.json").read_text()) | {"quantization_config": scheme}
    (folder / "config.json").write_text(json.dumps(config))
    return meant
