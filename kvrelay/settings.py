"""Every setting of a cluster, once. Flags, KVRELAY_* variables and `LLM` arguments all come from here."""

from __future__ import annotations

import difflib
import os
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, ValidationInfo

from kvrelay_proto.access import checked_secret
from kvrelay_proto.errors import StartupError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SECRET_SETTINGS = frozenset({"cluster_token", "api_key", "admin_key"})
# The settings that a client of a running cluster uses too.
CLIENT_SETTINGS = ("api_key", "admin_key", "ssl_ca_certs")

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


def _number(value: Any) -> Any:
    return int(value) if isinstance(value, str) and value.strip().isdigit() else value


def _path(value: Any) -> Any:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _file(value: Any) -> Any:
    return os.path.expanduser(value) if isinstance(value, str | os.PathLike) else value  # noqa: PTH111


def _secret(value: Any, info: ValidationInfo) -> str | None:
    return None if value is None else checked_secret(value, flag_of(info.field_name or ""))


_Word = BeforeValidator(_word)
_File = Annotated[Annotated[str, Field(min_length=1)] | None, BeforeValidator(_file)]
_Secret = Annotated[str | None, BeforeValidator(_secret)]


class ClusterSettings(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)

    model: str = Field(DEFAULT_MODEL, min_length=1, description="A Hugging Face name, a folder or a preset.")
    revision: str | None = Field(None, description="The model's branch, tag or commit on the hub.")
    load_format: Annotated[Literal["auto", "dummy"], _Word] = Field(
        "auto", description="auto reads the weights; dummy makes random ones."
    )
    served_model_name: str | None = Field(None, description="The name that requests use. Default: the model.")

    prompt_nodes: int | None = Field(
        None, ge=0, le=1024, description="Default: 1 on a CPU, 0 on one GPU, half of several GPUs."
    )
    decode_nodes: int | None = Field(
        None, ge=1, le=1024, description="Default: 1, or the GPUs that the prompt nodes leave."
    )
    split: Annotated[Literal["auto", "always", "never"], _Word] = Field(
        "auto", description="Which prompts go to a prompt node: auto (all but short ones), always or never."
    )

    ttft_slo_ms: float = Field(2000.0, gt=0, description="The target for the time to the first token.")
    itl_slo_ms: float = Field(100.0, gt=0, description="The target for the time between tokens.")

    backend: Annotated[Literal["native", "trtllm"], _Word] = Field(
        "native", description="native, or trtllm for TensorRT-LLM."
    )
    device: Annotated[Literal["auto", "cpu", "cuda", "npu"], _Word] = Field(
        "auto", description="auto, cpu, cuda or npu."
    )
    dtype: Annotated[Literal["auto", "float32", "float16", "bfloat16"], BeforeValidator(_dtype)] = Field(
        "auto", description="float32, float16 or bfloat16. auto is float32 on a CPU, and 16 bits on a GPU."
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
    kv_transport: Annotated[Literal["auto", "cuda-ipc", "shm", "tcp", "nixl"], _Word] = Field(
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
        description="The address to listen on. Any but loopback needs --cluster-token.",
    )
    port: int = Field(8000, ge=0, le=65535, description="The HTTP port. 0 takes a free one.")
    grpc_port: int = Field(50051, ge=0, le=65535, description="The gRPC port. 0 takes a free one.")
    log_level: Annotated[Literal["debug", "info", "warning", "error"], _Word] = Field(
        "info", description="debug, info, warning or error."
    )
    log_format: Annotated[Literal["text", "json"], _Word] = Field("text", description="text or json.")
    otlp_traces_endpoint: str | None = Field(
        None, min_length=1, description="The OpenTelemetry collector that gets one trace a request."
    )

    cluster_token: _Secret = Field(
        None, repr=False, description="A secret that guards joining, node calls and KV reads."
    )
    api_key: _Secret = Field(None, repr=False, description="A secret that guards inference.")
    admin_key: _Secret = Field(
        None, repr=False, description="A secret that guards operations. Default: the API key."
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
        return self


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def read_settings(**values: Any) -> ClusterSettings:
    """Checks settings as a user gave them. None means the default."""
    try:
        return ClusterSettings(**{name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        if problem["type"] == "extra_forbidden":
            nearest = difflib.get_close_matches(name, ClusterSettings.model_fields, n=1, cutoff=0)[0]
            raise StartupError(f"there is no setting {name!r}. The nearest is {nearest!r}.") from None
        rule = problem["msg"].replace("Input should", "It must")
        raise StartupError(f"{flag_of(name)} is {values[name]!r}. {rule}.") from None
