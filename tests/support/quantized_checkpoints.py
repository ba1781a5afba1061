"""Quantised copies of tiny checkpoints, each beside a plain copy that has the weights which it stands for.

An encoder takes a matrix, and gives its tensors by the last word of their names, and what they mean. Those of
compressed-tensors are its own. scripts/check_formats.py holds the other spellings against their makers.
"""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from node_runtime.models.quantization.fp4 import Mxfp4Weight, Nvfp4Weight
from node_runtime.models.quantization.fp8 import FP8, BlockFp8Weight

LINEARS = r"(_proj\w*|\.w[123]|wq_b|wk|_linear)(\.weight)?$"


def save_quantized(source, folder, config, encoders, file="config.json"):
    """`encoders` are by a pattern of tensors' names. Returns the quantised folder and the plain one."""
    packed, plain = (shutil.copytree(source, folder / name) for name in ("packed", "plain"))
    meant = load_file(source / "model.safetensors")
    tensors = dict(meant)
    for name, weight in meant.items():
        encode = next((each for pattern, each in encoders.items() if re.search(pattern, name)), None)
        if encode and weight.ndim > 1 and not re.search("vis(ion|ual)|projector|bias", name):
            if not (encoded := encode(weight)):
                continue
            own, meant[name] = encoded[0], encoded[1].float().contiguous()
            del tensors[name]
            for word, tensor in own.items():  # a stack of experts is not a module's "weight"
                is_module = name.endswith(".weight")
                key = (
                    name.removesuffix("weight") + word
                    if is_module
                    else f"{name}_{word}".replace("_weight", "")
                )
                tensors[key] = tensor.contiguous()
    save_file(tensors, packed / "model.safetensors", {"format": "pt"})
    save_file(meant, plain / "model.safetensors", {"format": "pt"})
    if file == "config.json":
        config = json.loads((source / file).read_text()) | {"quantization_config": config}
    (packed / file).write_text(json.dumps(config))
    return packed, plain


def by_compressed_tensors(preset, **changes):
    """The library's scheme, a configuration that has it, and its encoder. `changes` are to the weights."""
    pytest.importorskip("compressed_tensors")
    from compressed_tensors.compressors import compress_module, decompress_module
    from compressed_tensors.quantization import initialize_module_for_quantization, preset_name_to_scheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = numbers = scheme.weights.model_copy(update=changes)

    def extremes(weight):
        rows, columns = {
            "tensor": weight.shape,
            "channel": (1, weight.shape[1]),
            "block": numbers.block_structure,
        }.get(numbers.strategy, (1, numbers.group_size))
        pool = torch.nn.MaxPool2d((rows, columns), ceil_mode=True)
        return -pool(-weight[None])[0], pool(weight[None])[0]

    @torch.no_grad()
    def encode(weight):
        if weight.ndim > 2 or weight.shape[1] % (numbers.group_size or 1):
            return None
        module = torch.nn.Linear(*weight.shape[::-1], bias=False)
        module.weight.copy_(weight)
        initialize_module_for_quantization(module, scheme)
        whole = (
            generate_gparam(weight.min(), weight.max()) if hasattr(module, "weight_global_scale") else None
        )
        scale, zero = calculate_qparams(*extremes(weight), numbers, global_scale=whole)
        found = {"weight_scale": scale, "weight_zero_point": zero, "weight_global_scale": whole}
        for name, parameter in module.named_parameters():
            if name in found:
                parameter.copy_(found[name].reshape(parameter.shape))
            elif name.startswith("input"):
                parameter.copy_(torch.tensor(0.0 if "zero" in name else 1 / 256))
        compress_module(module)
        tensors = {name: tensor.clone() for name, tensor in module.state_dict().items()}
        decompress_module(module)
        return tensors, module.weight.detach()

    groups = {"group_0": scheme.model_dump(mode="json")}
    return (
        scheme,
        {"quant_method": "compressed-tensors", "config_groups": groups, "ignore": ["lm_head"]},
        encode,
    )


def block_fp8(block, ue8m0=False):
    def encode(weight):
        rounded = BlockFp8Weight.quantize(weight, block, ue8m0)
        scales = torch.kron(rounded.scales, torch.ones(block))[..., : weight.shape[-2], : weight.shape[-1]]
        saved = rounded.scales.to(torch.float8_e8m0fnu) if ue8m0 else rounded.scales
        return {"weight": rounded.values, "weight_scale_inv": saved}, rounded.values.float() * scales

    return encode


def modelopt_fp8(weight):
    scale = weight.abs().max() / 448
    values = (weight / scale).to(FP8)
    return {
        "weight": values,
        "weight_scale": scale,
        "input_scale": torch.tensor(0.05),
    }, values.float() * scale


def modelopt_nvfp4(weight):
    rounded, whole = Nvfp4Weight.quantize(weight), weight.abs().amax(1).mean() / (6 * 448)
    tensors = {"weight": rounded.values, "weight_scale": rounded.scales.view(FP8), "weight_scale_2": whole}
    return tensors | {"input_scale": torch.tensor(0.05)}, rounded.dequantize() / rounded.row_scales[
        :, None
    ] * whole


def gpt_oss_mxfp4(stack):
    rounded = Mxfp4Weight.quantize(stack.mT)
    return {
        "blocks": rounded.values.unflatten(-1, (-1, 16)),
        "scales": rounded.scales,
    }, rounded.dequantize().mT


def _words(numbers, nibbles=range(8)):
    """Eight neighbours in each int32, along the last axis. `nibbles` says which one each nibble holds."""
    return (numbers.unflatten(-1, (-1, 8))[..., list(nibbles)].long() << torch.arange(0, 32, 4)).sum(-1).int()


def _integers(weight, groups, symmetric):
    """Values as [input, output], scales and zero points as [group, output], and the weight that they mean."""
    random, shape = torch.Generator().manual_seed(0), (int(groups.max()) + 1, len(weight))
    scales = (weight.std() * (0.3 + 0.2 * torch.rand(shape, generator=random))).half()
    zeros = torch.full(shape, 8) if symmetric else torch.randint(16, shape, generator=random)
    values = (weight.T / scales[groups] + zeros[groups]).round().clamp(0, 15)
    return values, scales, zeros, ((values - zeros[groups]) * scales[groups].float()).T


def awq(weight):
    values, scales, zeros, meant = _integers(weight, torch.arange(weight.shape[1]) // 32, symmetric=False)
    nibbles = (0, 2, 4, 6, 1, 3, 5, 7)
    return {"qweight": _words(values, nibbles), "qzeros": _words(zeros, nibbles), "scales": scales}, meant


def gptq(group, *, act_order=False, symmetric=True, version=1):
    def encode(weight):
        inputs = weight.shape[1]
        places = (
            torch.randperm(inputs, generator=torch.Generator().manual_seed(len(weight)))
            if act_order
            else torch.arange(inputs)
        )
        groups = places // (inputs if group == -1 else group)
        values, scales, zeros, meant = _integers(weight, groups, symmetric)
        tensors = {"qweight": _words(values.T).T, "scales": scales, "g_idx": groups.int()}
        return tensors | {"qzeros": _words(zeros) - (0x11111111 if version == 1 else 0)}, meant

    layout = "gptq" if version == 1 else "gptq_v2"
    config = {"quant_method": "gptq", "bits": 4, "group_size": group, "desc_act": act_order, "sym": symmetric}
    return config | {"checkpoint_format": layout}, encode
