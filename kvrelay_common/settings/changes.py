"""What it takes to change each setting of a running deployment. Every setting must be listed here."""

from __future__ import annotations

import enum
from typing import Any

from kvrelay_common.settings.cluster import ServeSettings
from kvrelay_common.settings.sections import LAYOUT_SETTINGS, AutoscalerSection


class Needs(enum.Flag):
    # The running processes take it.
    NOTHING = 0
    NEW_COORDINATORS = enum.auto()
    # Old and new nodes work together meanwhile, and hand KV to each other.
    NEW_NODES = enum.auto()
    # New coordinators with nodes of their own. Old and new ones share no request and no KV.
    NEW_VERSION = enum.auto()
    # It cannot change.
    NEW_DEPLOYMENT = enum.auto()


def _for_each_pool(names: str) -> str:
    return " ".join(f"{role}{name}" for name in names.split() for role in ("", "prompt_", "decode_"))


_NAMES = {
    Needs.NOTHING: """
        api_key admin_key extra_admin_keys tenants lora_modules allowed_lora_dirs
        prompt_nodes decode_nodes max_restarts
    """,
    Needs.NEW_COORDINATORS: f"""
        served_model_name chat_template default_chat_template_kwargs tool_call_parser reasoning_parser
        generation_config override_generation_config seed enable_prefix_caching allowed_origins split
        ttft_slo_ms node_wait_seconds ssl_keyfile api_server_count {" ".join(AutoscalerSection.model_fields)}
    """,
    Needs.NEW_NODES: f"""
        pools kv_blocks kv_tokens gpu_memory_utilization enforce_eager max_num_seqs max_num_batched_tokens
        kv_transport host_cache_gib disk_cache_dir disk_cache_gib lease_seconds stall_seconds profiler_dir
        port_range nnodes ssl_ca_certs {_for_each_pool("tensor_parallel_size enable_expert_parallel")}
        max_loras max_cpu_loras
    """,
    Needs.NEW_COORDINATORS | Needs.NEW_NODES: """
        max_model_len itl_slo_ms drain_seconds log_level otlp_traces_endpoint ssl_certfile
        extra_cluster_tokens
    """,
    # Pipeline and data parallelism decide whether a node loads an MTP head, whose layers are in the KV.
    Needs.NEW_VERSION: f"""
        model revision load_format download_dir tokenizer tokenizer_revision hf_overrides backend device
        dtype quantization kv_cache_dtype block_size speculative_config cluster_token tls_dir
        enable_lora max_lora_rank lora_target_modules
        {_for_each_pool("pipeline_parallel_size data_parallel_size")}
    """,
    Needs.NEW_DEPLOYMENT: """
        host port grpc_port log_format ray_address deployment detach coordinators coordinator_resources
    """,
}
NEEDS = {name: needs for needs, names in _NAMES.items() for name in names.split()}

# `for_pool` puts these into the settings of the same names.
_POOL_OVERRIDES = {"pools", *(f"{role}_{name}" for role in ("prompt", "decode") for name in LAYOUT_SETTINGS)}


def node_values(settings: ServeSettings, role: str) -> dict[str, Any]:
    """A pool's nodes are replaced if any of these changes."""
    pool = settings.for_pool(role)
    names = (name for name in ServeSettings.model_fields if Needs.NEW_NODES in NEEDS[name])
    values = {name: getattr(pool, name) for name in names if name not in _POOL_OVERRIDES}
    return values | {"resources": settings.pools.of(role).resources}
