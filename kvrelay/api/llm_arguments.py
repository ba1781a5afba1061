"""Turns TensorRT-LLM's arguments of `LLM` into a cluster's settings."""

from __future__ import annotations

import dataclasses
import difflib
import re
from collections.abc import Mapping
from typing import Any

from kvrelay.api.errors import invalid, shown
from kvrelay.api.lora import LoraConfig
from kvrelay.api.sampling_params import asks_nothing
from kvrelay_common.settings.cluster import ClusterSettings, read_settings
from kvrelay_proto.errors import StartupError

_SETTING_OF = {
    "max_batch_size": "max_num_seqs",
    "max_seq_len": "max_model_len",
    "max_num_tokens": "max_num_batched_tokens",
    "kv_cache_config.max_tokens": "kv_tokens",
    "kv_cache_config.dtype": "kv_cache_dtype",
    "kv_cache_config.tokens_per_block": "block_size",
    "kv_cache_config.free_gpu_memory_fraction": "gpu_memory_utilization",
    **{f"lora_config.{name}": name for name in ("max_lora_rank", "max_loras", "max_cpu_loras")},
}
# These tune TensorRT-LLM's own engine, and cannot change the output.
_WITHOUT_EFFECT = frozenset(
    {
        *("attn_backend", "build_config", "cache_transceiver_config", "cuda_graph_config", "fast_build"),
        *("disable_overlap_scheduler", "enable_autotuner", "enable_build_cache", "enable_chunked_prefill"),
        *("enable_iter_perf_stats", "max_input_len", "print_iter_log", "scheduler_config", "workspace"),
        *("skip_tokenizer_init", "stream_interval", "trust_remote_code", "guided_decoding_backend"),
        "kv_cache_config.enable_partial_reuse",
        *("kv_cache_config.host_cache_size", "kv_cache_config.event_buffer_max_size"),
        *("lora_config.lora_dir", "lora_config.lora_target_modules", "lora_config.swap_gate_up_proj"),
        "lora_config.trtllm_modules_to_hf_modules",
    }
)
# Not supported, with the values besides None at which they ask for nothing.
_NEUTRAL: dict[str, tuple[object, ...]] = {
    "context_parallel_size": (1,),
    "max_beam_width": (1,),
    "tokenizer_mode": ("auto",),
    "lora_config.lora_ckpt_source": ("hf",),
    "quant_config": (),
    "gather_generation_logits": (False,),
    "kv_cache_config.max_attention_window": (),
    "kv_cache_config.sink_token_length": (0,),
}


@dataclasses.dataclass(kw_only=True)
class KvCacheConfig:
    """TensorRT-LLM's description of the KV pool. None leaves a value to kvrelay."""

    max_tokens: int | None = None
    tokens_per_block: int | None = None
    # Taken as gpu_memory_utilization, which counts the weights too.
    free_gpu_memory_fraction: float | None = None
    dtype: str = "auto"
    # False gives each request a cache salt of its own, so that it shares no blocks.
    enable_block_reuse: bool = True
    # These have no effect.
    enable_partial_reuse: bool = True
    host_cache_size: int | None = None
    event_buffer_max_size: int = 0


_NESTED = {"kv_cache_config": KvCacheConfig, "lora_config": LoraConfig}


class LLMArguments:
    """`spellings` gives the caller's own names for settings, for messages."""

    def __init__(self, arguments: Mapping[str, Any], spellings: Mapping[str, str] | None = None) -> None:
        self.values: dict[str, Any] = {}
        self._spellings = dict(spellings or {})
        given = _flattened(arguments)
        self.needs_text = not given.get("skip_tokenizer_init")
        if given.get("backend") == "pytorch":  # TensorRT-LLM's default, which chooses none of ours
            del given["backend"]
        if given.get("kv_cache_config.dtype") == "auto":  # its default, which must not contradict ours
            del given["kv_cache_config.dtype"]
        self.reuses_blocks = given.pop("kv_cache_config.enable_block_reuse", None) in (None, True)
        for name, value in given.items():
            if name not in _NEUTRAL and (name in ClusterSettings.model_fields or name in _SETTING_OF):
                self._set(_SETTING_OF.get(name, name), name, value)
            elif name not in _WITHOUT_EFFECT:
                _check_neutral(name, value)
        if {"kv_tokens", "kv_blocks"} <= self.values.keys():
            both = " and ".join(self._spellings[each] for each in ("kv_blocks", "kv_tokens"))
            raise invalid(f"{both} set the same thing. Give one of them.")

    def settings(self, **more: Any) -> ClusterSettings:
        try:
            return read_settings(**self.values, **more)
        except StartupError as error:
            raise invalid(self.reworded(str(error))) from None

    def names(self) -> list[str]:
        """Those that a running cluster cannot honour. Scripts pass parallel sizes of 1 routinely."""
        asking = (
            name
            for name, value in self.values.items()
            if not (name.endswith("_parallel_size") and value == 1) and name != "enable_lora"
        )
        return [self._spellings.get(setting, setting) for setting in asking]

    def reworded(self, message: str) -> str:
        """With arguments in place of the command line's flags."""

        def argument(flag: re.Match[str]) -> str:
            setting = flag[1].replace("-", "_")
            return (
                self._spellings.get(setting, setting) if setting in ClusterSettings.model_fields else flag[0]
            )

        return re.sub(r"(?<![\w-])--([a-z][a-z-]+)", argument, message)

    def _set(self, setting: str, name: str, value: object) -> None:
        if value is None:
            return
        if self.values.setdefault(setting, value) != value:
            raise invalid(
                f"{self._spellings[setting]} and {name} set the same thing. Give one of them.", name
            )
        self._spellings.setdefault(setting, name)


def _flattened(arguments: Mapping[str, Any]) -> dict[str, Any]:
    flat = dict(arguments)
    if flat.get("lora_config") is not None:
        flat["enable_lora"] = True
    for name, kind in _NESTED.items():
        values = flat.pop(name, None) or {}
        if isinstance(values, kind):
            values = vars(values)
        if not isinstance(values, Mapping):
            raise invalid(f"{name} is {shown(values)}. It must be a kvrelay.{kind.__name__} or a dict.")
        flat |= {f"{name}.{key}": value for key, value in values.items()}
    return flat


def _check_neutral(name: str, value: object) -> None:
    if name not in _NEUTRAL:
        known = [*ClusterSettings.model_fields, *_SETTING_OF, *_WITHOUT_EFFECT, *_NEUTRAL, *_NESTED]
        nearest = "".join(difflib.get_close_matches(name, known, n=1))
        raise invalid(f"there is no argument {name!r}." + (nearest and f" The nearest is {nearest!r}."), name)
    if not asks_nothing(value, _NEUTRAL[name]):
        fix = (
            "To use more devices, raise tensor_parallel_size, or prompt_nodes and decode_nodes."
            if name.endswith("_parallel_size")
            else "Leave it out."
        )
        raise invalid(f"{name}={shown(value)} is not supported. {fix}", name)
