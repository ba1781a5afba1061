"""The native engine: runs each session's requests on the scheduler, and sends the session their results."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Callable, Collection
from concurrent.futures import Executor
from typing import Protocol

from kvrelay_common.cost_model.messages import encode_token_budget
from kvrelay_common.cost_model.token_budget import TokenBudget
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import common_pb2, node_pb2
from node_runtime.engine.capacity import NodeCapacity
from node_runtime.engine.overflow import OverflowCheck
from node_runtime.engine.sessions import (
    MAX_WAITING,
    Request,
    Session,
    SessionManager,
    completed_error,
    displaced_error,
    over_quota_error,
    overloaded_error,
)
from node_runtime.engine.step_loop import StepLoop, StepRunner
from node_runtime.engine.validation import RequestValidator
from node_runtime.grammar.mask_pool import MaskPool
from node_runtime.grammar.worker_client import Vocabulary
from node_runtime.kv_cache.block_pool import Entry
from node_runtime.kv_cache.groups import CacheGroup
from node_runtime.kv_cache.lease import Lease
from node_runtime.kv_cache.manager import KVCacheManager
from node_runtime.kv_cache.sequence_kv import IN_POOL, ON_DISK, ON_HOST
from node_runtime.kv_cache.tiers import TierCopy
from node_runtime.scheduler.batch import StepOutcome
from node_runtime.scheduler.output import ModelRunnerOutput, Speculation
from node_runtime.scheduler.policy import SchedulingPolicy
from node_runtime.scheduler.quota import QuotaScheduler
from node_runtime.scheduler.sequence import Purpose, Sequence, State
from node_runtime.scheduler.speculation import Speculator
from node_runtime.step_costs.cost_estimator import StepCostEstimator

_BUDGET_UPDATE_SECONDS = 1.0


class Runner(StepRunner, Protocol):
    """What the engine needs of a loaded model."""

    layout: node_pb2.KvLayout
    cache_groups: tuple[CacheGroup, ...]
    num_blocks: int
    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    probe_token: int  # a prompt that gave finite logits when the node started

    def memory_use(self) -> node_pb2.MemoryUse: ...


class Engine(SessionManager):
    """Everything here runs on the event loop."""

    def __init__(
        self,
        runner: Runner,
        device_thread: Executor,
        policy: SchedulingPolicy,
        epoch: int,
        costs: StepCostEstimator | None = None,
        vocabulary: Vocabulary | None = None,
        stages: int = 1,
        speculation: Speculation | None = None,
    ) -> None:
        """Without a vocabulary, as for a scripted runner, grammars have no effect."""
        super().__init__(epoch)
        self.runner = runner
        self.costs = costs
        self.kv_cache = KVCacheManager(runner.cache_groups, runner.num_blocks, runner.layout.block_size)
        self.pool = self.kv_cache.pool
        self.scheduler = QuotaScheduler(
            self.kv_cache,
            policy,
            runner.max_num_seqs,
            runner.max_num_batched_tokens,
            time.monotonic,
            costs.token_budget if costs else None,
            stages,
        )
        if speculation:
            self.scheduler.speculator = Speculator(speculation, self.kv_cache)
        self.capacity = NodeCapacity(
            self.scheduler,
            runner.max_num_seqs,
            runner.max_model_len,
            is_shared=lambda: any(not session.quota for session in self.sessions),
        )
        self.validator = RequestValidator(runner.layout, runner.vocab_size, runner.max_num_seqs)
        self.masks: MaskPool | None = None
        if vocabulary:
            self.masks = MaskPool(
                vocabulary,
                runner.max_num_seqs,
                wake=lambda: self.steps.wake(),
                fail=lambda sequence, error: self.end(sequence.request, error),
            )
        self.steps: StepLoop = StepLoop(
            self.scheduler, runner, device_thread, self._deliver, costs, self.masks
        )
        self._role = common_pb2.ROLE_UNSPECIFIED
        self.kv_bytes_sent = 0
        self.kv_bytes_received = 0
        self.fetched_tokens = 0
        self.describe_tiers: Callable[[node_pb2.NodeLoad], None] = lambda load: None
        # Both are set if the node runs LoRA adapters.
        self.want_adapter: Callable[[str], None] | None = None
        self.describe_adapters: Callable[[node_pb2.NodeLoad], None] = lambda load: None
        self._lending: set[Request] = set()
        self._overflow = OverflowCheck(self.scheduler, self.capacity, runner.probe_token, self.end)
        self._write_finished = asyncio.Event()
        self._sent_budget: TokenBudget | None = None
        self._budget_sent_at = 0.0

    def take_role(self, role: common_pb2.Role, policy: SchedulingPolicy) -> None:
        """Fails the queued hand-offs, or two nodes that swap roles could wait for each other."""
        if role != self._role:
            self._role, self.scheduler.policy = role, policy
            for sequence in list(self.scheduler.queue.sequences):
                request = sequence.request
                if request and (request.lease or sequence.purpose is Purpose.STAGE):
                    self.end(request, RelayError(Reason.WRONG_ROLE, "the node has changed its role."))
            self.tick()  # the sessions hear of it at once

    # Sessions

    def attach(self, session_id: int, node_epoch: int, manual: node_pb2.ManualClient | None) -> Session:
        session = self._new_session(session_id, node_epoch)
        self._send_cache_changes()
        if manual is not None:
            if manual.cluster_id in self.manual_sessions:
                raise RelayError(
                    Reason.DUPLICATE_NODE,
                    f"cluster_id {manual.cluster_id} is attached here already. Use another.",
                )
            session.quota, session.cluster_id = self.capacity.grant_quota(manual), manual.cluster_id
        self._sessions[session_id] = session
        session.events.add_cache_changes(dict.fromkeys(self.pool.cached_keys, True))
        if tiers := self.kv_cache.tiers:
            for tier in (ON_HOST, ON_DISK):
                session.events.add_cache_changes(dict.fromkeys(tiers.keys(tier), True), tier)
        session.events.add_load(self.load())
        if self.costs:
            session.events.add_costs(encode_token_budget(self.costs.token_budget))
        return session

    def set_itl_target(self, itl_slo_ms: float) -> None:
        if self.costs:
            self.costs.set_itl_target(itl_slo_ms / self.scheduler.stages)  # a token passes through all
            self.scheduler.token_budget = self.costs.token_budget

    def detach(self, session: Session) -> None:
        super().detach(session)
        if session.quota:
            self.capacity.release_quota(session.quota)
            self.steps.wake()

    # Requests

    def open(self, ticket: node_pb2.Ticket, sequences: list[Sequence]) -> Request:
        """Queues a new attempt's sequences, in place of any earlier attempt's."""
        self.capacity.check_fit(sequences, self.session(ticket.owner).quota)
        adapter = sequences[0].needed_adapter if sequences else ""
        if adapter and (not self.want_adapter or self.session(ticket.owner).quota):
            raise RelayError(
                Reason.BAD_REQUEST, "a LoRA adapter needs --enable-lora, and a coordinator's session."
            )
        if sequences and len(self.scheduler.waiting) >= MAX_WAITING:
            raise overloaded_error()
        request = self._new_request(ticket)
        request.trace.begin(is_prompt=bool(sequences) and sequences[0].purpose is Purpose.PREFILL)
        self.adopt(request, sequences)
        for sequence in sequences:
            self.scheduler.add(sequence)
        if adapter and self.want_adapter:
            self.want_adapter(adapter)
        return request

    def adopt(self, request: Request, sequences: list[Sequence]) -> None:
        """Gives the request sequences that are about to be scheduled."""
        for parent in sequences:
            for sequence in (parent, *parent.siblings):
                sequence.request, sequence.watcher = request, self._on_change
                request.sequences.append(sequence)
                if self.masks and sequence.sampling and sequence.sampling.grammar:
                    sequence.masked = -1
                if quota := request.session.quota:
                    self.scheduler.charge(sequence, quota)
        self.steps.wake()

    def lend(self, request: Request, seconds: float) -> Lease:
        quota = request.session.quota
        request.lease = Lease(self.kv_cache, seconds, time.monotonic, waits_for_reader=quota is not None)
        if quota:
            quota.holders.append(request.lease)
        self._lending.add(request)
        return request.lease

    def end(self, request: Request, failure: RelayError | None = None) -> None:
        if request.ended:
            return
        request.ended = True
        request.trace.end(failure)
        if request.stepped and not request.stepped.done():
            request.stepped.set_result(failure or completed_error(request.id))
        elif failure:
            request.session.events.add_failure(request.id, request.attempt, failure)
        del request.session.requests[request.id]
        request.session.remember_completed(request.id, request.attempt)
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

    def refuse(self, request: Request, error: RelayError) -> None:
        """Ends a request that has not begun. A call that is waiting for it fails alike."""
        request.refusal = error
        self.end(request, error)

    def settle(self, request: Request) -> None:
        """Ends a request that has nothing left to run or to hand off."""
        request.changed.set()
        if any(each.over_quota and each.purpose is Purpose.PREFILL for each in request.sequences):
            self.end(request, over_quota_error())
        if request.lease and not request.lease.ended:
            return
        if all(sequence.state is State.ENDED for sequence in request.sequences):
            self.end(request)

    async def wait_for_writes(self, sequences: list[Sequence]) -> None:
        """Returns once no step or load in flight writes their blocks, even if they have ended."""
        while any(sequence.writers for sequence in sequences):
            self._write_finished.clear()
            await self._write_finished.wait()

    def finish_copy(self, copy: TierCopy, seconds: float, failed: Collection[Entry] = ()) -> None:
        self.scheduler.finish_copy(copy, seconds, failed)
        self._write_finished.set()
        self.steps.wake()

    # Reporting

    def load(self) -> node_pb2.NodeLoad:
        scheduler, counters = self.scheduler, self.scheduler.counters
        load = node_pb2.NodeLoad(
            blocks=self.pool.counts(),
            running=len(scheduler.running) + len(scheduler.staging) + len(scheduler.loading),
            waiting=len(scheduler.waiting),
            steps=counters.steps,
            kv_bytes_sent=self.kv_bytes_sent,
            kv_bytes_received=self.kv_bytes_received,
            prefill_tokens=counters.prefill_tokens,
            generated_tokens=counters.generated_tokens,
            preemptions=counters.preemptions,
            memory=self.runner.memory_use(),
            cost_error=self.costs.median_error if self.costs else None,
            draining=self.draining,
            role=self._role,
            stalled_seconds=self.steps.stalled_seconds,
            manual_blocks=self.capacity.manual_blocks,
            manual_slots=self.capacity.manual_slots,
            cached_tokens=counters.cached_tokens,
            fetched_tokens=self.fetched_tokens,
        )
        if speculator := scheduler.speculator:
            load.drafted_tokens, load.accepted_tokens = speculator.drafted_tokens, speculator.accepted_tokens
        self.describe_tiers(load)
        self.describe_adapters(load)
        return load

    def tick(self) -> None:
        """Expires leases and sends heartbeats. It runs on a timer, so neither waits for traffic."""
        for request in [each for each in self._lending if each.lease and not each.lease.holds()]:
            self._lending.discard(request)
            self.settle(request)
            self.steps.wake()
        self._send_cache_changes()
        self._send_token_budget()
        load = self.load()
        for session in self._sessions.values():
            session.events.add_load(load)

    def _on_change(self, sequence: Sequence) -> None:
        request: Request = sequence.request
        if request.lease and sequence.purpose is Purpose.PREFILL and sequence is request.sequences[0]:
            request.lease.follow(sequence)
        if sequence.displaced:  # at once, because its pull must not touch the blocks again
            self.refuse(request, displaced_error(request.id))
        request.changed.set()
        prefill = sequence.prefill
        if prefill and sequence.state is State.RUNNING and prefill.cached_tokens == len(sequence.tokens):
            request.session.events.add_prefill(request.id, request.attempt, prefill)  # it has no step
        if sequence.state is State.ENDED:  # not now: the step's tokens have yet to be delivered
            asyncio.get_running_loop().call_soon(self.settle, request)
            if self.masks:
                self.masks.forget(sequence)

    def _deliver(self, outcome: StepOutcome, result: ModelRunnerOutput) -> None:
        request: Request
        for sequence in outcome.failed:
            self.end(sequence.request, _no_token_error())
        self._overflow.observe(outcome)
        for sequence, position, logprobs in outcome.prompt_logprobs:
            request = sequence.request
            request.session.events.add_prompt_scores(request.id, request.attempt, position, logprobs)
        for sequence, drafted, accepted in outcome.verified:
            request = sequence.request
            request.session.events.add_drafts(request.id, request.attempt, drafted, accepted)
        for token in outcome.tokens:
            request = token.sequence.request
            if not request or request.ended:  # a probe belongs to no request
                continue
            if not request.stepped:
                request.session.events.add_token(request.id, request.attempt, token, result)
            elif token.sequence.prompt_length + token.position == token.sequence.draft_start:
                request.stepped.set_result((token.token_id, result.logits.get(token.sample_index, b"")))
        for sequence, prefill in outcome.prefills:
            if request := sequence.request:  # a prefix belongs to no request
                request.session.events.add_prefill(request.id, request.attempt, prefill)
                request.trace.note_prefill(prefill)
        self._write_finished.set()
        self._send_cache_changes()

    def _send_token_budget(self) -> None:
        budget, now = self.scheduler.token_budget, time.monotonic()
        if (
            budget
            and budget is not self._sent_budget
            and now >= self._budget_sent_at + _BUDGET_UPDATE_SECONDS
        ):
            self._sent_budget, self._budget_sent_at = budget, now
            costs = encode_token_budget(budget)
            for session in self._sessions.values():
                session.events.add_costs(costs)

    def _send_cache_changes(self) -> None:
        by_tier = {IN_POOL: self.pool.take_changes()}
        if tiers := self.kv_cache.tiers:
            by_tier |= {tier: tiers.take_changes(tier) for tier in (ON_HOST, ON_DISK)}
        for tier, changes in by_tier.items():
            for session in self._sessions.values() if changes else ():
                session.events.add_cache_changes(changes, tier)


def _no_token_error() -> RelayError:
    return RelayError(
        Reason.BAD_REQUEST,
        "the grammar and the banned or allowed tokens leave no token to choose. Loosen them.",
    )
