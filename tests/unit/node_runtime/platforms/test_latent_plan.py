"""The lists of latent attention's work cover every query's context once, whatever the batch."""

import numpy as np
import pytest

from node_runtime.models.forward_batch import ForwardBatch
from node_runtime.platforms.cuda.latent_plan import (
    PART_WORDS,
    RUN_TOKENS,
    RUN_WORDS,
    SPLIT_WORDS,
    TILE_WORDS,
    PartLists,
    describe_pieces,
)


def random_batch(choices):
    """Returns it with some of its rows."""
    rows = int(choices.integers(1, 9))
    starts, counts = (choices.integers(least, 2 ** choices.integers(1, 10, rows)) for least in (0, 1))
    return ForwardBatch(choices.permutation(rows), starts, counts), np.arange(rows)[rows // 3 :]


def wanted_pairs(batch, rows, top_k=0):
    """[token, key]."""
    keys = np.arange(batch.ends.max())
    is_listed = np.isin(batch.token_slots, batch.slots[rows])
    return (keys <= batch.positions[:, None]) & is_listed[:, None] & (keys < (top_k or len(keys)))


@pytest.mark.parametrize("seed", range(20))
def test_programs_share_the_absorbed_work_equally(seed):
    choices = np.random.default_rng(seed)
    batch, rows = random_batch(choices)
    tile_tokens, top_k = [(1, 0), (3, 0), (1, 100)][seed % 3]
    lists = PartLists(int(choices.choice([1, 7, 132])), tile_tokens, 32, top_k)
    words = lists.describe(batch, rows)
    first_parts, splits, parts = (words[section] for section in lists.sections())
    parts, wanted = parts.reshape(-1, PART_WORDS), wanted_pairs(batch, rows, top_k)
    assert (first_parts[0], first_parts[lists.programs]) == (0, len(parts))
    assert len(parts) <= batch.size + lists.programs

    seen, places = np.zeros(wanted.shape, int), {}
    for count, token, slot, position, begin, end, place in parts:
        assert (batch.token_slots[token + count - 1], batch.positions[token]) == (slot, position)
        assert begin % 32 == 0 and begin < end <= position + count and place < 2 * lists.programs
        seen[token : token + count, begin:end] += (
            np.arange(begin, end) <= position + np.arange(count)[:, None]
        )
        places.setdefault(token, []).append(place)
    assert np.array_equal(seen, wanted)
    joined = {
        token: [*range(first, first + n)] for _, token, first, n in splits.reshape(-1, SPLIT_WORDS) if n
    }
    assert joined == {token: own for token, own in places.items() if own != [-1]}

    tiles = -(-(parts[:, 5] - parts[:, 4]) // 32)
    busiest = max(each.sum() for each in np.split(tiles, first_parts))
    assert busiest <= -(-(tiles.sum() + len(places)) // lists.programs)


@pytest.mark.parametrize("seed", range(10))
def test_pieces_hold_each_expanded_context_once(seed):
    batch, rows = random_batch(np.random.default_rng(seed))
    wanted = wanted_pairs(batch, rows)
    seen = np.zeros(wanted.shape, int)
    for runs, tiles in describe_pieces(batch, rows, 3 * RUN_TOKENS, 64):
        runs = runs.reshape(-1, RUN_WORDS)
        assert len(runs) <= 3
        for count, token, place, position, keys, resumes in tiles.reshape(-1, TILE_WORDS):
            own, queries = runs[place // RUN_TOKENS :][: -(-keys // RUN_TOKENS)], slice(token, token + count)
            first = own[0, 2]
            assert (own[:, 1] == batch.token_slots[token]).all() and own[:, 0].sum() >= keys
            assert (seen[queries].any(1) == resumes).all()
            seen[queries, first : first + keys] += np.arange(keys) <= position + np.arange(count)[:, None]
    assert np.array_equal(seen, wanted)
