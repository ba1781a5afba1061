"""The KVConnector interface, by which KV blocks enter and leave a node, and the hand-off between nodes."""

from __future__ import annotations

import abc
from dataclasses import dataclass
from typing import Generic, TypeVar

from kvrelay_proto.block_hash import prompt_digest
from kvrelay_proto.v1 import node_pb2
from node_runtime.engine.core import Engine
from node_runtime.engine.sessions import Request
from node_runtime.kv_transfer.link import Link, Links
from node_runtime.kv_transfer.receiver import KVReceiver
from node_runtime.scheduler.sequence import Sequence

Match = TypeVar("Match")


class KVConnector(abc.ABC, Generic[Match]):
    """Loads a sequence's blocks from outside the KV pool, and saves blocks for others to load.

    Every method runs on the event loop, and none holds up a step. A `Match` says where the blocks that
    a sequence lacks can be found.
    """

    def __init__(self) -> None:
        self._loading: set[Sequence] = set()

    @abc.abstractmethod
    def lookup(self, sequence: Sequence, source: node_pb2.Ticket) -> Match:
        """Finds the blocks after the sequence's prefix cache hit, without I/O. `source` has computed them."""

    async def load(self, sequence: Sequence, match: Match) -> node_pb2.PullKvReply:
        """Fills the sequence's reserved blocks. They count as computed, and are cached, only on success."""
        self._loading.add(sequence)
        try:
            return await self._load(sequence, match)
        finally:
            self._loading.discard(sequence)

    def is_loading(self, sequence: Sequence) -> bool:
        """A load that was cancelled still counts until its last copy has stopped writing."""
        return sequence in self._loading or sequence.writers > sequence.loads

    @abc.abstractmethod
    def save(self, request: Request, sequence: Sequence) -> None:
        """Makes each block of the request's prefill available as soon as it has been computed."""

    @abc.abstractmethod
    def save_computed(self, request: Request, sequence: Sequence) -> None:
        """Makes all that a running sequence has computed available under `request`, even once it ends."""

    @abc.abstractmethod
    async def _load(self, sequence: Sequence, match: Match) -> node_pb2.PullKvReply: ...


@dataclass(frozen=True, slots=True)
class PeerMatch:
    link: Link
    claim: node_pb2.Claim


class HandOffConnector(KVConnector[PeerMatch]):
    """Saving keeps the blocks in place under a lease, which a KVSender offers to the peer that loads them."""

    def __init__(self, engine: Engine, links: Links, lease_seconds: float) -> None:
        super().__init__()
        self._engine = engine
        self._links = links
        self._lease_seconds = lease_seconds

    def lookup(self, sequence: Sequence, source: node_pb2.Ticket) -> PeerMatch:
        link = self._links.get(sequence.request.session, source.node_epoch)
        claim = node_pb2.Claim(
            ticket=source,
            first_block=sequence.computed // self._engine.kv_cache.block_size,
            prompt_digest=prompt_digest(sequence.root_key, sequence.tokens),
        )
        return PeerMatch(link, claim)

    async def _load(self, sequence: Sequence, match: PeerMatch) -> node_pb2.PullKvReply:
        silence_seconds = self._links.silence_seconds
        return await KVReceiver(self._engine, match.link, sequence, match.claim, silence_seconds).run()

    def save(self, request: Request, sequence: Sequence) -> None:
        request.prompt_digest = prompt_digest(sequence.root_key, sequence.tokens)
        self._engine.lend(request, self._lease_seconds)

    def save_computed(self, request: Request, sequence: Sequence) -> None:
        engine, tokens = self._engine, sequence.computed
        request.prompt_digest = prompt_digest(sequence.root_key, sequence.tokens[:tokens])
        lease = engine.lend(request, self._lease_seconds)
        lease.offer(sequence.kv, tokens, total=tokens)
