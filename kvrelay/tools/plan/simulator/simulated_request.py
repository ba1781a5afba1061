"""One request's way through the simulated nodes, in the order of the coordinator's calls."""

from __future__ import annotations

import functools
import math
from array import array
from collections import Counter
from collections.abc import Callable
from typing import Protocol

from coordinator.routing.node_view import NodeView, Work
from coordinator.routing.router import Placement
from kvrelay.tools.plan.setup import Setup
from kvrelay.tools.plan.simulator.clock import Clock
from kvrelay.tools.plan.simulator.fast_forward import SIMULATED_TOKEN
from kvrelay.tools.plan.simulator.fetch import SimulatedFetch
from kvrelay.tools.plan.simulator.record import Cause, Record
from kvrelay.tools.plan.simulator.replica import SimulatedReplica
from kvrelay.tools.plan.simulator.traffic import Arrival
from kvrelay_proto.v1.node_pb2 import SamplingSpec
from node_runtime.kv_cache.lease import Lease
from node_runtime.kv_cache.sequence_kv import SequenceKV
from node_runtime.scheduler.batch import NewToken
from node_runtime.scheduler.sequence import Prefill, Purpose, Sequence

_GREEDY = SamplingSpec()
_NEARLY_FULL = 0.9


class Cluster(Protocol):
    """What a request needs of the simulated cluster."""

    setup: Setup
    clock: Clock
    record: Record
    replicas: dict[NodeView, SimulatedReplica]

    def judge(self, miss: Cause | None) -> None: ...

    def on_finished(self, arrival: Arrival) -> None: ...


class SimulatedRequest:
    def __init__(
        self,
        cluster: Cluster,
        arrival: Arrival,
        tokens: array[int],
        keys: list[bytes],
        placement: Placement,
    ) -> None:
        self._cluster = cluster
        self._clock = cluster.clock
        self._call_seconds = cluster.setup.link.latency_seconds
        self._arrival = arrival
        self._tokens, self._keys = tokens, keys
        self._head = placement.head_tokens
        self._prompt = cluster.replicas[placement.prompt] if placement.prompt else None
        self._decode = cluster.replicas[placement.decode] if placement.decode else None
        self._work_on: dict[SimulatedReplica, Work] = {}
        for node, work in (self._prompt, placement.prompt_work), (self._decode, placement.decode_work):
            if node:
                self._work_on[node] = work
                node.view.add(work)
        self._sent_at = self._reserved_at = self._clock.now
        self._first_token_at = self._started_at = 0.0
        setup = cluster.setup
        self.deadline = (
            self._sent_at + setup.targets.first_token_ms / 1000 - setup.profile.request_seconds / 2
        )
        self._is_late = False
        self._computed_tokens = 0
        self._staging: Sequence | None = None
        self._lease: Lease | None = None
        self._pulled_blocks = 0  # with those that the decode node had cached
        self._pulled_by = 0.0
        self._brought: Counter[str] = Counter()
        first_call: Callable[[], None] = self._begin
        if placement.peer and (reader := self._prompt or self._decode):
            source = cluster.replicas[placement.peer]
            fetch = SimulatedFetch(reader, source, self._head_only, setup.link, self._clock, self._on_fetched)
            first_call = functools.partial(fetch.start, placement.peer_tokens)
        self._clock.after(setup.profile.request_seconds / 2, first_call)

    def miss_if_waiting(self) -> None:
        """Call past the deadline. The cause is visible now, and a failed run need not wait for the token."""
        if not self._first_token_at and not self._is_late:
            self._is_late = True
            self._cluster.judge(self._why_late())

    # The calls

    def _on_fetched(self, tokens: int, size: int) -> None:
        self._brought["peer"] = tokens
        self._cluster.record.kv_bytes += size
        self._begin()

    def _begin(self) -> None:
        if self._prompt and self._decode:
            self._reserve()
        else:
            self._run()

    def _run(self) -> None:
        """RunPrompt, or RunDecoder for a request that is not split."""
        node = self._prompt or self._decode
        assert node
        if self._prompt and self._head < len(self._tokens):
            sequence = self._head_only(Purpose.PREFILL, self._head)
        else:
            sequence = self._choice(Purpose.PREFILL if self._prompt else Purpose.GENERATE)
        if self._staging:
            self._lease = Lease(node.kv_cache, math.inf, self._clock.read)
            sequence.watcher = self._on_chunk
        node.scheduler.add(sequence)
        node.wake()

    def _reserve(self) -> None:
        assert self._decode
        self._staging = self._head_only(Purpose.STAGE, self._head)
        self._staging.watcher = self._on_reserved
        self._decode.scheduler.add(self._staging)
        self._decode.wake()

    def _on_reserved(self, staging: Sequence) -> None:
        staging.watcher = None
        self._reserved_at = self._clock.now
        self._pulled_blocks = staging.computed // self._cluster.setup.block_size
        self._clock.after(self._call_seconds, self._run)

    def _on_chunk(self, prefill: Sequence) -> None:
        """The decode node pulls each block as it is offered. Copies queue at both nodes' ports."""
        lease, source, reader = self._lease, self._prompt, self._decode
        assert lease and source and reader
        lease.follow(prefill)
        setup, now = self._cluster.setup, self._clock.now
        if lease.num_blocks > self._pulled_blocks:
            # Not whole blocks, which may be larger here than they really are.
            tokens = min(lease.num_blocks * setup.block_size, prefill.prompt_length)
            start = self._pulled_blocks * setup.block_size
            size = reader.view.cache.bytes_moved(start, tokens, prefill.prompt_length)
            self._pulled_blocks = lease.num_blocks
            self._pulled_by = reader.pull(source, size / setup.link.bytes_per_second)
            self._cluster.record.kv_bytes += size
        if lease.complete:
            prefill.watcher = None
            # The last offer, the confirmation there and back, the reply, and RunDecoder.
            self._clock.at(
                max(now, self._pulled_by, reader.loaded_by) + 2.5 * self._call_seconds, self._merge_and_start
            )

    def _merge_and_start(self) -> None:
        assert self._lease and self._staging and self._prompt and self._decode
        self._lease.end()
        self._remove_work(self._prompt)
        self._work_on[self._decode] = self._decode.view.finish_hand_off(self._work_on[self._decode])
        if self._prompt.scheduler.waiting:
            self._prompt.wake()
        scheduler, choice = self._decode.scheduler, self._choice(Purpose.GENERATE)
        if self._first_token_at:
            choice.tokens.append(SIMULATED_TOKEN)
        scheduler.confirm(self._staging)
        scheduler.merge(self._staging)
        scheduler.start(self._staging, [choice])
        self._started_at = self._clock.now
        self._decode.wake()

    # What the nodes report

    def on_prefill(self, node: SimulatedReplica, prefill: Prefill) -> None:
        self._work_on[node] = node.view.finish_prefill(self._work_on[node])
        self._computed_tokens += prefill.computed_tokens
        self._brought.update(host=prefill.host_tokens, disk=prefill.disk_tokens)

    def on_token(self, token: NewToken) -> None:
        """Is called for the first two tokens and the last."""
        now, cluster = self._clock.now, self._cluster
        if token.position == 0:
            if self._arrival.judged:
                seconds = now - self._sent_at + cluster.setup.profile.request_seconds / 2
                record, length = cluster.record, len(self._tokens)
                record.first_tokens.append(seconds)
                record.prompt_tokens += length
                record.cached_tokens += max(0, length - self._computed_tokens)
                record.brought_tokens += self._brought
                record.split_requests += self._prompt is not None
                if now > self.deadline:
                    self.miss_if_waiting()
            self._first_token_at = now
        elif token.position == 1:
            cluster.record.note_gaps(now - self._first_token_at, 1)
        if token.finish:
            self._finish(gaps=token.position)

    def _finish(self, gaps: int) -> None:
        cluster = self._cluster
        for node in list(self._work_on):
            self._remove_work(node)
        if self._clock.now >= cluster.record.lead_in_seconds:
            cluster.record.output_tokens += gaps + 1
        if self._arrival.judged:
            seconds = self._clock.now - self._first_token_at
            allowed = gaps * cluster.setup.targets.inter_token_ms / 1000
            if gaps:
                cluster.record.mean_gaps.append(seconds / gaps)
            if not self._is_late:
                waited = self._started_at - self._first_token_at
                cause = Cause.LINK if waited > allowed / 2 else Cause.DECODE_STEPS
                cluster.judge(cause if seconds > allowed else None)
        cluster.on_finished(self._arrival)

    def _why_late(self) -> Cause:
        decode, now = self._decode, self._clock.now
        if self._started_at and now - self._started_at > self._started_at - self._sent_at:
            return Cause.DECODE_PREFILL  # the tail of a partial split
        is_reserved = self._staging and not self._staging.watcher
        if not decode or (is_reserved and now - self._reserved_at > self._reserved_at - self._sent_at):
            return Cause.PROMPT_POOL
        scheduler = decode.scheduler
        # A hand-off keeps its room on the decode node while it waits for the prompt node or the link.
        if len(scheduler.staging) > len(scheduler.running) + len(scheduler.forwarded):
            source = self._prompt
            backlog = max(decode.received_by, source.sent_by if source else 0) - now
            queued = source.view.queue_load * source.costs.token_seconds if source else 0
            return Cause.LINK if backlog > queued else Cause.PROMPT_POOL
        is_full = not scheduler.spare_slots or decode.pool.available < (1 - _NEARLY_FULL) * decode.pool.total
        return Cause.DECODE_ROOM if is_full or self._prompt else Cause.DECODE_PREFILL

    @property
    def _root_key(self) -> bytes:
        return root_key_of(self._arrival)

    def _choice(self, purpose: Purpose) -> Sequence:
        return Sequence(
            purpose,
            self._tokens[:],
            len(self._tokens),
            self._root_key,
            sampling=_GREEDY,
            max_tokens=self._arrival.request.output_tokens,
            request=self,
            kv=SequenceKV(self._keys[:]),  # hashed once, for the router and both nodes
        )

    def _head_only(self, purpose: Purpose, tokens: int) -> Sequence:
        keys = self._keys[: tokens // self._cluster.setup.block_size]
        return Sequence(
            purpose, self._tokens[:tokens], tokens, self._root_key, request=self, kv=SequenceKV(keys)
        )

    def _remove_work(self, node: SimulatedReplica) -> None:
        node.view.remove(self._work_on.pop(node))


def root_key_of(arrival: Arrival) -> bytes:
    return b"lap %d" % arrival.lap
