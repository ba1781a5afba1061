"""Any batch fits the shape that it is padded to, and its attention work covers it exactly once."""

import numpy as np
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from node_runtime.models.forward_batch import ForwardBatch, SlotTables
from node_runtime.platforms.cuda import step_inputs
from node_runtime.platforms.cuda.shapes import StepShapes

SLOTS, MAX_TOKENS, TILE_TOKENS = 100, 5000, 18
TABLES = SlotTables(torch.empty(SLOTS, 0), torch.empty(0), np.ones((1, SLOTS, 2000), np.int32))
STARTS = st.integers(0, 300) | st.integers(0, 30000)


@settings(deadline=None, max_examples=30)
@given(st.integers(0, 50), st.lists(st.tuples(STARTS, st.integers(1, 120)), min_size=1, max_size=40))
def test_the_recurrent_layers_runs_cover_the_batch(decoding, others):
    starts, counts = zip(*[(7, 1)] * decoding, *others, strict=True)
    batch = ForwardBatch(list(range(len(starts))), list(starts), list(counts))
    tiles, chunks = (step_inputs.count_tiles(batch, size) for size in (TILE_TOKENS, 32))
    shape = StepShapes(MAX_TOKENS, SLOTS, TILE_TOKENS, 32).holding(
        batch.size, batch.decode_rows, tiles, chunks
    )
    words = step_inputs.describe(batch, shape, TABLES, 16, TILE_TOKENS)
    before = words[: shape.sections()[-1].stop].copy()
    step_inputs.describe_runs(batch, shape, words, 32)
    assert (words[: len(before)] == before).all()

    covered = []
    for section in shape.state_sections():
        assert section.start % 4 == 0
        runs = [run for run in words[section].reshape(-1, step_inputs.RUN_WORDS).tolist() if run[0]]
        for index, (left, token, slot, position, rows, _) in enumerate(runs):
            assert (index < rows) == (position == starts[slot])
            assert position + left == batch.ends[slot]
            covered += [(token + n, slot, position + n) for n in range(min(left, 32))]
        assert [run[5] for run in sorted(runs, key=lambda run: run[1])] == list(range(len(runs)))
    assert sorted(covered) == list(zip(range(batch.size), batch.token_slots, batch.positions, strict=True))


@settings(deadline=None, max_examples=150)
@given(
    st.lists(STARTS, min_size=1, max_size=60),
    st.lists(st.tuples(STARTS, st.integers(2, 120)), max_size=40),
    st.sampled_from([1, 8]),
)
def test_the_work_covers_the_batch(contexts, prefills, part_factor):
    shapes = StepShapes(MAX_TOKENS, SLOTS, TILE_TOKENS, part_factor=part_factor)
    starts, counts = zip(*[(start, 1) for start in contexts], *prefills, strict=True)
    batch = ForwardBatch(list(range(len(starts))), list(starts), list(counts))
    shape = shapes.holding(batch.size, batch.decode_rows, step_inputs.count_tiles(batch, TILE_TOKENS))
    words = step_inputs.describe(batch, shape, TABLES, 16, TILE_TOKENS)
    _, _, blocks, parts, split_rows, tiles = (words[section] for section in shape.sections())
    assert all(section.start % 4 == 0 for section in shape.sections())
    assert blocks.tolist() == [1] * batch.size + [-1] * (shape.tokens - batch.size)
    assert prefills or shape in shapes.graphed()

    parts = parts.reshape(-1, step_inputs.PART_WORDS).tolist()
    joined = {token: (count, first) for count, token, first in split_rows.reshape(-1, 3).tolist() if count}
    for token, start in enumerate(contexts):
        first = next(place for place, part in enumerate(parts) if part[0] and part[1] == token)
        count = parts[first][4]
        assert parts[first : first + count] == [
            [start + 1, token, token, n, count, first] for n in range(count)
        ]
        assert joined.get(token) == ((count, first) if count > 1 else None)
        assert count <= step_inputs.EXTRA_PARTS

    covered = sorted(
        (token + n, slot, position + n)
        for count, token, slot, position in tiles.reshape(-1, step_inputs.TILE_WORDS).tolist()
        for n in range(count)
    )
    tokens = range(len(contexts), batch.size)
    assert covered == [(token, batch.token_slots[token], batch.positions[token]) for token in tokens]


def test_a_rank_with_one_kv_head_splits_a_batch_into_as_many_programs_as_one_with_eight():
    batch = ForwardBatch(list(range(64)), [1151] * 64, [1] * 64)

    def programs(kv_heads):
        shape = StepShapes(MAX_TOKENS, SLOTS, TILE_TOKENS, part_factor=8 // kv_heads).holding(64, 64, 0)
        parts = step_inputs.describe(batch, shape, TABLES, 16, TILE_TOKENS)[shape.sections()[3]]
        return np.count_nonzero(parts[:: step_inputs.PART_WORDS]) * kv_heads

    assert programs(1) == programs(8) == 512
