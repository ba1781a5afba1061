"""What the router knows of a node: numbers only, so that routing can be tested and simulated."""

from __future__ import annotations

import bisect
import dataclasses
import functools
from collections import Counter
from collections.abc import Callable, Container
from dataclasses import dataclass, field

from coordinator.routing.adapter_index import AdapterIndex
from coordinator.routing.cache_index import KeyUnion, TierIndex
from kvrelay_common.cache_sizes import first_live_block
from kvrelay_common.cost_model.cache_shape import CacheShape, GroupSize
from kvrelay_common.cost_model.link_meter import LinkMeter
from kvrelay_common.cost_model.model import CostModel, LinkCost
from kvrelay_common.cost_model.token_budget import SHARED_PREFILL_TOKENS, TokenBudget
from kvrelay_proto.block_hash import STATE_BIT, WINDOW_BIT

# For a node that reports no costs: roughly a mid-sized model on a GPU. Only the proportions matter.
_NOMINAL_BUDGET = TokenBudget(CostModel((1, 256, 8192), (0.006, 0.008, 0.18), context_seconds=4e-8))
# A new stream shares about this many steps with those that a node has.
_SHARED_STEPS = 64
# Past this share of the target or of the batch, a node's streams count more and more.
_CROWDED = 0.7
_CROWDING_WEIGHT = 20
# Of the KV that is still to come from prompt nodes, about this share is read in a new prompt's steps.
_ARRIVING_SHARE = 0.5
# Too little to outweigh a token, however many requests have been placed.
_TURN_LOAD = 1e-12
# Bytes a second, until a node has timed a load.
_HOST_RATE_GUESS, _DISK_RATE_GUESS = 25e9, 3e9


@dataclass(frozen=True, slots=True)
class Work:
    """What one request asks of a node."""

    prefill_tokens: int = 0
    streams: int = 0
    context_tokens: int = 0
    blocks: int = 0
    prefill_pairs: int = 0  # of a query and a key
    awaited_tokens: int = 0  # of the context, those that a prompt node has yet to hand over
    marks: tuple[int, ...] = ()  # the keys of the marked blocks that its prefill computes


@dataclass(eq=False, slots=True)
class NodeView:
    """After setting a field by hand, call `recompute`. The methods do."""

    epoch: int
    block_size: int
    max_model_len: int
    max_num_seqs: int
    step_tokens: int = 8192
    pipeline_depth: int = 1
    groups: tuple[GroupSize, ...] = (GroupSize(),)
    stages: int = 1  # its costs are one stage's, and its streams are divided among so many steps
    lockstep_replicas: int = 1  # whose steps all take as long as the longest, itself included
    # Nodes with the same `hardware` count as equally fast, whatever noise their fits have.
    hardware: str = ""
    # Nodes with the same `device_id` compete once their shares add up to more than 1.
    device_id: str = ""
    device_share: float = 1.0
    # Nodes with the same `machine` fetch prefixes from each other over `local_transport`. A node that has
    # none takes no part in fetches.
    machine: str = ""
    local_transport: str = ""
    # As the node last reported them.
    token_budget: TokenBudget = _NOMINAL_BUDGET
    unpinned_blocks: int = 0
    blocks_in_use: int = 0
    cached_keys: set[int] = field(default_factory=set)  # in its pool
    host_cache: TierIndex = field(default_factory=lambda: TierIndex(_HOST_RATE_GUESS))
    disk_cache: TierIndex = field(default_factory=lambda: TierIndex(_DISK_RATE_GUESS))
    adapters: AdapterIndex = field(default_factory=AdapterIndex)
    # The nodes that it can pull from, by epoch, and those that it has failed to link to.
    sources: dict[int, LinkMeter] = field(default_factory=dict)
    unreachable: set[int] = field(default_factory=set)
    # Work sent to it and not finished. Unlike a heartbeat, this does not lag during a burst.
    prefills: list[Work] = field(default_factory=list)
    prefill_tokens: int = 0
    prefill_pairs: int = 0
    computing: Counter[int] = field(default_factory=Counter)  # the prefills' marks
    streams: int = 0
    context_tokens: int = 0
    awaited_tokens: int = 0
    claimed_blocks: int = 0
    last_chosen: int = 0

    # These follow from the rest. They are kept, because a decision reads them on every node.
    cache: CacheShape = field(init=False)
    token_limit: int = field(init=False)  # the longest sequence that it could finish alone
    spare_blocks: int = field(init=False)
    queue_load: float = field(init=False)  # its prefills, in prompt tokens' worth of time
    stream_load: float = field(init=False)  # its streams, likewise
    load_order: float = field(init=False)  # both together, and among equals the last to be chosen is last
    decode_seconds: float = field(init=False)  # a step of its streams alone
    read_tokens: int = field(init=False)  # the context of such a step
    pressure: float = field(init=False)  # how much of the target, the batch or the pool its streams take
    slowdown: float = field(init=False)  # how many times longer a prefill takes beside its streams
    _pool_tokens: Callable[[int], int] = field(init=False)

    def __post_init__(self) -> None:
        self.cache = CacheShape(self.groups, self.block_size)
        self._pool_tokens = functools.lru_cache(maxsize=1)(self.cache.tokens_in)
        self.recompute()

    @property
    def is_measured(self) -> bool:
        return self.token_budget is not _NOMINAL_BUDGET

    @property
    def step_rows(self) -> int:
        """The streams in one of its steps."""
        return min(-(-min(self.streams, self.max_num_seqs) // self.stages), max(1, self.step_tokens - 1))

    def can_hold(self, tokens: int, choices: int) -> bool:
        return tokens <= self.token_limit and choices <= self.max_num_seqs

    def may_have_in_tier(self, key: int) -> bool:
        host, disk = self.host_cache, self.disk_cache
        return key in host.keys or key in disk.keys or bool(key & (host.mask | disk.mask))

    def cached_blocks(self, keys: list[int]) -> int:
        """The leading blocks whose pages need not be moved to it. A hand-off does not use its disk."""
        return self._leading_blocks(keys, self._keys_with(self.host_cache))

    def resumable_blocks(self, keys: list[int], tokens: int) -> int:
        """The leading blocks that it need not compute. Its windows and its state must be cached there too."""
        cached = self._keys_with(self.host_cache, self.disk_cache)
        blocks, cache, size = self._leading_blocks(keys, cached), self.cache, self.block_size
        has_windows = cache.windows and cache.full_groups
        if not (cache.state_blocks or has_windows):
            return blocks
        for count in range(min(blocks, (tokens - 1) // size), 0, -1):
            if cache.state_blocks and keys[count - 1] ^ STATE_BIT not in cached:
                continue
            ends = (count - 1, first_live_block(cache.windows[-1], count * size, size)) if has_windows else ()
            if all(keys[index] ^ WINDOW_BIT in cached for index in ends):
                return count
        return 0

    def load_of(self, keys: list[int], blocks: int) -> tuple[int, float]:
        """Of so many leading blocks that it has, the tokens that its tiers must load, and the seconds."""
        if not (blocks and (self.host_cache.keys or self.disk_cache.keys)):
            return 0, 0.0
        size, moved = self.block_size, self.cache.bytes_moved
        end = blocks * size
        in_pool = min(end, self._leading_blocks(keys, self.cached_keys) * size)
        on_host = min(end, self.cached_blocks(keys) * size)
        seconds = 0.0
        for tier, start, stop in (self.host_cache, in_pool, on_host), (self.disk_cache, on_host, end):
            seconds += moved(start, stop, end) / tier.bytes_per_second if start < stop else 0.0
        return end - in_pool, seconds

    def marked_blocks(self, start: int, end: int) -> range:
        """The few blocks between these tokens by which a prefill in its queue is recognised."""
        if self.cache.state_blocks:  # another prompt's pages are of no use without a state
            return range(0)
        stride = max(1, SHARED_PREFILL_TOKENS // self.block_size)
        first = start // self.block_size // stride * stride + stride - 1
        return range(first, end // self.block_size, stride)

    def link_from(self, source: NodeView) -> LinkCost:
        """A link that is not open yet is judged by the one in the other direction, or else guessed."""
        meter = self.sources.get(source.epoch) or source.sources.get(self.epoch)
        is_local = (self.machine, self.local_transport) == (source.machine, source.local_transport)
        return (meter or LinkMeter.for_transport(self.local_transport if is_local else "tcp")).cost

    def missing_tokens(self, tokens: int, cached: int, kept_blocks: int = 0) -> int:
        """The tokens of a new prompt for which it has no room, if each group keeps some blocks spare."""
        cache = self.cache
        if cache.is_plain:
            return max(0, tokens - cached - (self.spare_blocks - kept_blocks) * self.block_size)
        groups = max(1, cache.paged_groups)
        blocks = cache.blocks_held(tokens, cached // self.block_size) + groups * kept_blocks
        return max(0, blocks - self.spare_blocks) * self.block_size // groups

    def _keys_with(self, *tiers: TierIndex) -> set[int] | KeyUnion:
        used = [tier for tier in tiers if tier.keys]
        return KeyUnion(self.cached_keys, used) if used else self.cached_keys

    def _leading_blocks(self, keys: list[int], cached: set[int] | KeyUnion) -> int:
        """A node evicts a prompt's last blocks first, so a binary search finds the end of what it has."""
        if not self.cache.full_groups:
            return self._last_cached_window(keys, cached)
        in_pool, blocks = self.cached_keys, 0
        if keys and keys[0] in in_pool:
            blocks = bisect.bisect_left(keys, True, key=lambda key: key not in in_pool)
        if isinstance(cached, set) or cached.lacks(keys, blocks):
            return blocks
        return bisect.bisect_left(range(len(keys)), True, blocks, key=functools.partial(cached.lacks, keys))

    def _last_cached_window(self, keys: list[int], cached: Container[int]) -> int:
        """With windows alone, a prompt's first blocks are evicted first, and the last window is enough."""
        if not self.cache.windows:
            return len(keys)
        stride = max(1, self.cache.windows[0] // self.block_size)
        for last in (*range(len(keys) - 1, 0, -stride), 0) if keys else ():
            if keys[last] in cached:
                return bisect.bisect_left(keys, True, last, key=lambda key: key not in cached)
        return 0

    def add(self, work: Work, times: int = 1) -> None:
        if work.prefill_tokens:
            if times > 0:
                self.prefills.append(work)
            else:
                self.prefills.remove(work)
            self._count_marks(work, times)
        self.prefill_tokens += times * work.prefill_tokens
        self.prefill_pairs += times * work.prefill_pairs
        self.streams += times * work.streams
        self.context_tokens += times * work.context_tokens
        self.awaited_tokens += times * work.awaited_tokens
        self.claimed_blocks += times * work.blocks
        self.recompute()

    def _count_marks(self, work: Work, times: int) -> None:
        for key in work.marks:
            self.computing[key] += times
            if not self.computing[key]:
                del self.computing[key]

    def remove(self, work: Work) -> None:
        self.add(work, -1)

    def finish_prefill(self, work: Work) -> Work:
        """Returns what is left of the work, to be removed in its place."""
        if not work.prefill_tokens:
            return work
        self.prefills.remove(work)
        self._count_marks(work, -1)
        self.prefill_tokens -= work.prefill_tokens
        self.prefill_pairs -= work.prefill_pairs
        self.recompute()
        return dataclasses.replace(work, prefill_tokens=0, prefill_pairs=0, marks=())

    def finish_hand_off(self, work: Work) -> Work:
        """Returns what is left of the work, like `finish_prefill`."""
        rest = dataclasses.replace(work, awaited_tokens=0)
        if work.prefill_tokens:
            self.prefills[self.prefills.index(work)] = rest
        self.awaited_tokens -= work.awaited_tokens
        self.recompute()
        return rest

    def take_heartbeat(self, unpinned_blocks: int, blocks_in_use: int, max_num_seqs: int) -> None:
        figures = unpinned_blocks, blocks_in_use, max_num_seqs
        if figures != (self.unpinned_blocks, self.blocks_in_use, self.max_num_seqs):
            self.unpinned_blocks, self.blocks_in_use, self.max_num_seqs = figures
            self.recompute()

    def take_token_budget(self, token_budget: TokenBudget) -> None:
        self.token_budget = token_budget
        self.recompute()

    def context_of(self, tokens: int, streams: int) -> int:
        """What a step reads of streams that have so many tokens together. Only their mean is known."""
        costs = self.token_budget.costs
        return int(streams * costs.context(tokens / streams)) if costs.read_limits else tokens

    def recompute(self) -> None:
        token_budget, costs = self.token_budget, self.token_budget.costs
        token_seconds = costs.token_seconds
        self.token_limit = min(self.max_model_len, self._pool_tokens(self.unpinned_blocks))
        self.spare_blocks = self.unpinned_blocks - max(self.blocks_in_use, self.claimed_blocks)
        self.queue_load = self.prefill_tokens + self.prefill_pairs * costs.pair_seconds / token_seconds
        if self.streams <= 0:
            self.stream_load = self.decode_seconds = self.pressure = 0.0
            self.read_tokens, self.slowdown = 0, 1.0
            self.load_order = self.queue_load + self.last_chosen * _TURN_LOAD
            return
        rows = self.step_rows
        # Only the heartbeat shows how far the sequences have grown. A prompt in the queue is not read yet.
        held = max(self.context_tokens, self.cache.tokens_held(self.blocks_in_use, self.streams))
        unread = self.prefill_tokens + int((1 - _ARRIVING_SHARE) * self.awaited_tokens)
        context = self.read_tokens = self.context_of(max(0, held - unread), self.streams) // self.stages
        held = self.context_of(held, self.streams)
        self.decode_seconds = costs.step_seconds(rows, rows, context)
        mixed_tokens = max(1, token_budget.prompt_tokens(rows, context, self.step_tokens))
        self.slowdown = max(
            1.0, costs.step_seconds(rows + mixed_tokens, rows, context) / (mixed_tokens * token_seconds)
        )
        # A target that even one stream misses says nothing about which node is fuller.
        first = costs.curve_seconds[0]
        in_time = (self.decode_seconds - first) / max(token_budget.target_seconds - first, first)
        self.pressure = max(
            in_time,
            self.streams / max(1, self.max_num_seqs),
            1 - self.spare_blocks / max(1, self.unpinned_blocks),
        )
        step_load = self.streams + (costs.rows_seconds(rows) + held * costs.context_seconds) / token_seconds
        crowding = 1 + _CROWDING_WEIGHT * max(0.0, self.pressure - _CROWDED) ** 2
        self.stream_load = _SHARED_STEPS * step_load * crowding
        self.load_order = self.stream_load + self.slowdown * self.queue_load + self.last_chosen * _TURN_LOAD
