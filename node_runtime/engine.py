"""A node's requests from start to end: the scheduler and the step loop, on behalf of their owners."""

from __future__ import annotations

import asyncio
import time
from concurrent.futures import Executor
from typing import Protocol

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.intake import Intake
from node_runtime.ownership import Owner, Request, completed_error
from node_runtime.scheduling.batch import Outcome
from node_runtime.scheduling.block_pool import BlockPool
from node_runtime.scheduling.lease import Lease
from node_runtime.scheduling.policy import Policy
from node_runtime.scheduling.scheduler import Scheduler
from node_runtime.scheduling.sequence import Sequence, State
from node_runtime.step import StepResult
from node_runtime.step_loop import StepLoop, StepRunner


class Runner(StepRunner, Protocol):
    """What the engine needs of a loaded model."""

    layout: node_pb2.KvLayout
    num_blocks: int
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int

    def memory_use(self) -> node_pb2.MemoryUse: ...

    def prepare_grammar(self, grammar: str) -> None: ...


class Engine:
    """Everything here runs on the event loop."""

    def __init__(self, runner: Runner, device_thread: Executor, policy: Policy, epoch: int) -> None:
        self.runner = runner
        self.epoch = epoch
        self.pool = BlockPool(runner.num_blocks, runner.layout.block_size)
        self.scheduler = Scheduler(
            self.pool, policy, runner.max_num_seqs, runner.max_num_batched_tokens, time.monotonic
        )
        self.intake = Intake(runner.layout, runner.vocab_size, runner.max_num_seqs)
        self.steps = StepLoop(self.scheduler, runner, device_thread, self._deliver)
        self.kv_bytes_sent = 0
        self.kv_bytes_received = 0
        self.blocks_being_pinned = 0
        self._owners: dict[int, Owner] = {}
        self._lending: set[Request] = set()

    # Owners

    def attach(self, owner_epoch: int, node_epoch: int) -> Owner:
        self._check_epoch(node_epoch)
        if not owner_epoch:
            raise RelayError(Reason.BAD_REQUEST, "owner is 0. Give a random 64-bit number.")
        if owner_epoch in self._owners:
            self.detach(self._owners[owner_epoch])
        self._share_cache_changes()
        owner = self._owners[owner_epoch] = Owner(owner_epoch)
        owner.outbox.add_cache_changes(dict.fromkeys(self.pool.cached_keys, True))
        owner.outbox.add_load(self.load())
        return owner

    def detach(self, owner: Owner) -> None:
        if self._owners.get(owner.epoch) is owner:
            del self._owners[owner.epoch]
        for request in list(owner.requests.values()):
            self.end(request)
        owner.outbox.close()

    def owner(self, owner_epoch: int) -> Owner:
        if owner_epoch not in self._owners:
            raise RelayError(Reason.STALE_EPOCH, f"owner {owner_epoch} is not attached. Call Attach first.")
        return self._owners[owner_epoch]

    # Requests

    def find(self, ticket: node_pb2.Ticket) -> Request | None:
        self._check_epoch(ticket.node_epoch)
        return self.owner(ticket.owner).find(ticket.request_id, ticket.attempt)

    def open(self, ticket: node_pb2.Ticket, sequences: list[Sequence]) -> Request:
        """Queues a new attempt's sequences, in place of any earlier attempt's."""
        self.check_fit(sequences)
        if self.find(ticket):
            raise RelayError(
                Reason.DUPLICATE_REQUEST, f"request {ticket.request_id} is live here already. Use a new id."
            )
        owner = self.owner(ticket.owner)
        earlier = owner.requests.get(ticket.request_id)
        if owner.is_completed(ticket.request_id, ticket.attempt) or (
            earlier and earlier.attempt > ticket.attempt
        ):
            raise completed_error(ticket.request_id)
        if earlier:
            self.end(earlier)
        request = owner.requests[ticket.request_id] = Request(owner, ticket.request_id, ticket.attempt)
        self.adopt(request, sequences)
        for sequence in sequences:
            self.scheduler.add(sequence)
        return request

    def adopt(self, request: Request, sequences: list[Sequence]) -> None:
        """Makes the request answer for sequences that are about to be scheduled."""
        for parent in sequences:
            for sequence in (parent, *parent.siblings):
                sequence.request, sequence.watcher = request, self._on_change
                request.sequences.append(sequence)
        self.steps.wake()

    def lend(self, request: Request, seconds: float) -> None:
        request.lease = Lease(self.pool, seconds, time.monotonic)
        self._lending.add(request)

    def end(self, request: Request) -> None:
        if request.ended:
            return
        request.ended = True
        del request.owner.requests[request.id]
        request.owner.remember_completed(request.id, request.attempt)
        if request.lease:
            request.lease.end()
            self._lending.discard(request)
        for sequence in request.sequences:
            self.scheduler.end(sequence)
        request.sequences = []  # they point back here, and a cycle would wait for the collector
        for task in request.tasks:
            task.cancel()
        request.changed.set()
        self.steps.wake()

    def settle(self, request: Request) -> None:
        """Ends a request that has nothing left to run or to lend."""
        request.changed.set()
        if request.lease and not request.lease.ended:
            return
        if all(sequence.state is State.ENDED for sequence in request.sequences):
            self.end(request)

    def check_fit(self, sequences: list[Sequence]) -> None:
        """Refuses what could not finish even alone, since it would block the queue for ever."""
        room = self.unpinned_blocks * self.pool.block_size
        for sequence in sequences:
            length = sequence.prompt_length + sequence.max_tokens
            asked = f"{sequence.prompt_length} prompt tokens and {sequence.max_tokens} new ones"
            if sequence.final_length > room:
                raise RelayError(
                    Reason.TOO_LONG,
                    f"{asked} can never fit this node's KV pool, which has room for {room}. "
                    "Ask for fewer, release a prefix, or raise --kv-blocks.",
                )
            if sequence.prompt_length + sequence.draw_limit > self.runner.max_model_len:
                raise RelayError(
                    Reason.TOO_LONG,
                    f"{asked} make {length}, over the limit of {self.runner.max_model_len}. "
                    "Ask for fewer, or raise --max-model-len.",
                )

    @property
    def unpinned_blocks(self) -> int:
        return self.pool.total - self.pool.pinned - self.blocks_being_pinned

    async def prepare(self, sampling: node_pb2.SamplingSpec) -> None:
        """Does the slow part of a request's set-up away from the event loop and the steps."""
        if sampling.grammar:
            await asyncio.to_thread(self.runner.prepare_grammar, sampling.grammar)

    # Reporting

    def load(self) -> node_pb2.NodeLoad:
        scheduler, totals = self.scheduler, self.scheduler.totals
        return node_pb2.NodeLoad(
            blocks=self.pool.counts(),
            running=len(scheduler.running) + len(scheduler.staging),
            waiting=len(scheduler.waiting),
            steps=totals.steps,
            kv_bytes_sent=self.kv_bytes_sent,
            kv_bytes_received=self.kv_bytes_received,
            prefill_tokens=totals.prefill_tokens,
            generated_tokens=totals.generated_tokens,
            preemptions=totals.preemptions,
            memory=self.runner.memory_use(),
        )

    def tick(self) -> None:
        """Expires leases and sends heartbeats. It runs on a timer, so neither waits for traffic."""
        for request in [each for each in self._lending if each.lease and not each.lease.holds()]:
            self._lending.discard(request)
            self.settle(request)
            self.steps.wake()
        self._share_cache_changes()
        load = self.load()
        for owner in self._owners.values():
            owner.outbox.add_load(load)

    def _on_change(self, sequence: Sequence) -> None:
        request: Request = sequence.request
        if request.lease and sequence is request.sequences[0]:
            request.lease.follow(sequence)
        request.changed.set()
        if sequence.state is State.ENDED:  # not now: the step's tokens have yet to be delivered
            asyncio.get_running_loop().call_soon(self.settle, request)

    def _deliver(self, outcome: Outcome, result: StepResult) -> None:
        request: Request
        for sequence in outcome.failed:
            request = sequence.request
            if not request.ended:
                request.owner.outbox.add_failure(request.id, request.attempt, _no_token_error(sequence))
                self.end(request)
        for sequence, position, scores in outcome.prompt_logprobs:
            request = sequence.request
            request.owner.outbox.add_prompt_scores(request.id, request.attempt, position, scores)
        for token in outcome.tokens:
            request = token.sequence.request
            if not request.ended:
                request.owner.outbox.add_token(request.id, request.attempt, token, result)
        for sequence, prefill in outcome.prefills:
            if request := sequence.request:  # a prefix belongs to no request
                request.owner.outbox.add_prefill(request.id, request.attempt, prefill)
        self._share_cache_changes()

    def _share_cache_changes(self) -> None:
        if changes := self.pool.take_changes():
            for owner in self._owners.values():
                owner.outbox.add_cache_changes(changes)

    def _check_epoch(self, node_epoch: int) -> None:
        if node_epoch != self.epoch:
            raise RelayError(
                Reason.STALE_EPOCH, "the node has restarted since that epoch. Call Describe for the new one."
            )


def _no_token_error(sequence: Sequence) -> RelayError:
    if sequence.sampling and (sequence.sampling.grammar or sequence.sampling.logit_bias):
        return RelayError(
            Reason.BAD_REQUEST, "the grammar and the banned tokens leave no token to choose. Loosen them."
        )
    return RelayError(
        Reason.INTERNAL_ERROR, "the model's scores are not numbers. Try --dtype bfloat16 or float32."
    )
