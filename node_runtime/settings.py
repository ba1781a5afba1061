"""How one node is configured. None leaves the choice to the device, the model or the coordinator."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

HEARTBEAT_SECONDS = 0.25
# However short the lease, a peer gets this long to answer before it is taken for silent.
_MIN_SILENCE_SECONDS = 2.0


@dataclass(frozen=True, slots=True)
class EngineSettings:
    backend: str = "native"
    device: str = "cpu"  # "cpu", "cuda:N" or "npu:N"
    dtype: str = "auto"
    load_format: str = "auto"
    block_size: int = 16
    kv_blocks: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float = 0.94
    enforce_eager: bool = False
    threads: int | None = None
    # Each rank's share of a device that several use: all that it may hold there, weights included.
    memory_budget_bytes: int | None = None
    rank: int = 0
    tensor_parallel_size: int = 1
    devices: tuple[str, ...] = ()  # of each rank, unless all are on `device`
    quantization: str | None = None  # "fp8", or None for the checkpoint's own
    kv_cache_dtype: str = "auto"  # or "fp8"

    @property
    def rank_devices(self) -> tuple[str, ...]:
        return tuple(self.devices) or (self.device,) * self.tensor_parallel_size

    def for_rank(self, rank: int) -> EngineSettings:
        return replace(self, rank=rank, device=self.rank_devices[rank])


@dataclass(frozen=True, slots=True)
class HostSettings:
    role: str  # "prompt" or "decode"
    join: tuple[str, ...] = ()  # coordinators, as HOST:GRPC_PORT or grpcs://HOST:GRPC_PORT
    node_id: str = ""
    cluster_id: int | None = None
    host: str = "127.0.0.1"
    port: int = 0
    # The first and last port that its gRPC and KV listeners may take. None takes any.
    port_range: tuple[int, int] | None = None
    advertise_host: str | None = None
    kv_transport: str = "auto"
    lease_seconds: float = 10.0
    drain_seconds: float = 120.0
    stall_seconds: float = 20.0
    itl_slo_ms: float | None = None  # None takes the coordinator's
    profiler_dir: str | None = None  # None leaves it to the environment
    log_format: str = "text"
    otlp_traces_endpoint: str | None = None
    cluster_token: str | None = field(default=None, repr=False)
    # False if the user gave no token: joining then presents one only to the user's own coordinators.
    trusts_join_addresses: bool = True
    tls_dir: str | None = None
    # For joining a coordinator that has TLS only for clients: its CA, or its own certificate.
    ssl_ca_certs: str | None = None
    ssl_certfile: str | None = None

    @property
    def silence_seconds(self) -> float:
        return max(self.lease_seconds, _MIN_SILENCE_SECONDS)

    @property
    def ports(self) -> range:
        first, last = self.port_range or (0, 0)
        return range(first, last + 1)
