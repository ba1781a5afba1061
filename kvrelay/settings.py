"""Every setting of a cluster, once. Flags, variables, cluster files and `LLM` arguments come from here."""

from __future__ import annotations

import contextlib
import difflib
import functools
import json
import os
import re
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    WithJsonSchema,
)
from pydantic_core import ErrorDetails

from kvrelay_common.auth import checked_secret
from kvrelay_proto.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECRET_SETTINGS = frozenset({"cluster_token", "api_key", "admin_key"})
# The settings that a client of a running cluster uses too.
CLIENT_SETTINGS = ("api_key", "admin_key", "ssl_ca_certs")
# Those that take one value or a list, and those whose flags add up to one table.
LIST_SETTINGS = ("api_key", "served_model_name")
TABLE_SETTINGS = ("pools", "coordinator_resources")
AUTOSCALER_SETTINGS = (
    *("autoscale", "autoscale_dry_run"),
    *("min_prompt_nodes", "max_prompt_nodes", "min_decode_nodes", "max_decode_nodes"),
    *("autoscale_after_seconds", "autoscale_idle_seconds", "autoscale_pause_seconds"),
)
PATH_SETTINGS = ("profiler_dir", "tls_dir", "ssl_certfile", "ssl_keyfile", "ssl_ca_certs")

_DTYPE_SPELLINGS = {
    "half": "float16",
    "fp16": "float16",
    "bf16": "bfloat16",
    "float": "float32",
    "fp32": "float32",
}


def _word(value: Any) -> Any:
    return value.strip().lower().replace("_", "-") if isinstance(value, str) else value


def _dtype(value: Any) -> Any:
    name = _word(str(value)).removeprefix("torch.")
    return _DTYPE_SPELLINGS.get(name, name)


def _fp8(value: Any) -> Any:
    name = _dtype(value)
    return "fp8" if name in ("fp8-e4m3", "float8-e4m3fn") else None if name == "none" else name


def _number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.strip().isdigit() else value


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _file(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


def _secret(value: Any, info: ValidationInfo) -> str | None:
    return None if value is None else checked_secret(value, flag_of(info.field_name or ""))


def _one_or_more(value: Any) -> Any:
    """A variable gives a list in JSON, since a key or a name may have commas and spaces."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        with contextlib.suppress(ValueError):
            value = json.loads(value)
    if isinstance(value, list | tuple):
        return value[0] if len(value) == 1 and isinstance(value[0], str) else tuple(value)
    return value


def _secrets(value: Any, info: ValidationInfo) -> str | tuple[str, ...] | None:
    value = _one_or_more(value)
    if not isinstance(value, tuple):
        return _secret(value, info)
    return tuple(checked_secret(each, flag_of(info.field_name or "")) for each in value or [""])


def _names(value: Any) -> Any:
    value = _one_or_more(value)
    names = value if isinstance(value, tuple) else [value]
    if value not in (None, "") and not (names and all(isinstance(each, str) and each for each in names)):
        raise ValueError("It must be a name, or a list of names")
    return value


def as_tuple(value: str | Sequence[str] | None) -> tuple[str, ...]:
    """The values of one of LIST_SETTINGS."""
    return tuple(dict.fromkeys([value] if isinstance(value, str) else value)) if value else ()


def _ports(value: Any) -> tuple[int, int] | None:
    if value is None:
        return None
    text = "-".join(map(str, value)) if isinstance(value, list | tuple) else str(value)
    found = re.fullmatch(_PORT_RANGE, text.strip())
    if not found or not 0 < int(found[1]) < int(found[2]) <= 65535:
        raise ValueError("It must be FIRST-LAST, as in 20000-20099, with two ports for each rank of a host")
    return int(found[1]), int(found[2])


def _table(value: Any) -> Any:
    """A flag or variable gives it in YAML or JSON, and a repeated flag as a tuple of those."""
    if isinstance(value, tuple):
        return functools.reduce(_merged, map(_table, value), {})
    if not isinstance(value, str):
        return value
    import yaml

    try:
        return yaml.load(value, yaml.BaseLoader)
    except yaml.YAMLError:
        return value


def _merged(first: Any, second: Any) -> Any:
    if not isinstance(first, dict) or not isinstance(second, dict):
        return first if isinstance(second, dict) else second  # what is no table is kept, to be reported
    return first | {key: _merged(first[key], each) if key in first else each for key, each in second.items()}


def _ray_names(resources: dict[str, float]) -> dict[str, float]:
    """Ray would take `gpu` for a custom resource, and wait for it for ever."""
    own = {"cpu": "CPU", "gpu": "GPU", "npu": "NPU", "memory": "memory"}
    named = {own.get(name.lower(), name): amount for name, amount in resources.items()}
    for name in ("GPU", "NPU"):
        if named.get(name, 0) > 1:
            raise ValueError(f"It counts for each of a node's ranks, so {name} must be at most 1")
    return named


_MOST_RANKS = 64
_PORT_RANGE = r"^([0-9]{1,5}) *[-–:] *([0-9]{1,5})$"
_STRICT = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)
_Word = BeforeValidator(_word)
_File = Annotated[Annotated[str, Field(min_length=1)] | None, BeforeValidator(_file)]
_Secret = Annotated[str | None, BeforeValidator(_secret)]
_Transport = Annotated[Literal["auto", "cuda-ipc", "shm", "tcp", "nixl"], _Word]
_Ports = Annotated[
    tuple[int, int] | None,
    BeforeValidator(_ports),
    WithJsonSchema({"type": "string", "pattern": _PORT_RANGE}),
]
_Resources = Annotated[
    dict[str, Annotated[float, Field(ge=0)]], BeforeValidator(_table), AfterValidator(_ray_names)
]


class PoolSettings(BaseModel):
    """What may differ between the pools. Each key takes the place of the cluster's."""

    model_config = _STRICT

    resources: _Resources = Field(
        default={},
        description="What Ray reserves for a node, besides or in place of 1 CPU and 1 GPU or NPU a rank.",
    )
    kv_blocks: int | None = Field(default=None, ge=1)
    gpu_memory_utilization: float | None = Field(default=None, gt=0, le=1)
    enforce_eager: bool | None = None
    max_num_seqs: int | None = Field(default=None, ge=1, le=4096)
    max_num_batched_tokens: int | None = Field(default=None, ge=1)
    kv_transport: _Transport | None = None
    lease_seconds: float | None = Field(default=None, ge=0.01)
    stall_seconds: float | None = Field(default=None, gt=0)
    port_range: _Ports = None


class Pools(BaseModel):
    model_config = _STRICT

    prompt: PoolSettings = PoolSettings()
    decode: PoolSettings = PoolSettings()

    def of(self, role: str) -> PoolSettings:
        return self.prompt if role == "prompt" else self.decode


class ClusterSettings(BaseModel):
    model_config = _STRICT

    model: str = Field(DEFAULT_MODEL, min_length=1, description="A Hugging Face name, a folder or a preset.")
    revision: str | None = Field(None, description="The model's branch, tag or commit on the hub.")
    load_format: Annotated[Literal["auto", "dummy"], _Word] = Field(
        "auto", description="auto reads the weights; dummy makes random ones."
    )
    served_model_name: Annotated[str | tuple[str, ...] | None, BeforeValidator(_names)] = Field(
        None, description="The name that requests use. Repeat it for several. Default: the model."
    )

    prompt_nodes: int | None = Field(
        None, ge=0, le=1024, description="Default: 1 on a CPU, 0 on one GPU, half of several GPUs."
    )
    decode_nodes: int | None = Field(
        None, ge=1, le=1024, description="Default: 1, or the GPUs that the prompt nodes leave."
    )
    split: Annotated[Literal["auto", "always", "never"], _Word] = Field(
        "auto", description="Which prompts go to a prompt node: auto (by predicted cost), always or never."
    )
    pools: Annotated[Pools, BeforeValidator(_table)] = Field(
        Pools(), description="Settings for one pool, as in '{decode: {max_num_seqs: 128}}'."
    )

    ttft_slo_ms: float = Field(2000.0, gt=0, description="The target for the time to the first token.")
    itl_slo_ms: float = Field(
        100.0, gt=0, description="The target for the time between tokens. It bounds steps."
    )

    autoscale: bool = Field(False, description="Switch, add and drain nodes to meet the two targets.")
    autoscale_dry_run: bool = Field(False, description="Say what --autoscale would do, and change nothing.")
    min_prompt_nodes: int | None = Field(
        None, ge=0, le=1024, description="The autoscaler's fewest. Default: it keeps the last one."
    )
    max_prompt_nodes: int | None = Field(None, ge=0, le=1024, description="The autoscaler's most.")
    min_decode_nodes: int = Field(1, ge=1, le=1024, description="The autoscaler's fewest.")
    max_decode_nodes: int | None = Field(None, ge=1, le=1024, description="The autoscaler's most.")
    autoscale_after_seconds: float = Field(
        8.0, ge=1, description="How long a pool must miss its target before it gets a node."
    )
    autoscale_idle_seconds: float = Field(
        120.0, ge=1, description="How long a pool must have a node to spare before that is drained."
    )
    autoscale_pause_seconds: float = Field(
        300.0, ge=0, description="How long the autoscaler rests after scale, drain, role or rollout."
    )

    backend: Annotated[Literal["native", "trtllm"], _Word] = Field(
        "native", description="native, or trtllm for TensorRT-LLM."
    )
    device: Annotated[Literal["auto", "cpu", "cuda", "npu"], _Word] = Field(
        "auto", description="auto, cpu, cuda or npu."
    )
    dtype: Annotated[Literal["auto", "float32", "float16", "bfloat16"], BeforeValidator(_dtype)] = Field(
        "auto", description="float32, float16 or bfloat16. auto is float32 on a CPU, and 16 bits on a GPU."
    )
    quantization: Annotated[Literal["fp8"] | None, BeforeValidator(_fp8)] = Field(
        None,
        description="fp8 quantises weights as they load, and activations. Default: as the checkpoint is.",
    )
    kv_cache_dtype: Annotated[Literal["auto", "fp8"], BeforeValidator(_fp8)] = Field(
        "auto", description="auto keeps KV in --dtype; fp8 keeps a byte for each number."
    )
    tensor_parallel_size: int = Field(
        1, ge=1, le=_MOST_RANKS, description="Devices that share a node's model, or processes on a CPU."
    )
    prompt_tensor_parallel_size: int | None = Field(
        None, ge=1, le=_MOST_RANKS, description="The same for prompt nodes. Default: --tensor-parallel-size."
    )
    decode_tensor_parallel_size: int | None = Field(
        None, ge=1, le=_MOST_RANKS, description="The same for decode nodes. Default: --tensor-parallel-size."
    )
    block_size: Annotated[Literal[16, 32, 64, 128] | None, BeforeValidator(_number)] = Field(
        None, description="Tokens in a KV block: 16, 32, 64 or 128. Default: 16, or 128 on an NPU."
    )
    kv_blocks: int | None = Field(None, ge=1, description="KV blocks a node. Default: from free memory.")
    gpu_memory_utilization: float = Field(
        0.94, gt=0, le=1, description="The share of a GPU's memory that its nodes use together."
    )
    enforce_eager: bool = Field(False, description="Use no CUDA graphs.")
    max_model_len: int | None = Field(
        None, ge=2, description="Most tokens in a prompt and its answer. Default: the model's, or the pool's."
    )
    max_num_seqs: int | None = Field(
        None, ge=1, le=4096, description="Most sequences in a batch. Default: 256 on a GPU, 64 on a CPU."
    )
    max_num_batched_tokens: int | None = Field(
        None, ge=1, description="Most tokens in a step. Default: 8192 on a GPU, 512 on a CPU."
    )
    kv_transport: _Transport = Field(
        "auto", description="auto, cuda-ipc, shm, tcp or nixl. A link that cannot use it falls back to tcp."
    )
    lease_seconds: float = Field(
        10.0, ge=0.01, description="How long a prompt node keeps KV for a reader that has gone quiet."
    )
    profiler_dir: Annotated[str | None, BeforeValidator(_path)] = Field(
        None,
        description="Allows profiling, and takes its traces. "
        "Default: KVRELAY_TORCH_PROFILER_DIR or VLLM_TORCH_PROFILER_DIR.",
    )
    node_wait_seconds: float = Field(
        30.0, ge=0, description="How long a request waits when no decode node is ready."
    )
    drain_seconds: float = Field(
        120.0,
        ge=0,
        description="How long a node or coordinator that is told to stop may go on with its requests.",
    )
    stall_seconds: float = Field(
        20.0, gt=0, description="A node exits if a step shows no progress for this long."
    )
    max_restarts: int = Field(
        4, ge=0, description="How often in a row a node that keeps crashing is restarted before it is failed."
    )

    host: str = Field(
        "127.0.0.1",
        min_length=1,
        description="The address to listen on. Any but loopback needs --api-key or --cluster-token.",
    )
    port: int = Field(8000, ge=0, le=65535, description="The HTTP port. 0 takes a free one.")
    grpc_port: int = Field(50051, ge=0, le=65535, description="The gRPC port. 0 takes a free one.")
    port_range: _Ports = Field(None, description="The ports that nodes take, as FIRST-LAST. Default: any.")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _Word] = Field(
        "info", description="debug, info, warning or error."
    )
    log_format: Annotated[Literal["text", "json"], _Word] = Field("text", description="text or json.")
    otlp_traces_endpoint: str | None = Field(
        None, min_length=1, description="The OpenTelemetry collector that gets one trace a request."
    )

    cluster_token: _Secret = Field(
        None,
        repr=False,
        description="A secret that guards joining, node calls and KV reads. Default: a made one.",
    )
    api_key: Annotated[str | tuple[str, ...] | None, BeforeValidator(_secrets)] = Field(
        None, repr=False, description="A secret that guards inference. Repeat it for several."
    )
    admin_key: _Secret = Field(
        None,
        repr=False,
        description="A secret that guards operations. Default: a made one, if there is an API key.",
    )
    tls_dir: _File = Field(
        None, description="A folder from `kvrelay certs`: TLS for clients, mutual TLS between nodes."
    )
    ssl_certfile: _File = Field(None, description="The certificate that HTTP and gRPC clients are shown.")
    ssl_keyfile: _File = Field(None, description="Its private key. Default: in the same file.")
    ssl_ca_certs: _File = Field(
        None, description="The CA by which nodes and clients check the coordinator's certificate."
    )

    def for_pool(self, role: str) -> ClusterSettings:
        own = self.pools.of(role).model_dump(exclude_none=True, exclude={"resources"})
        return self.model_copy(update=own | {"tensor_parallel_size": self.width_of(role)})

    def width_of(self, role: str) -> int:
        own = self.prompt_tensor_parallel_size if role == "prompt" else self.decode_tensor_parallel_size
        return own or self.tensor_parallel_size

    def roles_of_width(self, width: int) -> tuple[str, ...]:
        return tuple(role for role in ("prompt", "decode") if self.width_of(role) == width)

    def width_flag(self, role: str) -> str:
        own = f"{role}_tensor_parallel_size"
        return flag_of(own if getattr(self, own) else "tensor_parallel_size")


class ServeSettings(ClusterSettings):
    """With those that only `kvrelay serve` has."""

    ray_address: str | None = Field(
        None, min_length=1, description="Run on this Ray cluster: its head's HOST:PORT, or auto."
    )
    deployment: str = Field("kvrelay", pattern=r"^[\w.-]{1,64}$", description="Its name on Ray.")
    detach: bool = Field(False, description="On Ray, go on after this command ends, until `kvrelay down`.")
    coordinators: int = Field(
        1, ge=1, le=64, description="How many run on Ray. Each further one takes the next ports."
    )
    coordinator_resources: _Resources = Field(
        {}, description="What Ray reserves for each, as in '{CPU: 2}'. Default: a place, from the head on."
    )


_Settings = TypeVar("_Settings", bound=ClusterSettings)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_settings(**values: Any) -> ClusterSettings:
    return check_settings(ClusterSettings, values)


def check_settings(kind: type[_Settings], values: Mapping[str, Any]) -> _Settings:
    """Checks settings as a user gave them. None means the default."""
    try:
        return kind(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        first, *inner = map(str, problem["loc"])
        name = f"{'.'.join(inner)} in {flag_of(first)}" if inner else flag_of(first)
        raise StartupError(explain(problem, name, list(kind.model_fields))) from None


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
    # A line that is indented too far may bring a secret along.
    shown = "a table" if isinstance(value, dict) else repr(value)
    return f"{name} is {shown}. {rule.replace('Input should', 'It must').partition(', unable')[0]}."
