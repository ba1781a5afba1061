"""Whatever the layouts and page orders, each rank gets its own rows of the right blocks."""

import asyncio
import itertools
import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay_common.parallel import ParallelLayout
from kvrelay_proto.errors import RelayError
from kvrelay_proto.layout import ASCEND_ORDER, mismatch, plane_edges
from kvrelay_proto.v1.node_pb2 import ExportedPool, KvLayout
from node_runtime.kv_cache.groups import plan_pool, plan_stages
from node_runtime.kv_cache.spec import (
    AttentionSpec,
    FullAttentionSpec,
    IndexerSpec,
    LatentSpec,
    SlidingWindowSpec,
    StateSpec,
)
from node_runtime.kv_cache.wire_layout import add_groups
from node_runtime.kv_transfer import block_reader, transports
from node_runtime.kv_transfer.block_reader import LocalPool, open_block_reader
from node_runtime.kv_transfer.copy_plan import choose_sources
from node_runtime.kv_transfer.transports import Reader, Region
from node_runtime.profiling.marks import Marks

BLOCKS, BLOCK_SIZE = 64, 3
# Each letter is a layer: full, window, a wider full head, latent, sparse or recurrent.
MODELS = ["ff", "ww", "wwfwwf", "rrfrf", "wwFwwF", "ll", "sls", "rrlr", "rr"]


class CountingReader(Reader):
    name = "counting"

    def __init__(self, source, target):
        super().__init__(source.extent, target)
        self.memory, self.moved = source.bytes.numpy(), 0

    def _copy(self, spans, target):
        for source, place, length in zip(spans.sources, spans.targets, spans.lengths, strict=True):
            target.bytes.numpy()[place : place + length] = self.memory[source : source + length]
            self.moved += length

    def _release(self):
        pass


class Rank:
    """A pool in which each number says whose it is, written as the worker lays it out."""

    def __init__(self, model, heads, tp_size, rank, order="", stages=1, stage=0):
        own, values = share(heads, tp_size, rank), share(12, tp_size, rank)
        place = {"first_head": own.start, "total_heads": heads}
        conv_rows = own, range(heads + values.start, heads + values.stop)
        specs = {
            "f": [FullAttentionSpec(len(own), 2, "float32", **place)],
            "F": [FullAttentionSpec(len(own), 5, "float32", **place)],
            "w": [SlidingWindowSpec(len(own), 2, "float32", 7, **place)],
            "l": [LatentSpec(9, "float32")],
            "s": [LatentSpec(9, "float32", top_k=4), IndexerSpec(2, "float32")],
            "r": [
                StateSpec("recurrent", (len(values), 3), "float32", (values,)),
                StateSpec("conv", (len(own) + len(values), 1), "float32", conv_rows),
            ],
        }
        caches = [(layer, spec) for layer, kind in enumerate(model) for spec in specs[kind]]
        self.plan = plan_pool(caches, BLOCK_SIZE)
        self.numbers = {(each.layer, each.spec): number for number, each in enumerate(self.plan.entries)}
        if stages > 1:
            self.plan = plan_stages(self.plan, ParallelLayout(pipeline=stages).stage_layers(len(model)))[
                stage
            ]
        self.layout = KvLayout(
            layers=len(model),
            kv_heads=heads,
            head_dim=2,
            block_size=BLOCK_SIZE,
            dtype="float32",
            first_head=own.start,
            head_count=len(own),
            rank=rank,
            width=tp_size,
            page_order=order,
            is_stage=stages > 1,
        )
        add_groups(self.layout, self.plan)

    def region(self, tables):
        plan, is_ascend = self.plan, self.layout.page_order == ASCEND_ORDER
        pool = np.zeros((plan.planes, BLOCKS, plan.page_bytes // 4), np.float32)
        for layer, spec, group, page, offset in plan.entries:
            number = self.numbers[layer, spec]
            if isinstance(spec, StateSpec):
                rows = [row for run in spec.rows for row in run]
                numbers = numbered(number, 0, (64, spec.shape[1]))[rows].ravel()
                for k, start in enumerate(range(0, len(numbers), pool.shape[2]), page):
                    piece = numbers[start : start + pool.shape[2]]
                    pool[k % plan.planes, tables[group][k // plan.planes], : len(piece)] = piece
                continue
            for index, block in enumerate(tables[group]):
                if isinstance(spec, AttentionSpec):
                    numbers = numbered(number, index, (2, spec.total_heads, BLOCK_SIZE, spec.head_dim))
                    numbers = numbers[:, spec.first_head : spec.first_head + spec.kv_heads]
                    numbers = numbers.swapaxes(1, 2) if is_ascend else numbers
                else:
                    numbers = numbered(number, index, (BLOCK_SIZE, spec.dim))
                    if is_ascend and isinstance(spec, LatentSpec):  # the last two features rotate
                        numbers = np.append(numbers[:, :-2], numbers[:, -2:])
                pool[page, block, offset // 4 :][: numbers.size] = numbers.ravel()
        if is_ascend:
            cuts = np.array(plane_edges(self.layout)[1:-1], int) // 4
            planes = np.split(pool.swapaxes(0, 1).reshape(BLOCKS, -1), cuts, axis=1)
            pool = np.concatenate(planes, axis=None)
        return Region.of(torch.from_numpy(pool))

    def tables(self, blocks, counts):
        left = iter(blocks)
        groups = zip(self.plan.groups, counts, strict=True)
        return [[next(left) for _ in range(group.state_blocks or count)] for group, count in groups]


def share(count, tp_size, rank):
    first = rank * count // tp_size
    return range(first, first + max(1, count // tp_size))


def numbered(entry, index, shape):
    return 1 + 10_000 * entry + 1000 * index + np.arange(math.prod(shape), dtype=np.float32).reshape(shape)


def exported(ranks):
    first, *others = (ExportedPool(layout=rank.layout, array_blocks=BLOCKS) for rank in ranks)
    first.other_ranks.extend(others)
    return first


@settings(max_examples=250, deadline=None)
@given(st.data(), st.sampled_from(MODELS), st.sampled_from([1, 2, 6, 12]), st.randoms())
def test_a_rank_reads_its_rows_and_nothing_else(data, model, heads, rng):
    sizes = st.sampled_from([each for each in (1, 2, 3, 4, 6, 12) if not heads % each or not each % heads])
    orders = st.sampled_from(["", "", ASCEND_ORDER])
    their_size, their_order, tp_size = data.draw(sizes), data.draw(orders), data.draw(sizes)
    their_stages, stages = (data.draw(st.integers(1, min(3, len(model)))) for _ in range(2))
    places = itertools.product(range(their_stages), range(their_size))
    ranks = [Rank(model, heads, their_size, rank, their_order, their_stages, stage) for stage, rank in places]
    own = Rank(
        model, heads, tp_size, rng.randrange(tp_size), data.draw(orders), stages, rng.randrange(stages)
    )
    peer = exported(ranks)
    assert mismatch(own.layout, peer.layout) is None
    counts = [rng.randrange(group == 0, 5) for group in range(len(own.plan.groups))]
    shuffled = np.random.default_rng(rng.randrange(100)).permutation(BLOCKS).tolist()
    theirs, ours = ranks[0].tables(shuffled, counts), own.tables(shuffled[::-1], counts)
    expected = own.region(ours).bytes
    local = LocalPool(own.layout, BLOCKS, Region.of(torch.zeros_like(expected)), "auto", 1.0, None, Marks())
    sources = iter(choose_sources(own.layout, peer))

    def connect(endpoints, host, target, *options):
        layout = next(sources).pool.layout
        return CountingReader(next(each for each in ranks if each.layout == layout).region(theirs), target)

    async def copy():
        opened = await open_block_reader(local, peer, "peer:1")
        await opened.copy(theirs, ours)
        await opened.close()
        return opened

    with (
        mock.patch.object(transports, "connect", connect),
        mock.patch.object(block_reader, "_BATCH_BYTES", 999),
    ):
        read = asyncio.run(copy())
    assert torch.equal(local.region.bytes, expected)
    moved = sum(reader.moved for reader in read.readers)
    assert moved == read.bytes_in(ours)
    assert their_order == ASCEND_ORDER or moved == 4 * expected.view(torch.float32).count_nonzero()


@pytest.mark.parametrize(
    ("model", "features"),
    [("ff", [2, 2, 2, 2]), ("rf", [2, 2]), ("ll", [7, 2, 7, 2]), ("sl", [7, 2, 2, 7, 2])],
)
def test_ascends_order_gives_each_array_a_plane(model, features):
    edges = plane_edges(Rank(model, 1, 1, 0, ASCEND_ORDER).layout)
    assert np.diff(edges).tolist() == [4 * BLOCK_SIZE * each for each in features]


@pytest.mark.parametrize(("model", "heads"), [("ff", 2), ("ll", 1)])
def test_readers_spread_over_the_ranks_that_repeat_a_row(model, heads):
    ranks = [Rank(model, heads, 4, rank) for rank in range(4)]
    sources = [choose_sources(rank.layout, exported(ranks)) for rank in ranks]
    assert [[each.pool.layout.rank for each in own] for own in sources] == [[0], [1], [2], [3]]


@pytest.mark.parametrize(("model", "lacking"), [("ff", "KV head 1"), ("rl", "recurrent row 6")])
def test_a_source_that_lacks_a_row_is_refused(model, lacking):
    with pytest.raises(RelayError, match=f"holds {lacking} of layer 0"):
        choose_sources(Rank(model, 2, 1, 0).layout, exported([Rank(model, 2, 2, 0)]))


def test_pools_with_other_groups_do_not_exchange_blocks():
    assert "cache groups" in mismatch(Rank("wf", 2, 1, 0).layout, Rank("ff", 2, 1, 0).layout)
