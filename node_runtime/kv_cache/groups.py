"""Packs the layers' caches into groups, and places them in one pool of equal blocks.

A sequence has one block table a group. Any group may take any block, so all share one memory budget and no
flag divides it. The pool is an array of bytes with the axes [plane, block, page].
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay_common.cache_sizes import first_live_block
from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime.kv_cache.spec import (
    AttentionSpec,
    CacheSpec,
    FullAttentionSpec,
    PagedSpec,
    SlidingWindowSpec,
    StateSpec,
)

# Packings are compared by the memory that a sequence of this length takes.
_TYPICAL_TOKENS = 8192
# Each group is another table to keep, so it must save this share of the memory.
_GROUP_COST = 0.003
_PAGE_BYTES_WITHOUT_ATTENTION = 1 << 16

_Paged = tuple[int, PagedSpec]  # with its layer


class CacheEntry(NamedTuple):
    """Where one cache of one layer lies.

    Its page for a block starts at `pool[page, block, offset]`. A state fills whole pages instead, from number
    `page` on, and page k of a sequence's state is `pool[k % planes, table[k // planes]]`.
    """

    layer: int
    spec: CacheSpec
    group: int
    page: int
    offset: int = 0


class CacheGroup(NamedTuple):
    """Caches that keep the same tokens, and so can share a block table."""

    entries: tuple[CacheEntry, ...] = ()
    window: int = 0  # unless it is 0, only the blocks of so many last tokens are kept
    state_blocks: int = 0  # unless it is 0, the table is this many blocks of recurrent state

    def first_live_block(self, tokens: int, block_size: int) -> int:
        return first_live_block(self.window, tokens, block_size)


@dataclass(frozen=True, slots=True)
class PoolPlan:
    """Groups that keep every token come first, then windows, and then at most one group of states."""

    groups: tuple[CacheGroup, ...]
    block_size: int
    planes: int
    page_bytes: int

    @property
    def block_bytes(self) -> int:
        return self.planes * self.page_bytes

    @property
    def entries(self) -> list[CacheEntry]:
        return [entry for group in self.groups for entry in group.entries]

    def entry(self, layer: int, spec: CacheSpec) -> CacheEntry:
        return next(each for each in self.entries if (each.layer, each.spec) == (layer, spec))

    def state_pages(self, spec: StateSpec) -> int:
        return -(-spec.nbytes // self.page_bytes)


def plan_pool(caches: Iterable[tuple[int, CacheSpec]], block_size: int) -> PoolPlan:
    """Takes each cache with the number of its layer. The groups are the same in any parallel layout."""
    by_window: dict[int, list[_Paged]] = {}
    states = []
    for layer, spec in caches:
        if isinstance(spec, StateSpec):
            states.append((layer, spec))
        else:
            window = spec.window if isinstance(spec, SlidingWindowSpec) else 0
            by_window.setdefault(window, []).append((layer, spec))
    return _place(_best_packing(by_window) if by_window else [], states, block_size)


def plan_stages(whole: PoolPlan, stages: Sequence[Collection[int]]) -> list[PoolPlan]:
    """Each pipeline stage's pool, given the numbers of its layers.

    One scheduler keeps the tables of all stages. So each has every group, perhaps with no entries, and a
    state takes as many blocks on all.
    """
    plans = []
    for layers in stages:
        own = [
            [(each.layer, each.spec) for each in group.entries if each.layer in layers]
            for group in whole.groups
        ]
        packed = [
            (group.window, [(layer, spec) for layer, spec in members if not isinstance(spec, StateSpec)])
            for group, members in zip(whole.groups, own, strict=True)
            if not group.state_blocks
        ]
        states = [(layer, spec) for layer, spec in own[-1] if isinstance(spec, StateSpec)]
        share = -(-whole.planes // len(stages)), whole.page_bytes
        plans.append(_place(packed, states, whole.block_size, share))
    if not whole.groups[-1].state_blocks:
        return plans
    state_blocks, paged = (
        max(plan.groups[-1].state_blocks for plan in plans if plan.groups),
        len(whole.groups) - 1,
    )
    return [
        dataclasses.replace(
            plan,
            groups=(
                *plan.groups[:paged],
                (*plan.groups, CacheGroup())[paged]._replace(state_blocks=state_blocks),
            ),
        )
        for plan in plans
    ]


def _place(
    packed: list[tuple[int, list[_Paged]]],
    states: list[tuple[int, StateSpec]],
    block_size: int,
    without_pages: tuple[int, int] = (1, _PAGE_BYTES_WITHOUT_ATTENTION),
) -> PoolPlan:
    """`without_pages` is the planes and the page size of a pool that holds only states."""
    sizes = [[spec.page_bytes(block_size) for _, spec in members] for _, members in packed]
    # Pages of one size get a plane each, which makes each layer's pages one contiguous array.
    is_even = len(set(itertools.chain(*sizes))) == 1
    if not any(sizes):
        planes, page_bytes = without_pages
    elif is_even:
        planes, page_bytes = max(map(len, sizes)), max(sizes)[0]
    else:
        planes, page_bytes = 1, max(map(sum, sizes))
        # Attention indexes its pages by whole vectors, so a block must be a whole number of each kind.
        specs = (spec for _, members in packed for _, spec in members if isinstance(spec, AttentionSpec))
        page_bytes += -page_bytes % math.lcm(*(spec.page_bytes(1) // spec.kv_heads for spec in specs))
    groups = []
    for number, (window, members) in enumerate(packed):
        starts = itertools.accumulate(sizes[number], initial=0)
        entries = [
            CacheEntry(layer, spec, number, *divmod(start, page_bytes))
            for (layer, spec), start in zip(members, starts, strict=False)
        ]
        groups.append(CacheGroup(tuple(entries), window))
    if states:
        entries, page = [], 0
        for layer, state in states:
            entries.append(CacheEntry(layer, state, len(groups), page))
            page += -(-state.nbytes // page_bytes)
        groups.append(CacheGroup(tuple(entries), state_blocks=-(-page // planes)))
    return PoolPlan(tuple(groups), block_size, planes, page_bytes)


def layout_plan(layout: KvLayout) -> PoolPlan:
    """The pool that a layout on the wire describes."""
    spec = FullAttentionSpec(
        layout.head_count,
        layout.head_dim,
        layout.dtype,
        first_head=layout.first_head,
        total_heads=layout.kv_heads,
    )
    return plan_pool([(layer, spec) for layer in range(layout.layers)], layout.block_size)


def _best_packing(by_window: dict[int, list[_Paged]]) -> list[tuple[int, list[_Paged]]]:
    """Tries as a block's size each total that the leading caches of one window add up to."""
    sizes = [[spec.whole_token_bytes for _, spec in members] for members in by_window.values()]
    largest = max(map(max, sizes))
    totals = {total for each in sizes for total in itertools.accumulate(each) if total >= largest}

    def pack(room: int) -> list[tuple[int, list[_Paged]]]:
        return [(window, run) for window in sorted(by_window) for run in _runs(by_window[window], room)]

    def cost(room: int) -> float:
        kept = [min(window or _TYPICAL_TOKENS, _TYPICAL_TOKENS) for window, _ in pack(room)]
        return room * sum(kept) * (1 + _GROUP_COST * len(kept))

    return pack(min(sorted(totals | {largest}), key=cost))


def _runs(members: Sequence[_Paged], room: int) -> list[list[_Paged]]:
    runs: list[list[_Paged]] = []
    left = 0
    for layer, spec in members:
        if spec.whole_token_bytes > left:
            runs.append([])
            left = room
        runs[-1].append((layer, spec))
        left -= spec.whole_token_bytes
    if len({spec.whole_token_bytes for _, spec in members}) > 1:
        return runs
    # Equal caches are dealt in turn, so that a pipeline stage has its share of each group.
    return [list(members[first :: len(runs)]) for first in range(len(runs))]
