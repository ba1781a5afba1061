"""What a simulation is given: the hardware and the targets, and one way to divide the nodes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvrelay.tools.loadgen.summary import Targets
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.traces import TraceRequest
from kvrelay_common.cost_model.cache_shape import CacheShape, GroupSize
from kvrelay_common.cost_model.model import LinkCost
from kvrelay_common.cost_model.profile import CostProfile
from kvrelay_proto.errors import Reason, RelayError

# A gRPC call from one process to another and back, as measured beside an H100.
_CALL_SECONDS = 0.001
_BLOCKS_A_REQUEST = 8
_BLOCKS_A_POOL = 512
_BLOCKS_A_WINDOW_OR_STATE = 8
_LARGEST_BLOCK = 512


@dataclass(frozen=True, slots=True)
class Setup:
    profile: CostProfile
    targets: Targets
    link: LinkCost  # each node's port, in each direction. The latency is that of a call
    block_size: int
    max_model_len: int

    @property
    def kv_blocks(self) -> int:
        return self.profile.kv_blocks * self.profile.block_size // self.block_size

    @property
    def groups(self) -> tuple[GroupSize, ...]:
        """A state takes fewer of the simulation's larger blocks."""
        scale = self.profile.block_size / self.block_size
        return tuple(
            replace(group, state_blocks=max(1, round(group.state_blocks * scale)))
            if group.state_blocks
            else group
            for group in self.profile.groups
        )

    @property
    def cache(self) -> CacheShape:
        return CacheShape(self.groups, self.block_size)

    @property
    def token_limit(self) -> int:
        return min(self.max_model_len, self.cache.tokens_in(self.kv_blocks))


@dataclass(frozen=True, slots=True)
class Layout:
    prompt_nodes: int
    decode_nodes: int
    split: str
    # Two baselines to compare with: steps of a fixed size, and a router that is blind to the caches.
    chunk_tokens: int | None = None
    cache_aware: bool = True

    @classmethod
    def of(cls, nodes: int, prompt_nodes: int, split: str) -> Layout:
        return cls(prompt_nodes, nodes - prompt_nodes, split if prompt_nodes else "never")

    @property
    def nodes(self) -> int:
        return self.prompt_nodes + self.decode_nodes


def set_up(
    profile: CostProfile,
    asked: Workload,
    targets: Targets,
    link_gbps: float,
    max_model_len: int | None = None,
    block_size: int | None = None,
) -> tuple[Setup, Workload]:
    """Also gives the requests that a node could finish."""
    if max_model_len and max_model_len > profile.max_model_len:
        raise RelayError(
            Reason.BAD_REQUEST,
            f"--max-model-len {max_model_len} is more than the profile's {profile.max_model_len}. Lower it.",
        )
    limit = max_model_len or profile.max_model_len
    size = block_size or _coarse_block_size(profile, asked.within(limit).requests or asked.requests)
    setup = Setup(profile, targets, LinkCost(link_gbps * 1e9 / 8, _CALL_SECONDS), size, limit)
    workload = asked.within(setup.token_limit)
    if not workload.requests:
        raise RelayError(
            Reason.TOO_LONG,
            f"every request is longer than the {setup.token_limit:,} tokens that a node can take, "
            "so no size can serve them.",
        )
    return setup, workload


def _coarse_block_size(profile: CostProfile, requests: Sequence[TraceRequest]) -> int:
    """A simulation's time goes with the number of blocks, so long requests get larger ones."""
    mean = sum(each.prompt_tokens + each.output_tokens for each in requests) / len(requests)
    largest = min(mean / _BLOCKS_A_REQUEST, profile.kv_blocks * profile.block_size / _BLOCKS_A_POOL)
    for group in profile.groups:
        if tokens := group.window or group.state_blocks * profile.block_size:
            largest = min(largest, tokens / _BLOCKS_A_WINDOW_OR_STATE)
    size = profile.block_size
    while 2 * size <= min(largest, _LARGEST_BLOCK):
        size *= 2
    return size
