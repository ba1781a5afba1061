"""Keeps a burst of prompts with one new prefix from computing it more than once."""

from __future__ import annotations

from collections.abc import Iterable

from kvrelay_common.cost_model.token_budget import SHARED_PREFILL_TOKENS
from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.kv_cache.sequence_kv import PrefixHit
from node_runtime.scheduler.sequence import Sequence


def awaits_prefill(
    sequence: Sequence, hit: PrefixHit, running: Iterable[Sequence], kv_cache: KVCacheManager
) -> bool:
    """Whether a queued sequence's hit will grow much, once a running prefill has got further.

    Pages are of no use without a recurrent state, which that prefill would not save where the two differ.
    """
    size = kv_cache.block_size
    block = (hit.tokens + SHARED_PREFILL_TOKENS - 1) // size
    end = (block + 1) * size
    if end > sequence.reusable_tokens or sequence.is_staging or sequence.keeps_order or kv_cache.states:
        return False
    key = sequence.kv.keys[block : block + 1]
    return any(
        other.prefill
        and other.computed < end <= other.scheduled + other.gap
        and other.kv.keys[block : block + 1] == key
        and other.priority <= sequence.priority
        and not (other.keeps_order or other.awaits_mask)
        for other in running
    )
