"""Whatever the tensor-parallel sizes and page orders, each rank gets its own heads of the right blocks."""

import asyncio
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay_proto.errors import RelayError
from kvrelay_proto.layout import ASCEND_ORDER, POOL_AXES, block_bytes
from kvrelay_proto.v1.node_pb2 import ExportedPool, KvLayout
from node_runtime.kv_transfer import transports
from node_runtime.kv_transfer.block_reader import LocalPool, head_sources, heads_of, open_block_reader
from node_runtime.kv_transfer.transports import Reader, Region
from node_runtime.profiling.marks import Marks

BLOCKS = 5


class CountingReader(Reader):
    name = "counting"

    def __init__(self, source, target):
        super().__init__(source.extent, target)
        self.memory, self.moved = source.bytes, 0

    def _copy(self, spans, target):
        for source, place, length in zip(spans.sources, spans.targets, spans.lengths, strict=True):
            target.bytes[place : place + length] = self.memory[source : source + length]
            self.moved += length

    def _release(self):
        pass


def layout_of(heads, tp_size, rank, order=""):
    shape = {"layers": 2, "kv_heads": heads, "head_dim": 2, "block_size": 3, "dtype": "float32"}
    own = {"first_head": rank * heads // tp_size, "head_count": max(1, heads // tp_size)}
    return KvLayout(**shape, **own, rank=rank, width=tp_size, page_order=order)


def exported(heads, tp_size, order=""):
    first, *others = (
        ExportedPool(layout=layout_of(heads, tp_size, rank, order), array_blocks=BLOCKS)
        for rank in range(tp_size)
    )
    first.other_ranks.extend(others)
    return first


def region_of(whole, layout):
    axes = [POOL_AXES[""].index(axis) for axis in POOL_AXES[layout.page_order]]
    return Region.of(torch.from_numpy(whole[:, :, :, list(heads_of(layout))].transpose(axes).copy()))


@settings(max_examples=60, deadline=None)
@given(st.data(), st.sampled_from([1, 2, 6, 12]), st.permutations(range(BLOCKS)), st.integers(1, BLOCKS))
def test_a_rank_reads_its_heads_and_nothing_else(data, heads, blocks, count):
    sizes = st.sampled_from([each for each in range(1, 13) if not heads % each or not each % heads])
    orders = st.sampled_from(["", "", ASCEND_ORDER])
    peer, tp_size = exported(heads, data.draw(sizes), data.draw(orders)), data.draw(sizes)
    own = layout_of(heads, tp_size, data.draw(st.integers(0, tp_size - 1)), data.draw(orders))
    whole = np.arange(1, 1 + 2 * BLOCKS * 2 * heads * 6, dtype=np.float32).reshape(2, BLOCKS, 2, heads, 3, 2)
    expected = np.zeros_like(whole)
    local = LocalPool(own, BLOCKS, region_of(expected, own), "auto", 1.0, None, Marks())
    theirs, ours = blocks[:count], blocks[::-1][:count]
    expected[:, ours] = whole[:, theirs]

    sources = iter(head_sources(own, peer))

    def connect(endpoints, host, target, *options):
        return CountingReader(region_of(whole, next(sources).pool.layout), target)

    async def copy():
        opened = await open_block_reader(local, peer, "peer:1")
        await opened.copy(theirs, ours)
        await opened.close()
        return opened

    with mock.patch.object(transports, "connect", connect):
        read = asyncio.run(copy())
    assert torch.equal(local.region.bytes, region_of(expected, own).bytes)
    assert sum(reader.moved for reader in read.readers) == count * read.block_bytes
    assert peer.layout.page_order == ASCEND_ORDER or read.block_bytes == block_bytes(own)


def test_readers_spread_over_the_ranks_that_repeat_a_head():
    sources = [head_sources(layout_of(2, 4, rank), exported(2, 4)) for rank in range(4)]
    assert [[each.pool.layout.rank for each in own] for own in sources] == [[0], [1], [2], [3]]


def test_a_source_that_lacks_a_head_is_refused():
    peer = exported(2, 2)
    del peer.other_ranks[:]
    with pytest.raises(RelayError, match="holds KV head 1"):
        head_sources(layout_of(2, 1, 0), peer)
