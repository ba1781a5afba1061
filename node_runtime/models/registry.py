"""Finds the code for a model from its config.json: one of our fused families, or else transformers' own."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvrelay_proto.errors import StartupError
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.config import ModelConfig, check_config_file
from node_runtime.models.deepseek_v2 import DeepseekV2ForCausalLM
from node_runtime.models.deepseek_v3 import DeepseekV3ForCausalLM
from node_runtime.models.deepseek_v32 import DeepseekV32ForCausalLM
from node_runtime.models.device_support import check_device
from node_runtime.models.gemma3 import Gemma3ForCausalLM
from node_runtime.models.gemma4 import Gemma4ForCausalLM, Gemma4UnifiedForCausalLM
from node_runtime.models.glm4_moe import Glm4MoeForCausalLM
from node_runtime.models.glm4_moe_lite import Glm4MoeLiteForCausalLM
from node_runtime.models.glm_moe_dsa import GlmMoeDsaForCausalLM
from node_runtime.models.gpt_oss import GptOssForCausalLM
from node_runtime.models.granite_moe_hybrid import GraniteMoeHybridForCausalLM
from node_runtime.models.llama import LlamaForCausalLM
from node_runtime.models.minimax_m2 import MiniMaxM2ForCausalLM
from node_runtime.models.mistral import MistralForCausalLM
from node_runtime.models.mixtral import MixtralForCausalLM
from node_runtime.models.nemotron_h import NemotronHForCausalLM
from node_runtime.models.quantization.schemes import QuantConfig, read_quant_config
from node_runtime.models.qwen2 import Qwen2ForCausalLM
from node_runtime.models.qwen3 import Qwen3ForCausalLM
from node_runtime.models.qwen3_5 import Qwen3_5ForCausalLM, Qwen3_5MoeForCausalLM
from node_runtime.models.qwen3_moe import Qwen3MoeForCausalLM
from node_runtime.models.qwen3_next import Qwen3NextForCausalLM
from node_runtime.models.qwen3_vl import Qwen3VLForCausalLM, Qwen3VLMoeForCausalLM

if TYPE_CHECKING:
    from node_runtime.models.transformers.architecture import TransformersArchitecture
    from node_runtime.settings import EngineSettings

# By model_type.
FAMILIES: dict[str, type[CausalLM]] = {
    "deepseek_v2": DeepseekV2ForCausalLM,
    "deepseek_v3": DeepseekV3ForCausalLM,
    "deepseek_v32": DeepseekV32ForCausalLM,
    "gemma3_text": Gemma3ForCausalLM,
    "gemma4_text": Gemma4ForCausalLM,
    "gemma4_unified_text": Gemma4UnifiedForCausalLM,
    "glm4_moe": Glm4MoeForCausalLM,
    "glm4_moe_lite": Glm4MoeLiteForCausalLM,
    "glm_moe_dsa": GlmMoeDsaForCausalLM,
    "gpt_oss": GptOssForCausalLM,
    "granitemoehybrid": GraniteMoeHybridForCausalLM,
    "kimi_k2": DeepseekV3ForCausalLM,
    "llama": LlamaForCausalLM,
    "minimax_m2": MiniMaxM2ForCausalLM,
    "mistral": MistralForCausalLM,
    "mixtral": MixtralForCausalLM,
    "nemotron_h": NemotronHForCausalLM,
    "qwen2": Qwen2ForCausalLM,
    "qwen3": Qwen3ForCausalLM,
    "qwen3_5_moe_text": Qwen3_5MoeForCausalLM,
    "qwen3_5_text": Qwen3_5ForCausalLM,
    "qwen3_moe": Qwen3MoeForCausalLM,
    "qwen3_next": Qwen3NextForCausalLM,
    "qwen3_vl_moe_text": Qwen3VLMoeForCausalLM,
    "qwen3_vl_text": Qwen3VLForCausalLM,
}
# Checkpoints of which the text model is served, and its model_type if their text_config names none.
MULTIMODAL = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "gemma4_unified": "gemma4_unified_text",
    "kimi_k25": "deepseek_v3",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3_vl_text",
    "qwen3_vl_moe": "qwen3_vl_moe_text",
}
_TIED_BY_DEFAULT = ("gemma3", "gemma4", "gemma4_unified", "kimi_k25", "mistral3")


@dataclass(frozen=True, slots=True)
class FusedArchitecture:
    folder: Path
    family: type[CausalLM]
    config: ModelConfig
    saved_quantization: QuantConfig | None

    def quantization(self, asked: str | None) -> QuantConfig | None:
        """How its weights are kept. A quantised checkpoint ignores --quantization, which is `asked`."""
        if self.saved_quantization or not asked:
            return self.saved_quantization
        return QuantConfig.on_load(asked, has_experts=bool(self.config.moe))


def resolve_architecture(
    folder: Path, settings: EngineSettings | None = None
) -> FusedArchitecture | TransformersArchitecture:
    """Raises StartupError if the model cannot be served, or not with these settings. It needs no weights."""
    if not is_fused(folder):
        return _read_generic(folder, settings)
    fused = _read_fused(folder)
    if settings:
        check_device(fused.config, settings.device)
    return fused


def check_quantization(
    architecture: FusedArchitecture | TransformersArchitecture,
    settings: EngineSettings,
    device: object,
    obstacle_to: Callable[[str], str | None],
) -> None:
    """`obstacle_to` says why `device` cannot run a format, if it cannot."""

    def require(name: str, asked_by: str) -> None:
        if obstacle := obstacle_to(name):
            raise StartupError(f"{asked_by} cannot run on {device}: {obstacle}. Use 16 bits there.")

    if settings.kv_cache_dtype != "auto":
        require(settings.kv_cache_dtype, f"--kv-cache-dtype {settings.kv_cache_dtype}")
    if isinstance(architecture, FusedArchitecture) and (saved := architecture.saved_quantization):
        for name in saved.formats:
            require(name, f"a checkpoint in {name.upper()}")
    elif settings.quantization:
        require(settings.quantization, f"--quantization {settings.quantization}")


def _read_generic(folder: Path, settings: EngineSettings | None) -> TransformersArchitecture:
    from node_runtime.models.transformers.architecture import read_architecture  # it imports torch

    architecture = read_architecture(folder)
    if settings:
        architecture.check_settings(settings)
    return architecture


def is_fused(folder: Path) -> bool:
    """Whether one of FAMILIES runs the model. It is true of a damaged file, which `read_config` reports."""
    try:
        text = _text_config(json.loads((folder / "config.json").read_bytes()))
        return text["model_type"] in FAMILIES and FAMILIES[text["model_type"]].runs(text)
    except (OSError, ValueError, KeyError, TypeError, AttributeError):
        return True


def read_config(folder: Path) -> ModelConfig:
    """Reads a fused model's config.json as transformers 4 or 5 would."""
    return _read_fused(folder).config


def _read_fused(folder: Path) -> FusedArchitecture:
    path = folder / "config.json"
    try:
        written = json.loads(path.read_bytes())
        check_config_file(written)
        text = _text_config(written)
        family, quantization = _find_family(written, text), read_quant_config(folder, text)
        config = family.read_config(family.config_defaults | text)
        return FusedArchitecture(folder, family, config, quantization)
    except KeyError as error:
        raise StartupError(f"{path} lacks {error}. Restore it from the model.") from None
    except (OSError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise StartupError(f"{path} cannot be read ({error}). Restore it from the model.") from None


def _text_config(written: dict[str, Any]) -> dict[str, Any]:
    """The keys of the text model. A multimodal checkpoint has most of them under text_config."""
    if written.get("model_type") not in MULTIMODAL:
        return written
    text = {"model_type": MULTIMODAL[written["model_type"]], **(written.get("text_config") or {})}
    for key in ("dtype", "torch_dtype", "eos_token_id", "quantization_config"):
        if text.get(key) is None:
            text[key] = written.get(key)
    # Either level may tie the embeddings. That is safe, because a head that is stored is still used.
    if written.get("tie_word_embeddings", written["model_type"] in _TIED_BY_DEFAULT):
        text["tie_word_embeddings"] = True
    return text


def _find_family(written: dict[str, Any], text: dict[str, Any]) -> type[CausalLM]:
    model_type = written.get("model_type")
    architectures = written.get("architectures") or []
    names = [name.lower() for name in architectures]
    family = FAMILIES.get(text.get("model_type", ""))
    stem = str(model_type).replace("_", "")
    suffixes = ("forcausallm", "forconditionalgeneration") if model_type in MULTIMODAL else ("forcausallm",)
    # transformers goes by model_type. Another class's name matters only if the model brings its code.
    generates = (
        not names
        or any(stem + suffix in names for suffix in suffixes)
        or (family and family.__name__.lower() in names)
        or ("auto_map" not in written and any(name.endswith(suffixes) for name in names))
        or (f"{stem}model" in names and written.get("tie_word_embeddings"))
    )
    if not family or not generates:
        raise StartupError(
            f"the architecture {', '.join(architectures) or model_type} (model_type {model_type!r}) is not "
            "supported. Use a causal language model, as listed in docs/reference/models.md."
        )
    return family
