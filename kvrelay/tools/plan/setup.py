"""What a simulation is given: each pool's nodes and the targets, and how many nodes each pool has."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from kvrelay.tools.loadgen.goodput import ENOUGH
from kvrelay.tools.loadgen.summary import Targets
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.traces import TraceRequest
from kvrelay_common.cost_model.model import LinkCost, StepLoad
from kvrelay_common.cost_model.profile import CostProfile
from kvrelay_common.cost_model.token_budget import TokenBudget
from kvrelay_proto.errors import Reason, RelayError
from node_runtime.scheduler.draft_lengths import MOST_VERIFIED, Offer, StepPrices, choose_lengths
from node_runtime.scheduler.output import Speculation

# A gRPC call from one process to another and back, as measured beside an H100.
_CALL_SECONDS = 0.001
_BLOCKS_A_REQUEST = 8
_BLOCKS_A_POOL = 512
_BLOCKS_A_WINDOW_OR_STATE = 8
_LARGEST_BLOCK = 512
# A GPU's part of a quarter of the 2 TiB that a host of eight usually has.
_DEFAULT_HOST_GIB = 64
_PLANNED_DRAFTS = 4


@dataclass(frozen=True, slots=True)
class PoolSizes:
    prompt_nodes: int
    decode_nodes: int
    split: str
    # Two baselines to compare with: steps of a fixed size, and a router that is blind to the caches.
    chunk_tokens: int | None = None
    cache_aware: bool = True

    @classmethod
    def of(cls, nodes: int, prompt_nodes: int, split: str) -> PoolSizes:
        return cls(prompt_nodes, nodes - prompt_nodes, split if prompt_nodes else "never")

    @property
    def nodes(self) -> int:
        return self.prompt_nodes + self.decode_nodes


class TierSizes(NamedTuple):
    host_cache_gib: float | None = 0.0  # of each replica; None stands for what a node takes by default
    disk_cache_gib: float = 0.0  # of each host

    def host_bytes(self, gpus: int) -> int:
        return int(2**30 * (_DEFAULT_HOST_GIB * gpus if self.host_cache_gib is None else self.host_cache_gib))


class Drafting(NamedTuple):
    """Speculative decoding, as a node's scheduler would choose it."""

    draft_acceptance: float = 0.0  # the chance of a draft, if those before it were accepted
    drafter_cost: float = 0.0  # of one draft for every stream, as a share of a plain step

    def time_share(self, budget: TokenBudget, load: StepLoad, step_tokens: int) -> float:
        """The time in which a step's streams each get a token, as a share of that without drafts."""
        rows, room = load.rows, min(MOST_VERIFIED, step_tokens) - load.rows
        if not self.draft_acceptance or load.tokens > rows or room <= 0:
            return 1.0
        speculation = Speculation(
            "mtp", _PLANNED_DRAFTS, MOST_VERIFIED, step_tokens, pass_share=self.drafter_cost
        )
        prices = StepPrices(budget, speculation, rows, load.context, 0)
        lengths = choose_lengths([Offer([self.draft_acceptance] * _PLANNED_DRAFTS, [])] * rows, room, prices)
        tokens = sum(self.draft_acceptance**depth for length in lengths for depth in range(length + 1))
        return prices.seconds(sum(lengths), max(lengths)) / prices.seconds() * rows / tokens


@dataclass(frozen=True, slots=True)
class Setup:
    profile: CostProfile  # of the decode nodes, and of prompt nodes that have none of their own
    targets: Targets
    link: LinkCost  # each GPU's port, in each direction. The latency is that of a call
    block_size: int
    max_model_len: int
    prompt_profile: CostProfile | None = None
    on_target: float = ENOUGH  # the share of requests that must meet the targets
    tiers: TierSizes = field(default_factory=TierSizes)
    drafting: Drafting = field(default_factory=Drafting)

    @property
    def prompt(self) -> CostProfile:
        """A prompt node's profile, in the simulation's blocks."""
        return _in_blocks_of(self.prompt_profile or self.profile, self.block_size)

    @property
    def decode(self) -> CostProfile:
        return _in_blocks_of(self.profile, self.block_size)

    @property
    def token_limit(self) -> int:
        return min(self.max_model_len, self.decode.tokens_held)

    @property
    def gpu_step(self) -> int:
        """The number of GPUs in any pools is a multiple of this."""
        return math.gcd(*self.node_gpus)

    def gpus(self, pools: PoolSizes) -> int:
        prompt, decode = self.node_gpus
        return pools.prompt_nodes * prompt + pools.decode_nodes * decode

    def fewest_gpus(self, split: str) -> int:
        return self.gpus(PoolSizes(int(split == "always"), 1, split))

    def family(self, gpus: int, split: str) -> list[PoolSizes]:
        """All pools that leave no room for a further node in so many GPUs, by their prompt nodes."""
        prompt, decode = self.node_gpus
        family = [PoolSizes(0, gpus // decode, "never")] if split != "always" and gpus >= decode else []
        for count in range(1, (gpus - decode) // prompt + 1) if split != "never" else ():
            decode_nodes, spare = divmod(gpus - count * prompt, decode)
            if spare < prompt:
                family.append(PoolSizes(count, decode_nodes, split))
        return family

    @property
    def node_gpus(self) -> tuple[int, int]:
        """Those of a prompt node and of a decode node."""
        return (self.prompt_profile or self.profile).devices, self.profile.devices


@dataclass(frozen=True, slots=True)
class Conditions:
    """What the user asks of any nodes."""

    targets: Targets
    link_gbps: float
    max_model_len: int | None = None
    block_size: int | None = None
    on_target: float = ENOUGH
    tiers: TierSizes = field(default_factory=TierSizes)
    drafting: Drafting = field(default_factory=Drafting)

    def set_up(
        self, asked: Workload, decode: CostProfile, prompt: CostProfile | None = None
    ) -> tuple[Setup, Workload]:
        """Also gives the requests that a node could finish."""
        if prompt and not (prompt.without_mtp and decode.without_mtp):  # the pools' caches must agree
            decode, prompt = decode.without_mtp or decode, prompt.without_mtp or prompt
        profiles = [decode, prompt] if prompt else [decode]
        longest = min(each.max_model_len for each in profiles)
        if self.max_model_len and self.max_model_len > longest:
            raise RelayError(
                Reason.BAD_REQUEST,
                f"--max-model-len {self.max_model_len} is more than the profile's {longest}. Lower it.",
            )
        limit = self.max_model_len or longest
        size = self.block_size or _coarse_block_size(profiles, asked.within(limit).requests or asked.requests)
        link = LinkCost(self.link_gbps * 1e9 / 8, _CALL_SECONDS)
        # A measured profile says nothing of its host, and a tier without reuse would only slow the search.
        has_default = decode.is_priced and asked.shares_prefixes
        tiers = (
            self.tiers
            if has_default
            else self.tiers._replace(host_cache_gib=self.tiers.host_cache_gib or 0.0)
        )
        setup = Setup(decode, self.targets, link, size, limit, prompt, self.on_target, tiers, self.drafting)
        workload = asked.within(setup.token_limit)
        if not workload.requests:
            raise RelayError(
                Reason.TOO_LONG,
                f"every request is longer than the {setup.token_limit:,} tokens that a node can take, "
                "so no size can serve them.",
            )
        return setup, workload


def _in_blocks_of(profile: CostProfile, size: int) -> CostProfile:
    scale = profile.block_size / size
    groups = tuple(
        replace(group, state_blocks=max(1, round(group.state_blocks * scale)))
        if group.state_blocks
        else group
        for group in profile.groups
    )
    blocks = profile.kv_blocks * profile.block_size // size
    return profile.model_copy(update={"block_size": size, "kv_blocks": blocks, "cache_groups": groups})


def _coarse_block_size(profiles: Sequence[CostProfile], requests: Sequence[TraceRequest]) -> int:
    """A simulation's time goes with the number of blocks, so long requests get larger ones."""
    largest = sum(each.prompt_tokens + each.output_tokens for each in requests) / len(requests)
    largest /= _BLOCKS_A_REQUEST
    for profile in profiles:
        largest = min(largest, profile.kv_blocks * profile.block_size / _BLOCKS_A_POOL)
        for group in profile.groups:
            if tokens := group.window or group.state_blocks * profile.block_size:
                largest = min(largest, tokens / _BLOCKS_A_WINDOW_OR_STATE)
    size = profiles[0].block_size
    while 2 * size <= min(largest, _LARGEST_BLOCK):
        size *= 2
    return size
