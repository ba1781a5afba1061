"""The group of recurrent states: where a sequence saves its state, and which saved states are kept.

A step overwrites a sequence's state, so a prompt can resume only where a copy was saved. A state may be as
large as the pages of thousands of tokens, so it is saved only where a later prompt may well leave this one:

- near the end of the prompt, for a next turn whose template differs there or drops the reasoning;
- at intervals in the answer, of which the latest is kept, for a next turn that repeats the answer;
- where the prompt left cached pages that had no state, which shows that prompts branch there.

Once a later turn has saved a state, those of the earlier turns are the first blocks to be evicted.
"""

from __future__ import annotations

from collections.abc import Callable

from kvrelay_common.cache_sizes import CacheSizes
from node_runtime.kv_cache.block_pool import HybridBlockPool, SavedState
from node_runtime.kv_cache.sequence_kv import (
    BlockWork,
    CachedSequence,
    PendingSave,
    PrefixLookup,
    SequenceKV,
    StateKV,
)

# A prompt's state is saved this far before its end. The rest takes a step of its own, and a long prompt
# leaves enough for that step to be as efficient as the others.
_LEAST_TAIL, _MOST_TAIL, _TAIL_SHARE = 16, 256, 16
# A state that spares fewer tokens is not worth its blocks.
_LEAST_GAIN = 128
_STREAM_INTERVAL = 256
# With blocks of up to 128 tokens, the three above keep a next turn within this many tokens of a saved state.
MOST_RECOMPUTED = 512
# The next turn may leave out an answer's last tokens, such as a stop string, so the older state lingers.
_OVERLAP = 64


class RecurrentStates:
    def __init__(self, sizes: CacheSizes, pool: HybridBlockPool) -> None:
        self._pool = pool
        self._block_size = sizes.block_size
        self._blocks = sizes.state_blocks
        self._group = sizes.paged_groups

    def longest_resumable(self, cached: PrefixLookup, keys: list[bytes], length: int) -> int:
        """The longest prefix, of up to `length` blocks, whose state is saved."""
        while length and not cached.has(self._group, keys[length - 1]):
            length -= 1
        return length

    def allocate(self, kv: SequenceKV, tokens: int) -> None:
        """The last table is the hit's saved state, if any. A sequence with tokens to compute gets its own."""
        state = kv.state = StateKV()
        if saved := kv.tables[-1]:
            state.saved_at = kv.hit_tokens
            state.resumed_key = state.prompt_key = kv.keys[kv.hit_tokens // self._block_size - 1]
            if resumed := self._pool.states.get(state.resumed_key):  # or else a tier has it
                self._note_use(resumed, kv.keys, self._turn_block(tokens))
        if tokens > kv.hit_tokens:
            state.resume_from, kv.tables[-1] = saved, self._pool.allocate(self._blocks)

    def fork(self, parent: SequenceKV, child: SequenceKV) -> None:
        child.tables.append(parent.tables[-1][:])
        child.state = StateKV(saved_at=_state_of(parent).saved_at)

    def current(self, kv: SequenceKV) -> list[int]:
        """The blocks with the state of its computed tokens, while it has no step in flight."""
        return _state_of(kv).resume_from or kv.tables[-1]

    def free(self, kv: SequenceKV) -> None:
        """Its saved states have aged while its pages were held, and should last as long as those."""
        state = _state_of(kv)
        for key in (state.prompt_key, *(key for _, key in state.stream_saves)):
            if saved := self._pool.states.get(key or b""):
                self._pool.refresh(saved.blocks)
        kv.state = None

    def discard(self, kv: SequenceKV) -> None:
        """The state that it resumed from may be what was corrupt."""
        self._pool.drop_state(_state_of(kv).resumed_key or b"")

    # Steps

    def chunk_end(self, sequence: CachedSequence, end: int) -> int:
        """A state can be saved only between two steps, so a chunk stops at the next place to save."""
        places = self._places(sequence)
        return min([end, *(place for place in places if place > sequence.scheduled)])

    def drafts_end(self, sequence: CachedSequence, end: int) -> int:
        """Drafts stop at the block's edge where a stream is due to save, or it might step over them all."""
        due = _state_of(sequence.kv).saved_at + _STREAM_INTERVAL
        return min(end, self._edge_from(max(due, sequence.scheduled + 1)))

    def saves_next(self, sequence: CachedSequence) -> bool:
        """Whether its next row starts where its state is due to be saved."""
        return not sequence.scheduled % self._block_size and self._is_due(sequence)

    def prepare_row(self, sequence: CachedSequence, work: BlockWork, spare: Callable[[], int]) -> None:
        """Saving is optional, so it takes only `spare` blocks, and nothing waits for it."""
        kv, start = sequence.kv, sequence.scheduled
        state = _state_of(kv)
        if state.resume_from:
            work.copies += zip(state.resume_from, kv.tables[-1], strict=True)
            work.held += state.resume_from
            state.resume_from = []
        elif self.saves_next(sequence) and spare() >= self._blocks:
            blocks = self._pool.allocate(self._blocks)
            work.copies += zip(kv.tables[-1], blocks, strict=True)
            work.held += blocks
            work.saves.append(PendingSave(sequence, start, blocks))
            state.saved_at = start

    def finish_save(self, save: PendingSave) -> None:
        """The copy was made before the step that computed that state had been checked."""
        sequence, position, blocks = save
        if sequence.computed < position:
            return
        kv, pool = sequence.kv, self._pool
        state, key = _state_of(kv), kv.keys[position // self._block_size - 1]
        turn = self._turn_block(sequence.prompt_length)
        if position >= sequence.prompt_length:
            pool.cache_state(key, blocks, turn_key=kv.keys[turn])
            state.stream_saves.append((position, key))
        else:
            pool.cache_state(key, blocks, turn_key=key)
            pool.states[key].is_branch |= position == kv.branch_tokens
            state.prompt_key = key
        if len(state.stream_saves) <= 1:
            self._demote_earlier_turns(kv.keys[:turn], kept=state.prompt_key)

    def advance(self, sequence: CachedSequence, tokens: int) -> None:
        """Call it when the first `tokens` are final, and have filled another block."""
        kv, pool = sequence.kv, self._pool
        saves = _state_of(kv).stream_saves
        if len(saves) > 1 and tokens >= saves[1][0] + _OVERLAP:
            _, key = saves.pop(0)
            if key in pool.states and not pool.states[key].resumed_by:
                pool.drop_state(key)
        is_last = tokens == len(sequence.tokens) and not (sequence.samples or sequence.is_staging)
        if is_last and not tokens % self._block_size:  # no step writes it again, so it needs no copy
            key = kv.keys[tokens // self._block_size - 1]
            pool.cache_state(key, kv.tables[-1], turn_key=key)

    def _turn_block(self, prompt_length: int) -> int:
        """The index of the prompt's last block that the next turn is expected to repeat."""
        return max(0, (prompt_length - _LEAST_TAIL) // self._block_size - 1)

    def _note_use(self, saved: SavedState, keys: list[bytes], turn: int) -> None:
        """Two prompts that resume from one state branch after it, unless one continues the other."""
        if saved.resumed_by:
            index, key = saved.resumed_by
            saved.is_branch |= keys[index : index + 1] != [key]
        saved.resumed_by = turn, keys[turn]

    def _demote_earlier_turns(self, keys: list[bytes], kept: bytes | None) -> None:
        """The conversation has moved on from their states, unless other prompts resume from those too."""
        for key in self._pool.states_of_turns(keys):
            saved = self._pool.states[key]
            if key != kept and not saved.is_branch:
                self._pool.demote(saved.blocks)

    def _is_due(self, sequence: CachedSequence) -> bool:
        start, state = sequence.scheduled, _state_of(sequence.kv)
        is_streaming = start >= max(sequence.prompt_length, len(sequence.tokens) - 1)
        if is_streaming:
            return start >= state.saved_at + _STREAM_INTERVAL
        return start in self._places(sequence)

    def _places(self, sequence: CachedSequence) -> list[int]:
        """Where its prefill saves. After a preemption or a recovery, that includes part of the answer."""
        kv, state = sequence.kv, _state_of(sequence.kv)
        if state.save_at is None:
            places = [self._before_end(sequence.prompt_length), self._before_end(len(sequence.tokens))]
            # A shorter run of pages without a state is only what the turn before this one left after its own.
            is_branch = not state.saved_at or kv.branch_tokens > state.saved_at + MOST_RECOMPUTED
            if is_branch and sequence.scheduled < kv.branch_tokens < places[0]:
                places.insert(0, kv.branch_tokens)
            state.save_at, latest = [], state.saved_at
            for place in places:
                # Transferred tokens cannot be stepped back over, so the first state here is as early as any.
                if (place := max(place, self._edge_from(sequence.scheduled))) >= latest + _LEAST_GAIN:
                    state.save_at.append(latest := place)
        return state.save_at

    def _before_end(self, tokens: int) -> int:
        tail = min(max(tokens // _TAIL_SHARE, _LEAST_TAIL), _MOST_TAIL)
        return (tokens - tail) // self._block_size * self._block_size

    def _edge_from(self, position: int) -> int:
        return position + -position % self._block_size


def _state_of(kv: SequenceKV) -> StateKV:
    assert kv.state
    return kv.state
