"""A node's requests from start to end: the scheduler and the step loop, on behalf of their sessions."""

from __future__ import annotations

import asyncio
import itertools
import sys
import time
from array import array
from concurrent.futures import Executor
from typing import Protocol

from kvrelay_common.cost_model.messages import encode_token_budget
from kvrelay_common.cost_model.token_budget import TokenBudget
from kvrelay_proto.block_hash import TOKEN_TYPECODE
from kvrelay_proto.errors import NodeFault, Reason, RelayError
from kvrelay_proto.v1 import common_pb2, node_pb2
from node_runtime.engine.sessions import (
    MAX_WAITING,
    Request,
    Session,
    SessionManager,
    completed_error,
    over_quota_error,
    overloaded_error,
)
from node_runtime.engine.step_loop import StepLoop, StepRunner
from node_runtime.engine.validation import RequestValidator
from node_runtime.grammar.mask_pool import MaskPool
from node_runtime.grammar.worker_client import Vocabulary
from node_runtime.kv_cache.block_pool import BlockPool
from node_runtime.kv_cache.lease import Lease
from node_runtime.scheduler.batch import Outcome
from node_runtime.scheduler.output import ModelRunnerOutput, SamplingSpec
from node_runtime.scheduler.policy import Policy
from node_runtime.scheduler.quota import Quota
from node_runtime.scheduler.scheduler import Scheduler
from node_runtime.scheduler.sequence import Purpose, Sequence, State
from node_runtime.step_costs.cost_estimator import CostEstimator

_SHARE_PACE_SECONDS = 1.0


class Runner(StepRunner, Protocol):
    """What the engine needs of a loaded model."""

    layout: node_pb2.KvLayout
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
        policy: Policy,
        epoch: int,
        costs: CostEstimator | None = None,
        vocabulary: Vocabulary | None = None,
    ) -> None:
        """Without a vocabulary, as for a scripted runner, grammars have no effect."""
        super().__init__(epoch)
        self.runner = runner
        self.costs = costs
        self.pool = BlockPool(runner.num_blocks, runner.layout.block_size)
        self.scheduler = Scheduler(
            self.pool,
            policy,
            runner.max_num_seqs,
            runner.max_num_batched_tokens,
            time.monotonic,
            costs.token_budget if costs else None,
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
        self.blocks_being_pinned = 0
        self._step_finished = asyncio.Event()
        self._lending: set[Request] = set()
        # Sequences that computed NaN, until it is known whether they or the device are at fault.
        self._overflowed: list[Sequence] = []
        self._probe: Sequence | None = None
        self._shared_pace: TokenBudget | None = None
        self._pace_shared_at = 0.0

    def take_role(self, role: common_pb2.Role, policy: Policy) -> None:
        """Hand-offs that wait for room are sent back, or two swapped nodes could wait on each other."""
        if role != self._role:
            self._role, self.scheduler.policy = role, policy
            for sequence in list(self.scheduler.waiting):
                request = sequence.request
                if request and not sequence.quota and (request.lease or sequence.purpose is Purpose.STAGE):
                    self.end(request, RelayError(Reason.WRONG_ROLE, "the node has changed its role."))
            self.tick()  # the sessions hear of it at once

    # Sessions

    def attach(self, session_id: int, node_epoch: int, manual: node_pb2.ManualClient | None) -> Session:
        session = self._new_session(session_id, node_epoch)
        self._share_cache_changes()
        if manual is not None:
            session.quota, session.cluster_id = self._grant_quota(manual), manual.cluster_id
        self._sessions[session_id] = session
        session.events.add_cache_changes(dict.fromkeys(self.pool.cached_keys, True))
        session.events.add_load(self.load())
        if self.costs:
            session.events.add_costs(encode_token_budget(self.costs.token_budget))
        return session

    def heed_target(self, itl_slo_ms: float) -> None:
        if self.costs:
            self.costs.heed_target(itl_slo_ms)
            self.scheduler.token_budget = self.costs.token_budget

    def detach(self, session: Session) -> None:
        super().detach(session)
        if session.quota:
            self.scheduler.quotas.discard(session.quota)
            self.steps.wake()

    def _grant_quota(self, manual: node_pb2.ManualClient) -> Quota:
        if manual.cluster_id in self.manual_sessions:
            raise RelayError(
                Reason.DUPLICATE_NODE,
                f"cluster_id {manual.cluster_id} is attached here already. Use another.",
            )
        quota = Quota(manual.blocks or max(1, self.pool.total // 4), manual.slots or 1)
        slots = self.scheduler.spare_slots
        if self.is_shared:
            slots = min(slots, self.automatic_slots - self.runner.max_num_seqs // 2)
        if quota.slots > slots:
            raise RelayError(
                Reason.NO_FREE_BLOCKS,
                f"the node can spare {max(0, slots)} batch slots, not {quota.slots}. "
                "Ask for fewer, or raise --max-num-seqs.",
            )
        self.check_can_set_aside(quota.blocks, at_once=True)
        self.scheduler.quotas.add(quota)
        return quota

    # Requests

    def open(self, ticket: node_pb2.Ticket, sequences: list[Sequence]) -> Request:
        """Queues a new attempt's sequences, in place of any earlier attempt's."""
        self.check_fit(sequences, self.session(ticket.owner).quota)
        if sequences and len(self.scheduler.waiting) >= MAX_WAITING:
            raise overloaded_error()
        request = self._new_request(ticket)
        request.trace.begin(is_prompt=bool(sequences) and sequences[0].purpose is Purpose.PREFILL)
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
                if self.masks and sequence.sampling and sequence.sampling.grammar:
                    sequence.masked = -1
                if quota := request.session.quota:
                    sequence.quota = quota
                    quota.holders.append(sequence)
        self.steps.wake()

    def lend(self, request: Request, seconds: float) -> Lease:
        quota = request.session.quota
        request.lease = Lease(self.pool, seconds, time.monotonic, waits_for_reader=quota is not None)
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

    def settle(self, request: Request) -> None:
        """Ends a request that has nothing left to run or to lend."""
        request.changed.set()
        if any(each.over_quota and each.purpose is Purpose.PREFILL for each in request.sequences):
            self.end(request, over_quota_error())
        if request.lease and not request.lease.ended:
            return
        if all(sequence.state is State.ENDED for sequence in request.sequences):
            self.end(request)

    async def wait_for_writes(self, sequences: list[Sequence]) -> None:
        """Returns once no step in flight writes the blocks of any of them."""
        while any(each.writers for each in sequences):
            self._step_finished.clear()
            await self._step_finished.wait()

    def check_fit(self, sequences: list[Sequence], quota: Quota | None = None) -> None:
        """Refuses what could not finish even alone, since it would block the queue for ever."""
        room = (quota.blocks if quota else self.automatic_blocks) * self.pool.block_size
        slots = quota.slots if quota else self.automatic_slots
        for sequence in sequences:
            if quota and sequence.purpose is Purpose.GENERATE:
                raise RelayError(Reason.BAD_REQUEST, "a manual client generates with StepDecoder.")
            if sequence.slots_wanted > slots:
                raise RelayError(
                    Reason.BAD_REQUEST,
                    f"{sequence.slots_wanted} answers do not fit {slots} batch slots. "
                    "Ask for fewer, or raise --max-num-seqs.",
                )
            length = sequence.prompt_length + sequence.max_tokens
            asked = f"{sequence.prompt_length} prompt tokens and {sequence.max_tokens} new ones"
            if sequence.final_length > room:
                raise RelayError(
                    Reason.TOO_LONG,
                    f"This model's maximum context length is {room} tokens on this node, so {asked} can "
                    "never fit its KV pool. "
                    "Ask for fewer, release a prefix, or raise --kv-blocks.",
                )
            if sequence.prompt_length + sequence.sample_limit > self.runner.max_model_len:
                raise RelayError(
                    Reason.TOO_LONG,
                    f"This model's maximum context length is {self.runner.max_model_len} tokens, but "
                    f"{asked} make {length}. "
                    "Ask for fewer, or raise --max-model-len.",
                )

    def check_can_set_aside(self, blocks: int, at_once: bool = False) -> None:
        """For a pin or a quota. What has been accepted must still fit alone, or it would wait for ever."""
        pool, scheduler = self.pool, self.scheduler
        left, kept = self.automatic_blocks - blocks, (pool.total + 1) // 2 if self.is_shared else 0
        if left < kept:
            raise RelayError(
                Reason.NO_FREE_BLOCKS,
                f"{blocks} KV blocks cannot be set aside: prefixes and quotas may take {pool.total - kept} "
                f"of the {pool.total}, and have {pool.total - self.automatic_blocks}. "
                "Release a prefix, ask for less, or raise --kv-blocks.",
            )
        live = itertools.chain(scheduler.waiting, scheduler.running, scheduler.staging)
        if (at_once and blocks > scheduler.spare_blocks) or any(
            pool.blocks_for(each.final_length) > left for each in live if not each.quota
        ):
            raise RelayError(
                Reason.NO_FREE_BLOCKS, "live requests need those blocks. Try again when they have ended."
            )

    @property
    def is_shared(self) -> bool:
        """Whether a coordinator, or another session of automatic work, is attached."""
        return any(not session.quota for session in self._sessions.values())

    @property
    def automatic_blocks(self) -> int:
        """A manual client's pins count twice here, which errs on the safe side."""
        quotas = sum(quota.blocks for quota in self.scheduler.quotas)
        return max(0, self.pool.total - self.pool.pinned - self.blocks_being_pinned - quotas)

    @property
    def automatic_slots(self) -> int:
        return self.runner.max_num_seqs - sum(quota.slots for quota in self.scheduler.quotas)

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
            cost_error=self.costs.median_error if self.costs else None,
            draining=self.draining,
            role=self._role,
            stalled_seconds=self.steps.stalled_seconds,
            manual_blocks=sum(quota.blocks for quota in scheduler.quotas),
            manual_slots=sum(quota.slots for quota in scheduler.quotas),
        )

    def tick(self) -> None:
        """Expires leases and sends heartbeats. It runs on a timer, so neither waits for traffic."""
        for request in [each for each in self._lending if each.lease and not each.lease.holds()]:
            self._lending.discard(request)
            self.settle(request)
            self.steps.wake()
        self._share_cache_changes()
        self._share_pace()
        load = self.load()
        for session in self._sessions.values():
            session.events.add_load(load)

    def _on_change(self, sequence: Sequence) -> None:
        request: Request = sequence.request
        if request.lease and sequence.purpose is Purpose.PREFILL and sequence is request.sequences[0]:
            request.lease.follow(sequence)
        request.changed.set()
        prefill = sequence.prefill
        if prefill and sequence.state is State.RUNNING and prefill.cached_tokens == len(sequence.tokens):
            request.session.events.add_prefill(request.id, request.attempt, prefill)  # no step will
        if sequence.state is State.ENDED:  # not now: the step's tokens have yet to be delivered
            asyncio.get_running_loop().call_soon(self.settle, request)
            if self.masks:
                self.masks.forget(sequence)

    def _deliver(self, outcome: Outcome, result: ModelRunnerOutput) -> None:
        self._step_finished.set()
        request: Request
        for sequence in outcome.failed:
            self.end(sequence.request, _no_token_error())
        if outcome.overflowed or self._overflowed:
            self._judge_overflows(outcome)
        for sequence, position, scores in outcome.prompt_logprobs:
            request = sequence.request
            request.session.events.add_prompt_scores(request.id, request.attempt, position, scores)
        for token in outcome.tokens:
            request = token.sequence.request
            if not request or request.ended:  # a probe belongs to no request
                continue
            if not request.stepped:
                request.session.events.add_token(request.id, request.attempt, token, result)
            elif token.sequence.prompt_length + token.position == token.sequence.fed:
                request.stepped.set_result((token.token_id, result.logits.get(token.sample_index, b"")))
        for sequence, prefill in outcome.prefills:
            if request := sequence.request:  # a prefix belongs to no request
                request.session.events.add_prefill(request.id, request.attempt, prefill)
                request.trace.note_prefill(prefill)
        self._share_cache_changes()

    def _judge_overflows(self, outcome: Outcome) -> None:
        """Requests fail once the device has computed any row soundly. Otherwise they go on elsewhere."""
        if self._probe in outcome.overflowed:
            raise NodeFault("the device computed NaN or infinity for a prompt that was sound at the start")
        self._overflowed += outcome.overflowed
        if outcome.has_sound_row or not (self.automatic_slots and self.automatic_blocks):
            for sequence in self._overflowed:
                if sequence.request:
                    self.end(sequence.request, overflow_error())
                self.scheduler.end(sequence)
            if self._probe:
                self.scheduler.end(self._probe)
            self._overflowed, self._probe = [], None
        elif not self._probe:
            prompt = array(TOKEN_TYPECODE, [self.runner.probe_token])
            self._probe = Sequence(Purpose.PREFILL, prompt, 1, b"probe", -sys.maxsize, SamplingSpec(), 1)
            self.scheduler.add(self._probe)

    def _share_pace(self) -> None:
        token_budget, now = self.scheduler.token_budget, time.monotonic()
        if (
            token_budget
            and token_budget is not self._shared_pace
            and now >= self._pace_shared_at + _SHARE_PACE_SECONDS
        ):
            self._shared_pace, self._pace_shared_at, costs = (
                token_budget,
                now,
                encode_token_budget(token_budget),
            )
            for session in self._sessions.values():
                session.events.add_costs(costs)

    def _share_cache_changes(self) -> None:
        if changes := self.pool.take_changes():
            for session in self._sessions.values():
                session.events.add_cache_changes(changes)


def overflow_error() -> RelayError:
    return RelayError(
        Reason.NUMERIC_OVERFLOW,
        "these tokens make the model compute NaN or infinity, which usually means that they overflow "
        "float16. Change the prompt, or serve the model with --dtype bfloat16 or float32.",
    )


def _no_token_error() -> RelayError:
    return RelayError(
        Reason.BAD_REQUEST, "the grammar and the banned tokens leave no token to choose. Loosen them."
    )
