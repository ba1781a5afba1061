"""Which of a peer's ranks a rank reads its KV heads from."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1.node_pb2 import ExportedPool, KvLayout


@dataclass(frozen=True, slots=True)
class HeadSource:
    pool: ExportedPool
    heads: range  # those that are read from it, numbered within the whole model


def heads_of(layout: KvLayout) -> range:
    return range(layout.first_head, layout.first_head + layout.head_count)


def head_sources(own: KvLayout, peer: ExportedPool) -> list[HeadSource]:
    """Each head comes from one rank. Where several hold it, the reading ranks take them in turn."""
    pools = [peer, *peer.other_ranks]

    def holder(head: int) -> int:
        holders = [rank for rank, pool in enumerate(pools) if head in heads_of(pool.layout)]
        if not holders:
            raise RelayError(Reason.INCOMPATIBLE, f"none of the source's ranks holds KV head {head}.")
        return holders[own.rank % len(holders)]

    runs = [(rank, list(heads)) for rank, heads in itertools.groupby(heads_of(own), holder)]
    return [HeadSource(pools[rank], range(heads[0], heads[-1] + 1)) for rank, heads in runs]
