"""The settings of a whole cluster, and the messages for those that a user gets wrong."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, ValidationError
from pydantic_core import ErrorDetails

from kvrelay_common.parallel import ParallelLayout
from kvrelay_common.settings import types
from kvrelay_common.settings.lora import Folders, LoraModules
from kvrelay_common.settings.sections import (
    LAYOUT_SETTINGS,
    AutoscalerSection,
    EngineSection,
    NodeSection,
    Section,
    ServerSection,
)
from kvrelay_common.settings.speculation import SpeculativeConfig
from kvrelay_common.settings.tenants import TenantsOrFile
from kvrelay_common.settings.types import flag_of
from kvrelay_proto.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECRET_SETTINGS = frozenset(
    {"cluster_token", "extra_cluster_tokens", "api_key", "admin_key", "extra_admin_keys"}
)
# The settings that a client of a running cluster uses too.
CLIENT_SETTINGS = ("api_key", "admin_key", "ssl_ca_certs")
# Repeated flags make a list for the first of these, and one merged table for the second.
LIST_SETTINGS = (
    "api_key",
    "extra_admin_keys",
    "extra_cluster_tokens",
    "served_model_name",
    "allowed_origins",
    "lora_modules",
    "allowed_lora_dirs",
    "lora_target_modules",
)
JSON_SETTINGS = (
    "hf_overrides",
    "override_generation_config",
    "default_chat_template_kwargs",
    "speculative_config",
)
TABLE_SETTINGS = ("pools", "coordinator_resources", *JSON_SETTINGS)
PATH_SETTINGS = (
    "download_dir",
    "disk_cache_dir",
    "profiler_dir",
    "tls_dir",
    "ssl_certfile",
    "ssl_keyfile",
    "ssl_ca_certs",
)

# The order in which the help and the schema list the settings.
SETTING_ORDER = """
    model revision load_format download_dir tokenizer tokenizer_revision hf_overrides served_model_name
    chat_template default_chat_template_kwargs tool_call_parser reasoning_parser generation_config
    override_generation_config seed enable_prefix_caching allowed_origins
    prompt_nodes decode_nodes split pools ttft_slo_ms
    itl_slo_ms autoscale autoscale_dry_run min_prompt_nodes max_prompt_nodes min_decode_nodes
    max_decode_nodes autoscale_after_seconds autoscale_idle_seconds autoscale_pause_seconds backend device
    dtype quantization kv_cache_dtype tensor_parallel_size prompt_tensor_parallel_size
    decode_tensor_parallel_size pipeline_parallel_size prompt_pipeline_parallel_size
    decode_pipeline_parallel_size data_parallel_size prompt_data_parallel_size decode_data_parallel_size
    enable_expert_parallel prompt_enable_expert_parallel decode_enable_expert_parallel nnodes
    block_size kv_blocks kv_tokens gpu_memory_utilization enforce_eager
    max_model_len max_num_seqs max_num_batched_tokens speculative_config
    enable_lora lora_modules allowed_lora_dirs max_loras max_lora_rank max_cpu_loras lora_target_modules
    host_cache_gib disk_cache_dir disk_cache_gib
    kv_transport lease_seconds profiler_dir node_wait_seconds
    drain_seconds stall_seconds max_restarts host port grpc_port api_server_count port_range
    log_level log_format
    otlp_traces_endpoint cluster_token extra_cluster_tokens api_key tenants admin_key extra_admin_keys
    tls_dir ssl_certfile ssl_keyfile ssl_ca_certs
    ray_address deployment detach coordinators coordinator_resources
""".split()  # noqa: SIM905


def as_tuple(value: str | Sequence[str] | None) -> tuple[str, ...]:
    """The values of one of LIST_SETTINGS."""
    return tuple(dict.fromkeys([value] if isinstance(value, str) else value)) if value else ()


def _for_one_pool(role: str, name: str) -> Any:
    return Field(default=None, description=f"The same for {role} nodes. Default: {flag_of(name)}.")


class PoolSettings(Section):
    """What may differ between the pools. Each key takes the place of the cluster's."""

    resources: types.Resources = Field(
        default={},
        description="What Ray reserves for a node, besides or in place of 1 CPU and 1 GPU or NPU a rank.",
    )
    nnodes: types.TensorParallelSize | None = None
    kv_blocks: types.Count | None = None
    gpu_memory_utilization: types.MemoryFraction | None = None
    enforce_eager: bool | None = None
    max_num_seqs: types.BatchSize | None = None
    max_num_batched_tokens: types.TokenCount | None = None
    host_cache_gib: float | None = Field(default=None, ge=0)
    kv_transport: types.Transport | None = None
    lease_seconds: types.LeaseSeconds | None = None
    stall_seconds: types.StallSeconds | None = None
    port_range: types.PortRange = None


class Pools(Section):
    prompt: PoolSettings = PoolSettings()
    decode: PoolSettings = PoolSettings()

    def of(self, role: str) -> PoolSettings:
        return self.prompt if role == "prompt" else self.decode


class ClusterSettings(EngineSection, NodeSection, ServerSection, AutoscalerSection):
    model: str = Field(
        default=DEFAULT_MODEL, min_length=1, description="A Hugging Face name, a folder or a preset."
    )
    revision: str | None = Field(default=None, description="The model's branch, tag or commit on the hub.")
    download_dir: types.File = Field(
        default=None, description="Where models from the hub are kept. Default: the hub's own cache."
    )
    tokenizer: types.File = Field(
        default=None, description="A Hugging Face name or a folder, in place of the model's tokenizer."
    )
    tokenizer_revision: str | None = Field(default=None, description="That one's branch, tag or commit.")
    hf_overrides: types.JsonObject = Field(default={}, description="JSON that replaces keys of config.json.")
    served_model_name: types.Names = Field(
        default=None, description="The name that requests use. Repeat it for several. Default: the model."
    )
    chat_template: types.Template = Field(
        default=None, repr=False, description="A Jinja file, or its text, in place of the model's template."
    )
    default_chat_template_kwargs: types.JsonObject = Field(
        default={}, description="JSON with the template's variables, for requests that do not set them."
    )
    tool_call_parser: types.ParserName = Field(
        default=None, description="The format of tool calls, by vLLM's name. Default: the template's."
    )
    reasoning_parser: types.ParserName = Field(
        default=None, description="The format of reasoning, by vLLM's name. Default: the template's."
    )
    generation_config: types.GenerationConfig = Field(
        default="auto",
        description="Requests' defaults: auto (the model's), vllm (none), or another model's folder.",
    )
    override_generation_config: types.JsonObject = Field(
        default={}, description="JSON that replaces some of those defaults."
    )
    seed: int | None = Field(
        default=None, description="Makes the seeds of requests that give none repeatable. Default: random."
    )
    enable_prefix_caching: bool = Field(
        default=True, description="Requests share KV. It is on, unless you give --no-enable-prefix-caching."
    )
    allowed_origins: types.Origins = Field(
        default=(), description="Web origins that may call inference (CORS), or *. Default: none."
    )
    lora_modules: LoraModules = Field(
        default={}, description="An adapter to serve, as NAME=PATH. Repeat it for several."
    )
    allowed_lora_dirs: Folders = Field(
        default=(), description="Folders from which adapters may be loaded while serving. Default: none."
    )
    prompt_nodes: int | None = Field(
        default=None, ge=0, le=1024, description="Default: 1 on a CPU, 0 on one GPU, half of several GPUs."
    )
    decode_nodes: int | None = Field(
        default=None, ge=1, le=1024, description="Default: 1, or the GPUs that the prompt nodes leave."
    )
    split: Annotated[Literal["auto", "always", "never"], types.AnyCase] = Field(
        default="auto",
        description="Which prompts go to a prompt node: auto (by predicted cost), always or never.",
    )
    pools: Annotated[Pools, types.FromYaml] = Field(
        default=Pools(), description="Settings for one pool, as in '{decode: {max_num_seqs: 128}}'."
    )
    ttft_slo_ms: float = Field(
        default=2000.0, gt=0, description="The target for the time to the first token."
    )
    itl_slo_ms: float = Field(
        default=100.0, gt=0, description="The target for the time between tokens. It bounds steps."
    )
    device: Annotated[Literal["auto", "cpu", "cuda", "npu"], types.AnyCase] = Field(
        default="auto", description="auto, cpu, cuda or npu."
    )
    prompt_tensor_parallel_size: types.TensorParallelSize | None = _for_one_pool(
        "prompt", "tensor_parallel_size"
    )
    decode_tensor_parallel_size: types.TensorParallelSize | None = _for_one_pool(
        "decode", "tensor_parallel_size"
    )
    prompt_pipeline_parallel_size: types.TensorParallelSize | None = _for_one_pool(
        "prompt", "pipeline_parallel_size"
    )
    decode_pipeline_parallel_size: types.TensorParallelSize | None = _for_one_pool(
        "decode", "pipeline_parallel_size"
    )
    prompt_data_parallel_size: types.TensorParallelSize | None = _for_one_pool("prompt", "data_parallel_size")
    decode_data_parallel_size: types.TensorParallelSize | None = _for_one_pool("decode", "data_parallel_size")
    prompt_enable_expert_parallel: bool | None = _for_one_pool("prompt", "enable_expert_parallel")
    decode_enable_expert_parallel: bool | None = _for_one_pool("decode", "enable_expert_parallel")
    block_size: types.BlockSize = Field(
        default=None, description="Tokens in a KV block: 16, 32, 64 or 128. Default: 16, or 128 on an NPU."
    )
    node_wait_seconds: float = Field(
        default=30.0, ge=0, description="How long a request waits when no node is ready."
    )
    max_restarts: int = Field(
        default=4,
        ge=0,
        description="How often in a row a node that keeps crashing is restarted before it is failed.",
    )
    port: int = Field(default=8000, ge=0, le=65535, description="The HTTP port. 0 takes a free one.")
    grpc_port: int = Field(default=50051, ge=0, le=65535, description="The gRPC port. 0 takes a free one.")
    api_server_count: int | None = Field(
        default=None,
        ge=1,
        le=64,
        description="Processes that serve the API; 1 is the coordinator's own. Default: cores / 3, up to 8.",
    )
    port_range: types.PortRange = Field(
        default=None, description="The ports that nodes take, as FIRST-LAST. Default: any."
    )
    log_level: Annotated[Literal["debug", "info", "warning", "error"], types.AnyCase] = Field(
        default="info", description="debug, info, warning or error."
    )
    api_key: types.Secrets = Field(
        default=None, repr=False, description="A secret that guards inference. Repeat it for several."
    )
    tenants: TenantsOrFile = Field(
        default=None, description="A file of teams, each with its keys, weight and limits. Default: one team."
    )
    admin_key: types.Secret = Field(
        default=None,
        repr=False,
        description="A secret that guards operations. Default: a made one, if there is an API key.",
    )
    extra_admin_keys: types.Secrets = Field(
        default=None,
        repr=False,
        description="Further keys that open operations, while the admin key rotates.",
    )
    ssl_keyfile: types.File = Field(default=None, description="Its private key. Default: in the same file.")

    @property
    def model_names(self) -> tuple[str, ...]:
        """The names that requests may use. Replies carry the first."""
        return as_tuple(self.served_model_name or self.model)

    @property
    def guards_inference(self) -> bool:
        return bool(self.api_key or self.tenants)

    def for_pool(self, role: str) -> ClusterSettings:
        own = self.pools.of(role).model_dump(exclude_none=True, exclude={"resources"})
        if self._pools_differ_in_mtp():
            own["speculative_config"] = self.speculative_config | {"method": "ngram"}
        return self.model_copy(update=own | self._layout_values(role))

    def _layout_values(self, role: str) -> dict[str, Any]:
        own = {name: getattr(self, f"{role}_{name}", None) for name in LAYOUT_SETTINGS}
        return {name: each for name, each in own.items() if each is not None}

    def _pools_differ_in_mtp(self) -> bool:
        """Whether only one pool might load an MTP head by default, and so have another cache."""
        is_default = SpeculativeConfig.read(self.speculative_config).is_default
        return (
            is_default
            and self.load_format != "dummy"
            and any(
                len(
                    {
                        self._layout_values(role).get(name, getattr(self, name)) > 1
                        for role in ("prompt", "decode")
                    }
                )
                > 1
                for name in ("pipeline_parallel_size", "data_parallel_size")
            )
        )

    def layout_of(self, role: str) -> ParallelLayout:
        return self.for_pool(role).layout

    def roles_with_layout(self, layout: ParallelLayout) -> tuple[str, ...]:
        return tuple(role for role in ("prompt", "decode") if self.layout_of(role) == layout)

    def layout_flags(self, role: str) -> str:
        """Those that ask for a pool's layout, with their values, as the user would have typed them."""
        pool, flags = self.for_pool(role), []
        for name in LAYOUT_SETTINGS:
            if (value := getattr(pool, name)) != EngineSection.model_fields[name].default:
                flag = flag_of(f"{role}_{name}" if getattr(self, f"{role}_{name}", None) else name)
                flags.append(flag if value is True else f"{flag} {value}")
        return " ".join(flags)


class ServeSettings(ClusterSettings):
    """With those that only `kvrelay serve` has."""

    ray_address: str | None = Field(
        default=None, min_length=1, description="Run on this Ray cluster: its head's HOST:PORT, or auto."
    )
    deployment: str = Field(default="kvrelay", pattern=r"^[\w.-]{1,64}$", description="Its name on Ray.")
    detach: bool = Field(
        default=False, description="On Ray, go on after this command ends, until `kvrelay down`."
    )
    coordinators: int = Field(
        default=1, ge=1, le=64, description="How many run on Ray. Each further one takes the next ports."
    )
    coordinator_resources: types.Resources = Field(
        default={},
        description="What Ray reserves for each, as in '{CPU: 2}'. Default: a place, from the head on.",
    )


_Settings = TypeVar("_Settings", bound=ClusterSettings)


def read_settings(**values: Any) -> ClusterSettings:
    return check_settings(ClusterSettings, values)


def check_settings(kind: type[_Settings], values: Mapping[str, Any]) -> _Settings:
    """Checks settings as a user gave them. None means the default."""
    try:
        return kind(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        faults: dict[str, str] = {}  # the first of each setting
        for problem in error.errors():
            first, *inner = map(str, problem["loc"])
            name = f"{'.'.join(inner)} in {flag_of(first)}" if inner else flag_of(first)
            faults.setdefault(first, explain(problem, name, list(kind.model_fields)))
        raise StartupError("\n".join(faults.values())) from None


def explain(problem: ErrorDetails, name: str, top_keys: Sequence[str]) -> str:
    """What is wrong with the setting that the user knows as `name`, with the nearest that is right."""
    *outer, key = map(str, problem["loc"])
    if problem["type"] == "extra_forbidden":
        if outer and key in (*top_keys, "nodes", "replicas"):
            instead = key if key in top_keys else f"{outer[-1]}_nodes"
            instead = own if (own := f"{outer[-1]}_{key}") in top_keys else instead
            return f"{key!r} cannot be set in {'.'.join(outer)}. Set {instead} at the top."
        if not outer and key in Pools.model_fields:
            return f"there is no setting {key!r}. Use '{key}_nodes', or put it under 'pools'."
        keys = (top_keys, Pools.model_fields, PoolSettings.model_fields)[len(outer)]
        nearest = difflib.get_close_matches(key, keys, n=1, cutoff=0)[0]
        within = f" in {'.'.join(outer)}" if outer else ""
        return f"there is no setting {key!r}{within}. The nearest is {nearest!r}."
    value, rule = problem["input"], problem["msg"].removeprefix("Value error, ")
    if problem["type"] in ("model_type", "dict_type"):
        rule = "It must hold keys and values, as in {key: value}"
    elif problem["type"] == "literal_error":
        choices = re.findall(r"'(.+?)'", rule)
        meant = "cuda" if str(value).lower() == "gpu" else str(value)  # by its letters, it is nearest to npu
        rule += "".join(f". The nearest is {each!r}" for each in difflib.get_close_matches(meant, choices, 1))
        if key == "quantization":
            rule += ". A quantised checkpoint needs no flag, if docs/reference/models.md lists its format"
    # A line that is indented too far may bring a secret along.
    shown = "a table" if isinstance(value, dict) else repr(value)
    if isinstance(value, tuple) and len(value) == 1:  # a flag that may be repeated
        shown = repr(value[0])
    return f"{name} is {shown}. {rule.replace('Input should', 'It must').partition(', unable')[0]}."
