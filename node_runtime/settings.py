"""One node's settings: the cluster's shared sections, and what the launcher chooses for this node."""

from __future__ import annotations

import socket

from kvrelay_common.settings.sections import DEFAULT_BLOCK_SIZE, EngineSection, NodeSection, ServerSection
from kvrelay_common.settings.speculation import NO_SPECULATION
from kvrelay_common.settings.types import Speculative

HEARTBEAT_SECONDS = 0.25
# However short the lease, a peer gets this long to reply before it counts as silent.
_MIN_SILENCE_SECONDS = 2.0


class EngineSettings(EngineSection):
    """None leaves a choice to the device or the model."""

    device: str = "cpu"  # "cpu", "cuda:N" or "npu:N"
    devices: tuple[str, ...] = ()  # one for each rank on this host, or none if all ranks are on `device`
    rank: int = 0
    block_size: int = DEFAULT_BLOCK_SIZE
    threads: int | None = None
    speculative_config: Speculative = NO_SPECULATION  # a cluster's own default is to speculate
    download_dir: str | None = None  # for a drafter
    # The most that each rank may hold on a device that it shares, weights included.
    memory_budget_bytes: int | None = None

    @property
    def rank_devices(self) -> tuple[str, ...]:
        return self.devices or (self.device,) * self.layout.host_ranks

    @property
    def shares_devices(self) -> bool:
        return len(set(self.rank_devices)) < self.layout.host_ranks

    @property
    def pool_tokens(self) -> int | None:
        """The most tokens that the pool can hold in every layer, if a setting gives its size."""
        blocks = self.kv_blocks or (self.kv_tokens and -(-self.kv_tokens // self.block_size))
        return blocks and blocks * self.block_size

    def for_rank(self, rank: int) -> EngineSettings:
        return self.replace(rank=rank, device=self.rank_devices[rank % self.layout.host_ranks])

    def is_lora_target(self, module: str) -> bool:
        wanted = self.lora_target_modules
        return not wanted or any(module.endswith(f".{name}") for name in wanted)


class HostSettings(NodeSection, ServerSection):
    role: str  # "prompt" or "decode"
    join: tuple[str, ...] = ()  # coordinators, as HOST:GRPC_PORT or grpcs://HOST:GRPC_PORT
    node_id: str = ""
    cluster_id: int | None = None
    port: int = 0
    # The first and last port that its gRPC and KV listeners may take. None takes any.
    port_range: tuple[int, int] | None = None
    advertise_host: str | None = None
    itl_slo_ms: float | None = None  # None takes the coordinator's
    # False if the user gave no token. The node then sends a generated one only to its user's coordinators.
    trusts_join_addresses: bool = True
    # For a node that spans hosts: this one's number, and where the others join the first.
    node_rank: int = 0
    master_addr: str = ""
    master_port: int = 0

    @property
    def advertised_host(self) -> str:
        return self.advertise_host or (socket.gethostname() if self.host in ("0.0.0.0", "::") else self.host)

    @property
    def silence_seconds(self) -> float:
        return max(self.lease_seconds, _MIN_SILENCE_SECONDS)

    @property
    def ports(self) -> range:
        first, last = self.port_range or (0, 0)
        return range(first, last + 1)
