"""The events that a node has yet to send to one session. All that are queued go out as one message."""

from __future__ import annotations

import asyncio
from collections.abc import Iterable, MutableSequence
from typing import Any

from kvrelay_proto.block_hash import short_key
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1.common_pb2 import TokenLogprob
from kvrelay_proto.v1.node_pb2 import Inventory, NodeEvent, NodeLoad, Prefix, PrefixList, StepCosts
from node_runtime.kv_cache.block_pool import note_change
from node_runtime.kv_cache.sequence_kv import IN_POOL, ON_HOST
from node_runtime.scheduler.batch import NewToken
from node_runtime.scheduler.output import Logprob, ModelRunnerOutput
from node_runtime.scheduler.sequence import Prefill


class EventQueue:
    def __init__(self) -> None:
        self._event = NodeEvent()
        self._rows: list[tuple[int, int, int, int, int, int]] = []
        self._cache_changes: dict[int, dict[bytes, bool]] = {}  # by tier
        self._filled = asyncio.Event()
        self._closed = False
        self._last_load: NodeLoad | None = None

    def add_token(self, request_id: int, attempt: int, token: NewToken, result: ModelRunnerOutput) -> None:
        row = len(self._rows)
        self._rows.append(
            (request_id, attempt, token.sequence.choice, token.position, token.token_id, token.finish)
        )
        if token.sample_index in result.logprobs:
            self._event.tokens.logprobs[row].CopyFrom(_encode(result.logprobs[token.sample_index]))
        if token.sample_index in result.logits:
            self._event.tokens.logits[row] = result.logits[token.sample_index]
        self._filled.set()

    def add_drafts(self, request_id: int, attempt: int, drafted: int, accepted: int) -> None:
        self._event.drafts.add(request_id=request_id, attempt=attempt, drafted=drafted, accepted=accepted)

    def add_prefill(self, request_id: int, attempt: int, prefill: Prefill) -> None:
        self._event.prefills.add(
            request_id=request_id,
            attempt=attempt,
            cached_tokens=prefill.cached_tokens,
            host_tokens=prefill.host_tokens,
            disk_tokens=prefill.disk_tokens,
            computed_tokens=prefill.computed_tokens,
            prefill_ms=prefill.seconds * 1000,
            ended_at=prefill.started_at and prefill.started_at + prefill.seconds,
        )
        self._filled.set()

    def add_prompt_scores(self, request_id: int, attempt: int, position: int, scores: list[Logprob]) -> None:
        self._event.prompt_scores.add(
            request_id=request_id, attempt=attempt, position=position, logprobs=map(_encode, scores)
        )
        self._filled.set()

    def add_failure(self, request_id: int, attempt: int, error: RelayError) -> None:
        self._event.failures.add(
            request_id=request_id, attempt=attempt, reason=error.reason.number, message=error.message
        )
        self._filled.set()

    def add_cache_changes(self, changes: dict[bytes, bool], tier: int = IN_POOL) -> None:
        """They are sent with the next token or heartbeat."""
        unsent = self._cache_changes.setdefault(tier, {})
        for key, cached in changes.items():
            note_change(unsent, key, cached)

    def add_costs(self, costs: StepCosts) -> None:
        """They are sent with the next token or heartbeat."""
        self._event.costs.CopyFrom(costs)

    def add_prefixes(self, prefixes: Iterable[Prefix]) -> None:
        self._event.prefixes.CopyFrom(PrefixList(prefixes=prefixes))
        self._filled.set()

    def add_inventory(self, inventory: Inventory) -> None:
        self._event.inventory.CopyFrom(inventory)
        self._event.inventory.SetInParent()  # an empty inventory must be sent too
        self._filled.set()

    def add_load(self, load: NodeLoad) -> None:
        """If nothing has changed, every second heartbeat is skipped, to spare a coordinator of many nodes."""
        if load == self._last_load and not any(self._cache_changes.values()):
            self._last_load = None
            return
        self._last_load = load
        self._event.load.CopyFrom(load)
        self._filled.set()

    def close(self) -> None:
        self._closed = True
        self._filled.set()

    async def take(self) -> NodeEvent | None:
        """Waits until there is something to send. Returns None once the queue is closed."""
        await self._filled.wait()
        if self._closed:
            return None
        self._filled.clear()
        event, self._event = self._event, NodeEvent()
        if self._rows:
            batch = event.tokens
            columns: tuple[MutableSequence[Any], ...] = (
                batch.request_ids,
                batch.attempts,
                batch.choices,
                batch.indices,
                batch.token_ids,
                batch.finishes,
            )
            for column, values in zip(columns, zip(*self._rows, strict=True), strict=True):
                column.extend(values)
            self._rows.clear()
        while self._cache_changes:
            tier, changes = self._cache_changes.popitem()
            keys = event if tier == IN_POOL else event.host_cache if tier == ON_HOST else event.disk_cache
            if changes:
                keys.cached_keys.extend(short_key(key) for key, cached in changes.items() if cached)
                keys.evicted_keys.extend(short_key(key) for key, cached in changes.items() if not cached)
        return event


def _encode(logprob: Logprob) -> TokenLogprob:
    return TokenLogprob(
        token_id=logprob.token_id,
        logprob=logprob.logprob,
        top_token_ids=logprob.top_token_ids,
        top_logprobs=logprob.top_logprobs,
    )
