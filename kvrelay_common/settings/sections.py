"""The groups of settings that a cluster hands on to its engines, nodes and autoscaler."""

from __future__ import annotations

import dataclasses
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field

from kvrelay_common.parallel import ParallelLayout
from kvrelay_common.settings import types
from kvrelay_common.settings.lora import ModuleNames

DEFAULT_BLOCK_SIZE = 16

# The settings that make a node's ParallelLayout, in the order of its fields.
LAYOUT_SETTINGS = (
    "tensor_parallel_size",
    "pipeline_parallel_size",
    "data_parallel_size",
    "enable_expert_parallel",
    "nnodes",
)

_Section = TypeVar("_Section", bound="Section")


def layout_values(layout: ParallelLayout) -> dict[str, Any]:
    return dict(zip(LAYOUT_SETTINGS, dataclasses.astuple(layout), strict=True))


class Section(BaseModel):
    # A process uses few of the sections, so each one's validator is built at its first use.
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True, defer_build=True
    )

    def replace(self: _Section, **changes: Any) -> _Section:
        """A copy with these values, which are not validated."""
        return self.model_copy(update=changes)

    def values_of(self, section: type[Section]) -> dict[str, Any]:
        """The values of one of the sections that this one includes."""
        return {name: getattr(self, name) for name in section.model_fields}


class EngineSection(Section):
    """How a node loads and runs the model."""

    load_format: types.LoadFormat = Field(
        default="auto", description="auto reads the weights; dummy makes random ones."
    )
    backend: Annotated[Literal["native", "trtllm"], types.AnyCase] = Field(
        default="native", description="native, or trtllm for TensorRT-LLM."
    )
    dtype: types.Dtype = Field(
        default="auto",
        description="float32, float16 or bfloat16. auto is float32 on a CPU, and 16 bits on a GPU.",
    )
    quantization: types.Quantization = Field(
        default=None,
        description="Quantises 16-bit weights as they load: fp8, fp8-block, mxfp4, nvfp4 or int4.",
    )
    kv_cache_dtype: types.KvCacheDtype = Field(
        default="auto", description="auto keeps KV in --dtype; fp8 keeps a byte for each number."
    )
    tensor_parallel_size: types.TensorParallelSize = Field(
        default=1, description="Devices that share each layer, or processes on a CPU."
    )
    pipeline_parallel_size: types.TensorParallelSize = Field(
        default=1, description="Stages that each run some of the layers, on devices of their own."
    )
    data_parallel_size: types.TensorParallelSize = Field(
        default=1,
        description="Replicas in a node, each with its own requests and KV. They share the experts.",
    )
    enable_expert_parallel: bool = Field(
        default=False, description="Give each device whole experts, instead of a part of every expert."
    )
    nnodes: types.TensorParallelSize = Field(
        default=1, description="Hosts that one node spans, on Ray or with `kvrelay node --node-rank`."
    )
    kv_blocks: types.Count | None = Field(
        default=None, description="KV blocks a node. Default: from free memory."
    )
    kv_tokens: types.Count | None = Field(
        default=None, description="Tokens that a node's KV cache holds, unless --kv-blocks is given."
    )
    gpu_memory_utilization: types.MemoryFraction = Field(
        default=0.94, description="The share of a GPU's memory that its nodes use together."
    )
    enforce_eager: bool = Field(default=False, description="Use no CUDA graphs.")
    max_model_len: types.ContextLength = Field(
        default=None,
        description="Most tokens in a prompt and its answer. Default: the model's, or the pool's.",
    )
    max_num_seqs: types.BatchSize | None = Field(
        default=None, description="Most sequences in a batch. Default: 256 on a GPU, 64 on a CPU."
    )
    max_num_batched_tokens: types.TokenCount | None = Field(
        default=None, description="Most tokens in a step. Default: 8192 on a GPU, 512 on a CPU."
    )
    speculative_config: types.Speculative = Field(
        default={},
        description='Speculative decoding, as in \'{"method": "draft_model", "model": NAME}\' or '
        '\'{"method": "none"}\'. Default: the model\'s MTP head, or else ngram.',
    )
    enable_lora: bool = Field(default=False, description="Serve LoRA adapters beside the model.")
    max_loras: int = Field(default=8, ge=1, le=1024, description="Most adapters in a node's batch.")
    max_lora_rank: int = Field(default=64, ge=1, le=512, description="The largest rank of an adapter.")
    max_cpu_loras: types.Count | None = Field(
        default=None, description="Adapters that a node keeps in host memory. Default: twice --max-loras."
    )
    lora_target_modules: ModuleNames = Field(
        default=(), description="The only modules that adapters may change, such as q_proj. Default: all."
    )

    @property
    def layout(self) -> ParallelLayout:
        return ParallelLayout(*(getattr(self, name) for name in LAYOUT_SETTINGS))


class NodeSection(Section):
    """How a node transfers and stores KV, and watches and profiles its steps."""

    kv_transport: types.Transport = Field(
        default="auto",
        description="auto, cuda-ipc, shm, tcp or nixl. A link that cannot use it falls back to tcp.",
    )
    host_cache_gib: float | None = Field(
        default=None,
        ge=0,
        description="Host memory a node for KV that its pool evicts. 0 is none. "
        "Default: none on a CPU, and otherwise its card's part of a quarter of the host's.",
    )
    disk_cache_dir: types.File = Field(
        default=None, description="A folder that keeps KV for a host's nodes, across restarts. Default: none."
    )
    disk_cache_gib: float | None = Field(
        default=None, gt=0, description="The most that the folder holds. Default: 100."
    )
    lease_seconds: types.LeaseSeconds = Field(
        default=10.0, description="How long a prompt node keeps KV for a reader that has gone quiet."
    )
    stall_seconds: types.StallSeconds = Field(
        default=20.0, description="A node exits if a step shows no progress for this long."
    )
    profiler_dir: types.Folder = Field(
        default=None,
        description="Allows profiling, and takes its traces. "
        "Default: KVRELAY_TORCH_PROFILER_DIR or VLLM_TORCH_PROFILER_DIR.",
    )


class ServerSection(Section):
    """What a node and a coordinator both have."""

    host: str = Field(
        default="127.0.0.1",
        min_length=1,
        description="The address to listen on. Any but loopback needs --api-key or --cluster-token.",
    )
    drain_seconds: float = Field(
        default=120.0,
        ge=0,
        description="How long a node or coordinator that is told to stop may go on with its requests.",
    )
    log_format: Annotated[Literal["text", "json"], types.AnyCase] = Field(
        default="text", description="text or json."
    )
    otlp_traces_endpoint: str | None = Field(
        default=None, min_length=1, description="The OpenTelemetry collector that gets one trace a request."
    )
    cluster_token: types.Secret = Field(
        default=None,
        repr=False,
        description="A secret that guards joining, node calls and KV reads. Default: a made one.",
    )
    extra_cluster_tokens: types.Secrets = Field(
        default=None, repr=False, description="Tokens that are accepted and never sent, while it rotates."
    )
    tls_dir: types.File = Field(
        default=None, description="A folder from `kvrelay certs`: TLS for clients, mutual TLS between nodes."
    )
    ssl_certfile: types.File = Field(
        default=None, description="The certificate that HTTP and gRPC clients are shown."
    )
    ssl_ca_certs: types.File = Field(
        default=None, description="The CA by which nodes and clients check the coordinator's certificate."
    )


class AutoscalerSection(Section):
    autoscale: bool = Field(default=False, description="Switch, add and drain nodes to meet the two targets.")
    autoscale_dry_run: bool = Field(
        default=False, description="Say what --autoscale would do, and change nothing."
    )
    min_prompt_nodes: int | None = Field(
        default=None, ge=0, le=1024, description="The autoscaler's fewest. Default: it keeps the last one."
    )
    max_prompt_nodes: int | None = Field(default=None, ge=0, le=1024, description="The autoscaler's most.")
    min_decode_nodes: int = Field(default=1, ge=1, le=1024, description="The autoscaler's fewest.")
    max_decode_nodes: int | None = Field(default=None, ge=1, le=1024, description="The autoscaler's most.")
    autoscale_after_seconds: float = Field(
        default=8.0, ge=1, description="How long a pool must miss its target before it gets a node."
    )
    autoscale_idle_seconds: float = Field(
        default=120.0, ge=1, description="How long a pool must have a node to spare before that is drained."
    )
    autoscale_pause_seconds: float = Field(
        default=300.0, ge=0, description="How long the autoscaler rests after scale, drain, role or rollout."
    )
