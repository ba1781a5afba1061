"""The PrefixFetch service: a hand-off of cached blocks alone, from any node's cache to any other's."""

from __future__ import annotations

from typing import Any

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from kvrelay_proto.v1 import prefix_fetch_pb2 as fetch_pb2
from node_runtime.engine.core import Engine
from node_runtime.engine.sessions import completed_error
from node_runtime.kv_transfer.connector import KVConnector
from node_runtime.scheduler.sequence import Purpose, Sequence, State


class PrefixFetchService:
    def __init__(self, engine: Engine, connector: KVConnector[Any]) -> None:
        self._engine = engine
        self._connector = connector

    async def lend_prefix(self, call: fetch_pb2.LendPrefixRequest) -> fetch_pb2.LendPrefixReply:
        """It never waits for room, so two nodes that fetch from each other cannot both wait to lend."""
        engine, sequence = self._engine, self._sequence(Purpose.PREFILL, call.ticket, call.prompt)
        hit = engine.kv_cache.find_hit(sequence, len(sequence.tokens))
        if hit.tokens <= call.after_tokens:
            raise RelayError(
                Reason.KV_NOT_FOUND, f"only {hit.tokens} of the prompt's tokens are cached here."
            )
        sequence.shorten_to(hit)
        request = engine.open(call.ticket, [sequence])
        self._connector.save(request, sequence)
        if not engine.scheduler.admit_at_once(sequence):
            engine.end(request)
            raise RelayError(Reason.NO_FREE_BLOCKS, "the pool has no room for the prefix now.")
        return fetch_pb2.LendPrefixReply(tokens=hit.tokens)

    async def fetch_prefix(self, call: fetch_pb2.FetchPrefixRequest) -> fetch_pb2.FetchPrefixReply:
        engine, staging = self._engine, self._sequence(Purpose.STAGE, call.ticket, call.prompt)
        if len(staging.tokens) % engine.kv_cache.block_size:
            raise RelayError(Reason.BAD_REQUEST, "a prefix has whole blocks. Give the tokens that were lent.")
        gained = len(staging.tokens) - engine.kv_cache.resumable_tokens(staging)
        request = engine.open(call.ticket, [staging])
        try:
            with engine.track_call(call.ticket):
                await request.wait_until(lambda: staging.state is not State.WAITING)
                if staging.ended:
                    raise completed_error(request.id)
                match = self._connector.lookup(staging, call.source)
                pull = await request.run(self._connector.load(staging, match))
            if not staging.ended:
                engine.kv_cache.keep_fetched(staging)
                engine.fetched_tokens += gained
        finally:
            engine.end(request)
        return fetch_pb2.FetchPrefixReply(pull=pull, gained_tokens=gained)

    def _sequence(self, purpose: Purpose, ticket: node_pb2.Ticket, prompt: node_pb2.Prompt) -> Sequence:
        if self._engine.session(ticket.owner).quota:
            raise RelayError(Reason.BAD_REQUEST, "a manual client moves KV with RunPrompt and PullKv.")
        sequence = self._engine.validator.sequence(purpose, prompt)
        sequence.slots_wanted = 0
        return sequence
