"""What a model's cache groups take and move, for the router and the simulator, which hold no tensors."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from kvrelay_common.cache_sizes import CacheSizes
from kvrelay_common.cost_model.model import ReadLimit
from kvrelay_proto.layout import groups_of, tensor_bytes
from kvrelay_proto.v1.node_pb2 import KvLayout


@dataclass(frozen=True, slots=True)
class GroupSize:
    """One cache group: pages, or else a recurrent state. Bytes are those of all of a node's ranks."""

    token_bytes: int = 0
    window: int = 0
    state_bytes: int = 0
    state_blocks: int = 0


def group_sizes(layout: KvLayout) -> tuple[GroupSize, ...]:
    sizes = []
    for group in groups_of(layout):
        size = layout.width * sum(map(tensor_bytes, group.tensors))
        if group.state_blocks:
            sizes.append(GroupSize(state_bytes=size, state_blocks=group.state_blocks))
        else:
            sizes.append(GroupSize(size // layout.block_size, group.window))
    return tuple(sizes)


def read_limits(layout: KvLayout) -> tuple[ReadLimit, ...]:
    sizes: Counter[int] = Counter()
    for group in layout.groups:
        for tensor in () if group.state_blocks else group.tensors:
            sizes[group.window or tensor.top_k] += tensor_bytes(tensor)
    return tuple(ReadLimit(tokens, size / sizes.total()) for tokens, size in sorted(sizes.items()) if tokens)


class CacheShape(CacheSizes):
    groups: Sequence[GroupSize]

    def __init__(self, groups: Sequence[GroupSize], block_size: int) -> None:
        super().__init__(groups, block_size)
        self.is_plain = len(groups) == self.full_groups == 1

    def bytes_moved(self, start: int, end: int, total: int) -> int:
        """What a hand-off of `total` tokens moves for those from `start` to `end`. A state comes last."""
        size = 0
        for group in self.groups:
            first = max(start, total - group.window) if group.window else start
            size += group.token_bytes * max(0, end - first) + group.state_bytes * (end == total)
        return size

    def blocks_apart(self, tokens: int) -> int:
        """What each further choice of a prompt comes to hold for itself: its windows and its state."""
        return self.blocks_held(tokens) - self.full_groups * self.table_length(tokens)

    def tokens_held(self, blocks: int, sequences: int) -> int:
        """The total length of so many equal sequences that hold `blocks`, as far as those can show it."""
        left, groups = max(0, blocks - sequences * self.state_blocks) * self.block_size, self.paged_groups
        for window in self.windows:
            if groups == 1 or left <= groups * window * sequences:
                break
            left, groups = left - window * sequences, groups - 1
        return left // max(1, groups)
