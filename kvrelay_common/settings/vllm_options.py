"""What becomes of vLLM's options that are not kvrelay's settings too.

The command line, cluster files and `kvrelay.adapters.vllm` share this table. An option is translated if a
setting does the same, accepted if it asks for what kvrelay does anyway, and otherwise refused.
"""

from __future__ import annotations

import contextlib
import difflib
import json
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from kvrelay_common.settings.cluster import ServeSettings
from kvrelay_common.settings.types import merged

_ON, _OFF = (True,), (False,)
_EITHER = (True, False)
_LEAVE_OUT = "Leave it out."
_ADD_NODES = "Use --tensor-parallel-size or --pipeline-parallel-size, or --decode-nodes for more replicas."
_TUNING = "It tunes vLLM's own engine, and has no counterpart here. Leave it out."
_TEXT_ONLY = "kvrelay serves text only. Leave it out."
_GENERATES = "kvrelay only generates text, and has no embeddings, scores or classes."
_HF_FILES = "kvrelay reads config.json, tokenizer.json and safetensors files. Leave it out."
_REQUEST_LOG = "--log-format json or --log-level debug logs each request, but never its text."
_PROXY = "Put a reverse proxy in front of the coordinator."
_BUILT_IN_SPLIT = "The split is built in: use --prompt-nodes, --decode-nodes and --kv-transport."
_SMALLER = "Use --quantization fp8 or --tensor-parallel-size to make the model fit."
_NO_PLUGINS = "kvrelay loads no plug-ins. Leave it out."


class _Option(NamedTuple):
    # The values at which it asks for nothing new, or a test for them.
    accepted: tuple[object, ...] | Callable[[Any], bool]
    alternative: str


def _options(
    names: str, accepted: tuple[object, ...] | Callable[[Any], bool], alternative: str = _LEAVE_OUT
) -> dict[str, _Option]:
    return dict.fromkeys(names.split(), _Option(accepted, alternative))


def _anything(value: object) -> bool:
    return True


def _no_media(limits: object) -> bool:
    if isinstance(limits, str):  # the older form: image=0,video=0
        return bool(re.fullmatch(r"\w+=0(,\w+=0)*", limits))
    return isinstance(limits, dict) and not any(limits.values())


def _only_llguidance(config: object) -> bool:
    return isinstance(config, dict) and all(
        (key == "backend" and value in ("auto", "guidance")) or value in (None, False, "")
        for key, value in config.items()
    )


_OPTIONS = (
    # The model's own code is never run, so permitting it changes nothing.
    _options("trust_remote_code use_tqdm_on_load language_model_only skip_mm_profiling", _EITHER)
    | _options("disable_cascade_attn disable_custom_all_reduce disable_frontend_multiprocessing", _EITHER)
    | _options("disable_mm_preprocessor_cache enable_request_id_headers log_error_stack", _EITHER)
    | _options("uvicorn_log_level max_log_len disable_access_log_for_endpoints", _anything)
    | _options("disable_log_requests disable_uvicorn_access_log", _ON, _REQUEST_LOG)
    | _options("enable_log_requests enable_log_outputs", _OFF, _REQUEST_LOG)
    | _options("disable_log_stats", _EITHER)
    | _options("disable_fastapi_docs", _ON, "There is no /docs page, but /openapi.json has the schemas.")
    | _options("enable_auto_tool_choice", _ON, "Tools are always on. A request may set tool_choice to none.")
    | _options("enable_reasoning", _ON, "A request may set reasoning_effort to none.")
    | _options("enable_prompt_tokens_details", _ON, "Usage always has cached_tokens. Leave it out.")
    | _options("exclude_tools_when_tool_choice_none", _ON)
    | _options("async_scheduling use_v2_block_manager", _ON, _TUNING)
    | _options(
        "enable_chunked_prefill", _ON, "Prefill is always chunked. --max-num-batched-tokens bounds a chunk."
    )
    | _options("scheduling_policy", ("fcfs", "priority"), "A request's priority is always honoured.")
    | _options("task runner", ("auto", "generate"), _GENERATES)
    | _options("convert", ("auto", "none"), _GENERATES)
    | _options("pooler_config override_pooler_config", (), _GENERATES)
    | _options("tokenizer_mode config_format", ("auto", "hf"), _HF_FILES)
    | _options("skip_tokenizer_init tokens_only", _OFF, "Leave it out. Requests may still give token ids.")
    | _options("hf_config_path", (), "Use --hf-overrides.")
    | _options("hf_token", (), "Set the variable HF_TOKEN.")
    | _options("code_revision", (), "A model's own code is never run. Leave it out.")
    | _options("model_impl", ("auto",), "kvrelay uses transformers' modules where it has none. Leave it out.")
    | _options("chat_template_content_format", ("auto", "string"), "Content is a string. Leave it out.")
    | _options("trust_request_chat_template", _OFF, "Give the server its template with --chat-template.")
    | _options("response_role", ("assistant",))
    | _options("return_tokens_as_token_ids", _OFF, "Send return_tokens_as_token_ids with each request.")
    | _options("enable_force_include_usage", _OFF, "Send stream_options.include_usage with each request.")
    | _options("max_logprobs", tuple(range(21)), "A request may ask for up to 20. Leave it out.")
    | _options("logprobs_mode", ("raw_logprobs",), "Logprobs are the model's raw ones. Leave it out.")
    | _options("logits_processors", ([],), "Use logit_bias, allowed_token_ids, bad_words or a grammar.")
    | _options("guided_decoding_backend", ("auto", "guidance"), "Grammars use llguidance. Leave it out.")
    | _options("structured_outputs_config", _only_llguidance, "Grammars use llguidance. Leave it out.")
    | _options("fully_sharded_loras specialize_active_lora", _EITHER)
    | _options("lora_dtype", ("auto",), "Adapters take the model's --dtype. Leave it out.")
    | _options("lora_extra_vocab_size", _anything)
    | _options("tool_server", (), "The client runs the tools. Leave it out.")
    | _options("decode_context_parallel_size prefill_context_parallel_size", (1,), _ADD_NODES)
    | _options("distributed_executor_backend", ("mp", "uni"), "To run on Ray, use --ray-address auto.")
    | _options(
        "node_rank master_addr master_port", (), "Give it to `kvrelay node`, on each of the node's hosts."
    )
    | _options("headless", _OFF, "Run `kvrelay node --join`.")
    | _options("device_ids", (), "Set CUDA_VISIBLE_DEVICES.")
    | _options("device_memory_utilization", (), "Use --gpu-memory-utilization.")
    | _options("kv_transfer_config kv_events_config", (), _BUILT_IN_SPLIT)
    | _options("kv_cache_memory_bytes", (), "Use --kv-blocks or --gpu-memory-utilization.")
    | _options("calculate_kv_scales", _OFF, "--kv-cache-dtype fp8 finds its scales itself. Leave it out.")
    | _options("swap_space", (0,), "Use --host-cache-gib, which preempted sequences swap to as well.")
    | _options("preemption_mode", ("recompute", "swap"), "The cheaper of the two is used. Leave it out.")
    | _options("kv_offloading_backend", ("native",), "Use --host-cache-gib and --disk-cache-dir.")
    | _options("cpu_offload_gb offload_group_size", (0,), _SMALLER)
    | _options("quantization_config", (), "Use --quantization fp8, or a checkpoint that is quantised.")
    | _options("limit_mm_per_prompt", _no_media, _TEXT_ONLY)
    | _options(
        "max_num_queued_reqs max_num_queued_tokens", (), "The queue holds 4,096 prompts. Leave it out."
    )
    | _options("long_prefill_token_threshold", (0,), "Use --itl-slo-ms or --max-num-batched-tokens.")
    | _options("num_scheduler_steps stream_interval", (1,), _TUNING)
    | _options(
        "compilation_config optimization_level max_seq_len_to_capture cuda_graph_sizes",
        ({},),
        "kvrelay compiles nothing, and sizes its CUDA graphs itself. Leave it out, or use --enforce-eager.",
    )
    | _options("profiler_config", (), "Use --profiler-dir.")
    | _options("shutdown_timeout", (), "Use --drain-seconds.")
    | _options("enable_sleep_mode", _OFF, "Use `kvrelay scale` to free devices.")
    | _options("grpc", _OFF, "kvrelay's own gRPC service is always on, at --grpc-port.")
    | _options("allowed_methods allowed_headers", (["*"],), "--allowed-origins allows all. Leave it out.")
    | _options("allow_credentials", _OFF, "Keys go in a header, which needs no credentials. Leave it out.")
    | _options("uds", (), "Use --host and --port.")
    | _options("root_path middleware ssl_ciphers", ([], ""), _PROXY)
    | _options("ssl_cert_reqs", (0,), "Clients are checked by --api-key. For certificates, use a proxy.")
    | _options("enable_ssl_refresh", _OFF, "Restart the coordinator to load a new certificate.")
)
# vLLM's many further options, by the first pattern that their names match.
_FAMILIES = {
    r"lora": "--enable-lora serves plain LoRA on the text model's linears. Leave it out.",
    r"(^|_)spec(ulative)?_|ngram_prompt": "Use --speculative-config.",
    r"(^|_)(mm|ec)_|media|video|prompt_embeds": _TEXT_ONLY,
    r"data_parallel|(^|_)dp_": "--data-parallel-size is enough, with --nnodes for several hosts.",
    r"eplb|(^|_)ep_|elastic_ep|all2all|expert_placement": "--enable-expert-parallel has no options here.",
    r"max_num_active_seqs": "Use --max-num-seqs.",
    r"^cohere_|^anthropic_|fingerprint|offline_docs|info_endpoint|keep_alive|strict_level|^return_|_return_|"
    r"trace_replay|scale_out|watermark|late_interaction": "kvrelay lacks that feature. Leave it out.",
    r"offload": _SMALLER,
    r"plugin|_cls$|class_overrides": _NO_PLUGINS,
    r"(^|_)log(ging)?(_|$)": "Use --log-level and --log-format.",
    r"metrics|load_tracking|histogram": "/metrics is always on. Leave it out.",
    r"traces|tracing": "Use --otlp-traces-endpoint or --profiler-dir.",
    r"safetensors|loader|_load_|loading|ignore_patterns": _HF_FILES,
    r"fault_tolerance": "Requests recover from failed nodes by default. Leave it out.",
    r"backend$|_config$|mamba|ssm|cudagraph|flashinfer|numa|dbo|(^|_)d?cp_|nccl|hybrid|prefix_cach|"
    r"partial_prefills|sliding_window|schedul|sleep|workers|^h11_|jit_|performance_mode|ubatch|"
    r"distributed_timeout|cumem|_hc_|^swa_|^ir_|kv_sharing|skip_layers|match_unit|arena|gumbel|_adaptive|"
    r"sharded_sampling|deprecated|environ": _TUNING,
}
_RENAMED = {"num_gpu_blocks_override": "kv_blocks", "kv_offloading_size": "host_cache_gib"}
# Older releases, and so many model cards, have these as flags of their own.
_CONFIG_KEYS = ("rope_scaling", "rope_theta")

NAMES = frozenset({*_OPTIONS, *_RENAMED, *_CONFIG_KEYS})
# The options that take no value on a command line.
SWITCHES = frozenset(
    name for name, each in _OPTIONS.items() if any(each.accepted is kind for kind in (_ON, _OFF, _EITHER))
)


def refusal(name: str, typed: str, alternative: str) -> str:
    """For an option that the user spelt as `typed`. Its value is left out, as it may be a secret."""
    accepted = _OPTIONS[name].accepted if name in _OPTIONS else ()
    depends = callable(accepted) or (any(accepted) and not typed.startswith("--no"))
    return f"{typed} is not supported{' with that value' * depends}. {alternative}"


def from_vllm(options: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, str | None]]:
    """The settings that the options give, and the alternative to each one that is refused.

    Values may be text, as flags give them. The alternative is None for a name that vLLM lacks too.
    """
    settings: dict[str, Any] = {}
    refused: dict[str, str | None] = {}
    for name, given in options.items():
        if (value := _parsed(given)) is None:
            continue
        if name in _RENAMED:
            settings[_RENAMED[name]] = value
        elif name in _CONFIG_KEYS:
            settings["hf_overrides"] = merged(settings.get("hf_overrides", {}), {name: value})
        elif option := _OPTIONS.get(name):
            if not (option.accepted(value) if callable(option.accepted) else value in option.accepted):
                refused[name] = option.alternative
        else:
            alternative = _alternative_by_family(name)
            if alternative is None or value not in (False, "", "auto", [], {}):
                refused[name] = alternative
    return settings, refused


def _alternative_by_family(name: str) -> str | None:
    # A misspelt setting must not pass for an option of vLLM's, which is accepted when it is off.
    if difflib.get_close_matches(name, ServeSettings.model_fields, 1, 0.9):
        return None
    return next((each for pattern, each in _FAMILIES.items() if re.search(pattern, name)), None)


def _parsed(value: Any) -> Any:
    if isinstance(value, str):
        with contextlib.suppress(ValueError, RecursionError):
            return json.loads(value.lower() if value in ("True", "False") else value)
    return value
