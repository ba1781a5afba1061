"""Runs jobs on the pools. A job whose attempt fails goes on elsewhere from its committed tokens."""

from __future__ import annotations

import asyncio
import itertools
import logging
from array import array

from coordinator.dispatch.attempt import Attempt
from coordinator.dispatch.ledger import Ledger
from coordinator.dispatch.router import Demand, Router
from coordinator.job import Job, JobListener, RunningJob
from coordinator.limits import MAX_QUEUED_REQUESTS
from coordinator.pools.prefixes import PrefixCatalog
from coordinator.pools.roster import Roster
from kvrelay_proto.block_keys import TOKEN_TYPECODE, extend_keys, root_key, short_key
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from kvrelay_proto.v1.common_pb2 import ROLE_DECODE, ROLE_PROMPT

log = logging.getLogger(__name__)

_MAX_ATTEMPTS = 4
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
    ) -> None:
        self.roster = roster
        self.router = router
        self.node_wait_seconds = node_wait_seconds
        self._prefixes = prefixes
        self.live: set[_Dispatch] = set()
        self._asked_limit = max_model_len
        self._request_ids = itertools.count(1)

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
        if self.roster.live_requests >= MAX_QUEUED_REQUESTS:
            raise RelayError(
                Reason.OVERLOADED, f"{MAX_QUEUED_REQUESTS} requests are waiting or running. Try again later."
            )
        return _Dispatch(self, next(self._request_ids), job, listener)

    def close(self) -> None:
        for dispatch in list(self.live):
            dispatch.fail(RelayError(Reason.NOT_SERVING, "the coordinator is shutting down."))


class _Dispatch:
    """One job's series of attempts."""

    def __init__(self, dispatcher: Dispatcher, request_id: int, job: Job, listener: JobListener) -> None:
        self._dispatcher = dispatcher
        self._roster = dispatcher.roster
        self._request_id = request_id
        self._listener = listener
        self._ledger = Ledger(job, listener)
        self._attempt: Attempt | None = None
        self._waiting: asyncio.Task[None] | None = None
        self._may_split = True
        self._live = True
        if self._roster.serving:
            self._begin()
        else:
            self._waiting = asyncio.create_task(self._begin_when_possible())
        self._roster.live_requests += 1
        dispatcher.live.add(self)

    def cancel(self) -> None:
        if self._live:
            self._live = False
            self._roster.live_requests -= 1
            self._dispatcher.live.remove(self)
            if self._attempt:
                self._attempt.abandon()
            if self._waiting:
                self._waiting.cancel()
            self._attempt = self._waiting = None

    def _begin(self) -> None:
        members = {
            role: {member.view: member for member in self._roster.ready(role)}
            for role in (ROLE_PROMPT, ROLE_DECODE)
        }
        prompts, decodes = members[ROLE_PROMPT], members[ROLE_DECODE]
        demand = self._demand()
        placement = self._dispatcher.router.place(demand, list(prompts), list(decodes))
        if not placement:
            raise self._refusal(demand, max(view.max_num_seqs for view in decodes))
        self._ledger.route.reason = placement.reason
        self._attempt = Attempt(
            self._request_id,
            self._ledger.route.attempts + 1,
            self._ledger,
            (prompts[placement.prompt], placement.prompt_work) if placement.prompt else None,
            (decodes[placement.decode], placement.decode_work) if placement.decode else None,
            self._on_attempt_end,
        )

    async def _begin_when_possible(self) -> None:
        seconds = self._dispatcher.node_wait_seconds
        try:
            await asyncio.sleep(_RETRY_PAUSE_SECONDS * self._ledger.route.attempts**2)
            deadline = asyncio.get_running_loop().time() + seconds
            while self._live and not self._roster.serving:
                await asyncio.wait_for(self._roster.changed(), deadline - asyncio.get_running_loop().time())
            if self._live:
                self._begin()
        except asyncio.TimeoutError:
            message = f"no decode node was ready for {seconds:g} s. `kvrelay status` shows why."
            self.fail(RelayError(Reason.NOT_SERVING, message))
        except RelayError as error:
            self.fail(error)

    def _on_attempt_end(self, error: RelayError | None) -> None:
        route = self._ledger.route
        if error is None:
            self.cancel()
            self._listener.on_done(route)
        elif error.reason not in (*_HAND_OFF_FAILURES, *_NODE_FAILURES):
            self.fail(error)
        elif route.attempts >= _MAX_ATTEMPTS:
            self.fail(RelayError(Reason.NOT_SERVING, f"gave up after {route.attempts} attempts: {error}"))
        else:
            log.warning("request %r goes on after: %s", self._ledger.job.request_id, error)
            self._may_split &= error.reason not in _HAND_OFF_FAILURES
            self._waiting = asyncio.create_task(self._begin_when_possible())

    def fail(self, error: RelayError) -> None:
        if self._live:
            self.cancel()
            self._listener.on_error(error)

    def _demand(self) -> Demand:
        job, layout = self._ledger.job, self._roster.layout
        assert layout is not None
        tokens = array(TOKEN_TYPECODE, job.prompt.token_ids)
        keys: list[bytes] = []
        root = root_key(layout, job.prompt.cache_salt)
        extend_keys(keys, root, tokens, layout.block_size, len(tokens) // layout.block_size)
        return Demand(
            prompt_tokens=len(tokens),
            max_tokens=job.sampling.max_tokens,
            choices=len(self._ledger.open_choices),
            keys=[short_key(key) for key in keys],
            may_split=self._may_split and not self._ledger.begun,
        )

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
