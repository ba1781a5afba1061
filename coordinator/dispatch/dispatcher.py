"""Runs jobs on the pools. A job whose attempt fails goes on elsewhere from its committed tokens."""

from __future__ import annotations

import asyncio
import itertools
import logging

from coordinator.dispatch.attempt import Attempt
from coordinator.dispatch.draining import vacate
from coordinator.dispatch.ledger import Ledger
from coordinator.dispatch.router import Demand, Placement, Router
from coordinator.job import Job, JobListener, RunningJob, outcome_of
from coordinator.limits import MAX_QUEUED_REQUESTS
from coordinator.monitoring.timeline import Timelines
from coordinator.pools.member import Member
from coordinator.pools.prefixes import PrefixCatalog
from coordinator.pools.roster import Roster
from coordinator.pools.view import NodeView
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.features import check_sampling
from kvrelay_proto.v1 import node_pb2
from kvrelay_proto.v1.common_pb2 import ROLE_DECODE, ROLE_PROMPT

log = logging.getLogger(__name__)

# Failures in a row with no token in between. A request that kills nodes takes this many at most.
MAX_FRUITLESS_ATTEMPTS = 4
# From this many on, requests take turns, so that one which kills nodes does not use up its neighbours' tries.
_FRUITLESS_TO_SUSPECT = 2
# A node refuses connections a moment before it is known to be lost.
_RETRY_PAUSE_SECONDS = 0.01
# The nodes are alive, but the KV did not arrive. The decode node then computes it.
_HAND_OFF_FAILURES = (Reason.LEASE_ENDED, Reason.KV_NOT_FOUND, Reason.LINK_FAILED, Reason.NOT_LINKED)
_NODE_FAILURES = (Reason.NOT_SERVING, Reason.STALE_EPOCH, Reason.REQUEST_CANCELLED, Reason.WRONG_ROLE)


class Dispatcher:
    def __init__(
        self,
        roster: Roster,
        prefixes: PrefixCatalog,
        router: Router,
        max_model_len: int | None,
        node_wait_seconds: float,
        timelines: Timelines,
    ) -> None:
        self.roster = roster
        self.router = router
        self.timelines = timelines
        self.node_wait_seconds = node_wait_seconds
        self.live: set[_Dispatch] = set()
        self.request_ids = itertools.count(1)
        self.suspects_turn = asyncio.Lock()
        self._prefixes = prefixes
        self._asked_limit = max_model_len

    @property
    def serving(self) -> bool:
        return self.roster.serving

    @property
    def max_model_len(self) -> int:
        """0 until a decode node has joined, and the last one's limit while there is none."""
        limits = [member.view.token_limit for member in self.roster.ready(ROLE_DECODE)]
        limit = max(limits, default=self.roster.last_token_limit)
        return min(limit, self._asked_limit or limit)

    def prefix(self, prefix_id: int) -> node_pb2.Prefix:
        return self._prefixes.get(prefix_id)

    def submit(self, job: Job, listener: JobListener) -> RunningJob:
        if self.roster.closing:
            raise _shutting_down()
        if self.roster.live_requests >= MAX_QUEUED_REQUESTS:
            raise RelayError(
                Reason.OVERLOADED, f"{MAX_QUEUED_REQUESTS} requests are waiting or running. Try again later."
            )
        # A node would refuse too, but by then a stream has begun with status 200.
        check_sampling(job.sampling, self.roster.backend, self.roster.unsupported)
        return _Dispatch(self, job, listener)

    def place(self, demand: Demand) -> tuple[Placement | None, dict[NodeView, Member]]:
        """A routing decision, and the member behind each view in it."""
        prompts, decodes = (
            {member.view: member for member in self.roster.ready(role)} for role in (ROLE_PROMPT, ROLE_DECODE)
        )
        return self.router.place(demand, list(prompts), list(decodes)), prompts | decodes

    async def vacate(self, member: Member) -> None:
        await vacate(member, self.roster, self.router)

    def close(self) -> None:
        for dispatch in list(self.live):
            dispatch.fail(_shutting_down())


class _Dispatch:
    """One job's series of attempts."""

    def __init__(self, dispatcher: Dispatcher, job: Job, listener: JobListener) -> None:
        self._dispatcher = dispatcher
        self._roster = dispatcher.roster
        self._listener = listener
        self._ledger = Ledger(next(dispatcher.request_ids), job, listener, dispatcher.timelines)
        self._timeline = self._ledger.timeline
        self._attempt: Attempt | None = None
        self._waiting: asyncio.Task[None] | None = None
        self._may_split = True
        self._fruitless = 0
        self._live = True
        if self._roster.can_decode and not job.resumed:
            try:
                self._begin()
            except RelayError as error:
                self._timeline.end(outcome_of(error))
                raise
        else:
            self._waiting = asyncio.create_task(self._begin_when_possible())
        self._roster.live_requests += 1
        dispatcher.live.add(self)

    def cancel(self) -> None:
        if self._live:
            self._live = False
            self._timeline.end(self._ledger.job.origin.outcome or "cancelled")
            self._roster.live_requests -= 1
            self._dispatcher.live.remove(self)
            if self._attempt:
                self._attempt.abandon()
            if self._waiting:
                self._waiting.cancel()
            self._attempt = self._waiting = None

    def fail(self, error: RelayError) -> None:
        if self._live:
            self._timeline.end(outcome_of(error))
            self.cancel()
            self._listener.on_error(error)

    def _begin(self) -> None:
        assert self._roster.layout is not None
        demand = self._ledger.demand(self._roster.layout, self._may_split)
        placement, members = self._dispatcher.place(demand)
        if not placement:
            largest_batch = max(member.view.max_num_seqs for member in self._roster.ready(ROLE_DECODE))
            raise self._refusal(demand, largest_batch)
        self._ledger.route.reason = placement.reason
        self._ledger.route.predicted_ttft_ms = (placement.first_token_seconds or 0) * 1000
        self._ledger.progressed.clear()
        self._attempt = Attempt(
            self._ledger,
            self._dispatcher.request_ids,
            (members[placement.prompt], placement.prompt_work) if placement.prompt else None,
            (members[placement.decode], placement.decode_work) if placement.decode else None,
            self._on_attempt_end,
            placement.head_tokens,
        )

    async def _begin_when_possible(self) -> None:
        self._timeline.enter("queue")
        try:
            if not self._ledger.route.attempts and self._ledger.replay():
                self._on_attempt_end(None)
            elif self._fruitless < _FRUITLESS_TO_SUSPECT:
                await self._until_decodable()
                self._begin()
            else:
                await self._until_decodable()
                async with self._dispatcher.suspects_turn:
                    await self._until_decodable()
                    self._begin()
                    await self._ledger.progressed.wait()
        except RelayError as error:
            self.fail(error)

    async def _until_decodable(self) -> None:
        await asyncio.sleep(_RETRY_PAUSE_SECONDS * self._fruitless**2)
        seconds, clock = self._dispatcher.node_wait_seconds, asyncio.get_running_loop().time
        deadline = clock() + seconds
        while not self._roster.can_decode:
            if clock() >= deadline:
                raise RelayError(
                    Reason.NOT_SERVING,
                    f"no decode node was ready for {seconds:g} s. `kvrelay status` shows why.",
                )
            await self._roster.changed(deadline - clock())

    def _on_attempt_end(self, error: RelayError | None) -> None:
        if error is None:
            self._timeline.end("finished")
            self.cancel()
            self._listener.on_done(self._ledger.route)
            return
        # A prompt node's first token is progress too, but a request gets only one of those.
        if self._ledger.progressed.is_set():
            self._fruitless = 0
        self._fruitless += error.reason is not Reason.WRONG_ROLE  # that is an operator's doing
        if error.reason not in (*_HAND_OFF_FAILURES, *_NODE_FAILURES):
            self.fail(error)
        elif self._fruitless >= MAX_FRUITLESS_ATTEMPTS:
            message = f"gave up after {self._fruitless} attempts in a row had failed. The last: {error}"
            self.fail(RelayError(Reason.GAVE_UP, message))
        else:
            job = self._ledger.job
            log.info("request %r goes on after: %s", job.request_id, error, extra=job.origin.log_fields)
            if self._attempt:
                self._attempt.note_recovery("handoff" if error.reason in _HAND_OFF_FAILURES else "node")
            self._may_split &= error.reason not in _HAND_OFF_FAILURES
            if self._waiting:
                self._waiting.cancel()
            self._waiting = asyncio.create_task(self._begin_when_possible())

    def _refusal(self, demand: Demand, largest_batch: int) -> RelayError:
        if demand.choices > largest_batch:
            return RelayError(
                Reason.BAD_REQUEST,
                f"n is {demand.choices}, and a batch holds {largest_batch}. "
                "Lower n, or raise --max-num-seqs.",
                "n",
            )
        return RelayError(
            Reason.TOO_LONG,
            f"{demand.prompt_tokens} prompt tokens and {demand.max_tokens} new ones can never fit a decode "
            f"node, whose limit is {self._dispatcher.max_model_len}. Ask for fewer, or raise --kv-blocks.",
        )


def _shutting_down() -> RelayError:
    return RelayError(Reason.NOT_SERVING, "the coordinator is shutting down. Try another, or again later.")
