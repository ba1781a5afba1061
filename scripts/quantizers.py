"""Has each maker's own tool write a quantised checkpoint, and then dequantise it, for check_formats.py.

A writer takes the 16-bit model's folder, an empty one, and passages of token ids to calibrate on. It returns
the dequantised weights by name.
"""

from __future__ import annotations

import copy
import functools
import json
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers import AutoModelForCausalLM, AutoTokenizer

Weights = dict[str, Tensor]
Passages = list[list[int]]

# SmolLM2's width of 960 is no multiple of the usual 128.
GROUP = 64
# The head, routers, a vision tower, and the few rows that set a recurrent layer's decay.
LEFT_ALONE = r".*(lm_head|\.gate|router.*|shared_expert_gate|in_proj_(a|b|ba)|weights_proj|vision.*)$"


def tensors_of(folder: Path) -> Weights:
    return {name: each for file in folder.glob("*.safetensors") for name, each in load_file(file).items()}


def save(source: Path, folder: Path, tensors: Weights, quantization: dict[str, Any] | None) -> None:
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    if quantization:
        config = json.loads((source / "config.json").read_bytes()) | {"quantization_config": quantization}
        (folder / "config.json").write_text(json.dumps(config))
    save_file(
        {name: each.contiguous() for name, each in tensors.items()},
        folder / "model.safetensors",
        {"format": "pt"},
    )


def _model(folder: Path, dtype: Any = "auto") -> Any:
    return AutoModelForCausalLM.from_pretrained(folder, dtype=dtype).eval()


def _modules_with(tensors: Weights, suffix: str) -> dict[str, Weights]:
    modules: dict[str, Weights] = {}
    for name, tensor in tensors.items():
        module, _, last = name.rpartition(".")
        modules.setdefault(module, {})[last] = tensor
    return {module: own for module, own in modules.items() if suffix in own}


def _projections(tensors: Weights) -> Weights:
    def is_wanted(name: str) -> bool:
        return (
            ".layers." in name
            and name.endswith(".weight")
            and not re.match(LEFT_ALONE, name.removesuffix(".weight"))
        )

    return {name: each for name, each in tensors.items() if each.ndim == 2 and is_wanted(name)}


def llmcompressor(preset: str, source: Path, folder: Path, passages: Passages) -> Weights:
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationConfig, preset_name_to_scheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    scheme = preset_name_to_scheme(preset.removesuffix("_WEIGHTS"), ["Linear"])
    if preset.startswith("W4"):
        scheme.weights.group_size = GROUP
    if preset.endswith("_WEIGHTS"):
        scheme.input_activations = None
    recipe = QuantizationModifier(config_groups={"group_0": scheme}, ignore=[f"re:{LEFT_ALONE}"])
    dataset = Dataset.from_dict(
        {"input_ids": passages, "attention_mask": [[1] * len(each) for each in passages]}
    )
    calibration = (
        {"dataset": dataset, "num_calibration_samples": len(passages)} if preset in ("FP8", "NVFP4") else {}
    )
    # Calibrating in bfloat16 would take minutes on most CPUs.
    model = _model(source, torch.float32 if calibration else "auto")
    oneshot(model=model, processor=AutoTokenizer.from_pretrained(source), recipe=recipe, **calibration)
    model.save_pretrained(folder, save_compressed=True)

    config = QuantizationConfig.model_validate(
        json.loads((folder / "config.json").read_bytes())["quantization_config"]
    )
    compressor, saved = BaseCompressor.get_value_from_registry(config.format), config.config_groups["group_0"]
    modules = _modules_with(tensors_of(folder), "weight_scale")
    return {f"{name}.weight": compressor.decompress(own, saved)["weight"] for name, own in modules.items()}


def modelopt(recipe: str, source: Path, folder: Path, passages: Passages) -> Weights:
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import FP8QTensor, MXFP4QTensor, NVFP4QTensor

    config = copy.deepcopy(getattr(mtq, recipe.replace("MIXED", "W4A16_NVFP4") + "_CFG"))
    if recipe == "MIXED":  # as NVIDIA publishes Qwen3.6
        for kind in ("weight", "input"):
            fp8 = {"num_bits": (4, 3), "axis": None}
            config["quant_cfg"].append({"quantizer_name": f"*attn*_proj.{kind}_quantizer", "cfg": fp8})
    with torch.no_grad():
        model = mtq.quantize(
            _model(source, torch.float32),
            config,
            lambda model: [model(torch.tensor([each])) for each in passages],
        )
        export_hf_checkpoint(model, export_dir=folder)

    def dequantized(own: Weights) -> Tensor:
        values, scale = own["weight"], own["weight_scale"]
        if values.dtype != torch.uint8:
            blocks = {-1: 128, -2: 128} if scale.ndim == 4 else None
            scale = scale[:, 0, :, 0] if blocks else scale.reshape(-1, 1)
            return FP8QTensor(values.shape, torch.float32, values).dequantize(scale=scale, block_sizes=blocks)
        shape = (len(values), 2 * values.shape[1])
        if "weight_scale_2" not in own:
            return MXFP4QTensor(shape, torch.float32, values).dequantize(
                scale=scale.reshape(-1, 1), block_sizes={-1: 32}
            )
        packed = NVFP4QTensor(shape, torch.float32, values)
        return packed.dequantize(scale=scale, double_scale=own["weight_scale_2"], block_sizes={-1: 16})

    modules = _modules_with(tensors_of(folder), "weight_scale")
    return {f"{name}.weight": dequantized(own) for name, own in modules.items()}


def transformers_fp8(source: Path, folder: Path, passages: Passages) -> Weights:
    """Its quantiser wants a GPU, but its conversions run anywhere."""
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(weight_block_size=(GROUP, GROUP), scale_fmt="ue8m0")
    quantizer, tensors = SimpleNamespace(quantization_config=config), tensors_of(source)
    saved = Fp8Quantize(quantizer).convert(_projections(tensors))
    save(source, folder, tensors | saved, config.to_dict())
    return {
        f"{name}.weight": Fp8Dequantize(quantizer).convert(own, output_dtype=torch.float32)["weight"]
        for name, own in _modules_with(saved, "weight_scale_inv").items()
    }


def gpt_oss_mxfp4(source: Path, folder: Path, passages: Passages) -> Weights:
    """ModelOpt rounds the experts of a gpt-oss model, and transformers reads the files back."""
    from modelopt.torch.quantization.qtensor import MXFP4QTensor

    tensors = tensors_of(source)
    stacks = [name for name in tensors if re.search(r"experts\.(gate_up|down)_proj$", name)]
    for name in stacks:
        stack = tensors.pop(name).mT.contiguous()
        packed, scales = MXFP4QTensor.quantize(stack, block_size=32)
        tensors[f"{name}_blocks"] = packed._quantized_data.reshape(*stack.shape[:2], -1, 16)
        tensors[f"{name}_scales"] = scales.reshape(*stack.shape[:2], -1)
    ignored = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    save(
        source,
        folder,
        tensors,
        {"quant_method": "mxfp4", "modules_to_not_convert": ignored, "dequantize": True},
    )
    weights = _model(folder, torch.float32).state_dict()
    return {name: weights[name] for name in stacks}


def autoawq(source: Path, folder: Path, passages: Passages) -> Weights:
    """Its rounding and packing, without the search for scales, which needs transformers 4."""
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.quantize.quantizer import AwqQuantizer
    from awq.utils.packing_utils import dequantize_gemm

    options, tensors, weights = (
        SimpleNamespace(group_size=GROUP, zero_point=True, w_bit=4),
        tensors_of(source),
        {},
    )
    for name, weight in _projections(tensors).items():
        linear = torch.nn.Linear(*weight.shape[::-1], bias=False, device="meta")
        rounded, scales, zeros = AwqQuantizer.pseudo_quantize_tensor(options, tensors.pop(name).half())
        linear.weight = torch.nn.Parameter(rounded, requires_grad=False)
        packed = WQLinear_GEMM.from_linear(
            linear, 4, GROUP, scales=scales.t().contiguous(), zeros=zeros.t().contiguous()
        )
        tensors |= packed.state_dict(prefix=name.removesuffix("weight"))
        weights[name] = dequantize_gemm(packed.qweight, packed.qzeros, packed.scales, 4, GROUP).t()
    config = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}
    save(source, folder, tensors, config)
    return weights


def gptqmodel(act_order: bool, source: Path, folder: Path, passages: Passages) -> Weights:
    """With `act_order` it has zero points too."""
    from gptqmodel import BACKEND, GPTQModel, QuantizeConfig

    config = QuantizeConfig(
        bits=4,
        group_size=GROUP,
        desc_act=act_order,
        act_group_aware=False,
        sym=not act_order,
        device="cpu",
        offload_to_disk=False,
    )
    model = GPTQModel.load(str(source), config)
    model.quantize(
        [{"input_ids": each, "attention_mask": [1] * len(each)} for each in passages], backend=BACKEND.TORCH
    )
    model.save(str(folder))
    modules = GPTQModel.load(str(folder), backend=BACKEND.TORCH, device="cpu").model.named_modules()
    return {
        f"{name}.weight": each.dequantize_weight().t() for name, each in modules if hasattr(each, "qweight")
    }


_PRESETS = [
    "FP8",
    "FP8_DYNAMIC",
    "FP8_DYNAMIC_WEIGHTS",
    "FP8_BLOCK",
    "W4A16",
    "W4A16_ASYM",
    "NVFP4",
    "NVFP4A16",
    "MXFP4A16",
]
_RECIPES = [
    "FP8_DEFAULT",
    "FP8_PER_CHANNEL_PER_TOKEN",
    "FP8_2D_BLOCKWISE_WEIGHT_ONLY",
    "NVFP4_DEFAULT",
    "W4A16_NVFP4",
    "MXFP4_MLP_WEIGHT_ONLY",
    "MIXED",
]
WRITERS: dict[str, Callable[[Path, Path, Passages], Weights]] = {
    **{f"llmcompressor-{name}": functools.partial(llmcompressor, name) for name in _PRESETS},
    **{f"modelopt-{name}": functools.partial(modelopt, name) for name in _RECIPES},
    "transformers-FP8_UE8M0": transformers_fp8,
    "autoawq": autoawq,
    "gptqmodel": functools.partial(gptqmodel, False),
    "gptqmodel-ACT_ORDER": functools.partial(gptqmodel, True),
    "gpt-oss-MXFP4": gpt_oss_mxfp4,
}
