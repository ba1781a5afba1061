"""One try at a request on the nodes chosen for it, through the Node service's explicit operations."""

from __future__ import annotations

import asyncio
import enum
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, Protocol

from coordinator.cluster.fetch import fetch_prefix
from coordinator.cluster.links import relink
from coordinator.cluster.node_client import NodeClient
from coordinator.dispatch.request_state import RequestState
from coordinator.job import internal_error
from coordinator.observability.counters import Counters
from coordinator.routing.node_view import Work
from coordinator.routing.request import RoutingRequest
from kvrelay_common.rpc import outlasting_cancellation, relay_errors
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import common_pb2, node_pb2

# A migration that takes longer than this is abandoned, and the KV is recomputed.
MOVE_SECONDS = 10.0


class AttemptState(enum.Enum):
    """A split request goes through HANDING_OFF, and any other through PREFILLING."""

    QUEUED = enum.auto()  # for a place in the node's admission window; no node has heard of it
    PREFILLING = enum.auto()
    HANDING_OFF = enum.auto()
    DECODING = enum.auto()
    MIGRATING = enum.auto()  # from a draining node, and then it is DECODING again
    ENDED = enum.auto()


class AttemptListener(Protocol):
    """Exactly one of the first two methods is called, unless `abandon` comes first."""

    def on_attempt_end(self, error: RelayError | None) -> None: ...

    def on_attempt_withdrawn(self) -> None:
        """Nothing has failed, but the request must be routed again."""

    def can_hold(self, tokens: int) -> bool:
        """Whether some ready node could hold a sequence of this length."""


class Attempt:
    commit: Callable[..., None] | None

    def __init__(
        self,
        request: RequestState,
        request_ids: Iterator[int],
        prompt: tuple[NodeClient, Work] | None,
        decode: tuple[NodeClient, Work] | None,
        listener: AttemptListener,
        head_tokens: int = 0,
        peer: tuple[NodeClient, int] | None = None,
    ) -> None:
        """With fewer `head_tokens` than the prompt has, the prompt node supplies only those.

        With `peer`, the first of the two nodes begins by fetching so many tokens from that node's cache.
        """
        route, whole = request.route, request.job.prompt
        self._request = request
        self.state = AttemptState.QUEUED
        self.number = route.attempts + 1
        self.queue_order = whole.priority, request.request_id
        self.team = request.job.origin.team
        self.nodes = [client for client, _ in filter(None, (prompt, decode))]  # all that it has used
        self._is_partial = 0 < head_tokens < len(whole.token_ids)
        self._head = _first_tokens_of(whole, head_tokens) if self._is_partial else whole
        self._ids: dict[NodeClient, int] = defaultdict(lambda: request.request_id)  # as each node knows it
        self._timeline = request.timeline
        self._request_ids = request_ids
        self._prompt = prompt and prompt[0]
        self._decode = decode and decode[0]
        self._peer = peer
        self._listener = listener
        self._sampling = (
            request.sampling_within(decode[0].view.token_limit) if decode else request.job.sampling
        )
        self._task: asyncio.Task[None] | None = None
        self._reported: set[NodeClient] = set()  # that they have done their part of the prefill
        self._prompt_node_done = asyncio.Event()
        self._token_arrived = asyncio.Event()  # set only while it migrates
        self._decode_began = 0.0
        # The nodes that it still needs, and the tickets under which they hold what only it can free.
        self._engaged: dict[NodeClient, Work] = {}
        self._held: set[tuple[NodeClient, int]] = set()
        for client, work in filter(None, (prompt, decode)):
            self._engage(client, work)
        route.prompt_node = self._prompt.id if self._prompt else ""
        route.prompt_node_tokens = len(self._head.token_ids) if self._prompt else 0
        route.decode_node = route.transport = ""
        # A prompt node is asked only once the decode node has room, so one window bounds both.
        gate = self.nodes[-1]
        gate.window.enter(self)
        if self.is_queued:
            self._timeline.enter("queue", (self._decode_counters if decode else self._prompt_counters)(gate))

    @property
    def state(self) -> AttemptState:
        return self._state

    @state.setter
    def state(self, state: AttemptState) -> None:
        self._state = state
        # Most tokens need only to be committed, and a further call for each would slow the dispatcher.
        self.commit = self._request.commit if state is AttemptState.DECODING else None

    def start(self) -> None:
        self.state = AttemptState.HANDING_OFF if self._prompt and self._decode else AttemptState.PREFILLING
        self._request.route.attempts = self.number
        self._run(self._drive)

    def abandon(self) -> None:
        """Stops, and frees what the nodes hold."""
        self.state = AttemptState.ENDED
        if self._task:
            self._task.cancel()
        self._complete_all_but(None)
        for client in list(self._engaged):
            self._disengage(client)

    def withdraw(self) -> None:
        if self.state is not AttemptState.ENDED:
            self.abandon()
            self._listener.on_attempt_withdrawn()

    @property
    def team_weight(self) -> float:
        return self._request.job.prompt.team_weight or 1.0

    @property
    def is_queued(self) -> bool:
        return self.state is AttemptState.QUEUED

    @property
    def can_move(self) -> bool:
        is_started = self._task is not None and self._task.done()
        return self.state is AttemptState.DECODING and is_started and self._request.has_first_tokens

    def routing_request(self) -> RoutingRequest:
        assert self._decode
        return self._request.routing_request(self._decode.info.layout, may_split=False)

    def move(self, target: NodeClient, work: Work) -> None:
        """Takes the running choices and their KV to another decode node."""
        assert self._decode
        source, self.state = self._decode, AttemptState.MIGRATING
        # After a change of role, the target may be the node that has completed this request's prefill.
        self._ids[target] = next(self._request_ids)
        self._timeline.enter("transfer", self._decode_counters(target))
        self.nodes.append(target)
        self._engage(target, work)
        self._run(lambda: self._move(source, target))

    def note_recovery(self, cause: str) -> None:
        """Counts it against a node that was lost, or else against the one that it was last on."""
        if self._prompt and self._prompt.lost.is_set() and not self._decode_began:
            place = self._prompt_counters(self._prompt)
        elif self._decode and (self._decode.lost.is_set() or cause == "handoff"):
            place = self._decode_counters(self._decode)
        else:
            place = self._timeline.phases[-1].place
        place.totals[f"{cause}_recoveries"] += 1

    # What the nodes report

    def on_prefill(self, client: NodeClient, report: node_pb2.PrefillReport) -> None:
        is_head = client is self._prompt and self.state in (AttemptState.PREFILLING, AttemptState.HANDING_OFF)
        is_tail = self._is_partial and not is_head
        self._request.note_prefill(report, is_tail)
        # Later reports follow preemptions, which count as part of decoding.
        if not self._reported or (is_tail and client not in self._reported):
            self._reported.add(client)
            self._timeline.note_prefill(report)
            if self._decode:
                self._timeline.enter("transfer" if is_head else "decode", self._decode_counters(self._decode))
        if self._is_partial and is_head:
            self._prompt_node_done.set()
        self._engaged[client] = client.view.finish_prefill(self._engaged[client])
        if not is_head:
            self._request.route.decode_prefill_tokens += report.computed_tokens
            if self.state is AttemptState.PREFILLING:
                self._request.route.decode_cached_tokens = report.cached_tokens
                self._begin_decoding()

    def on_prompt_logprobs(self, scores: node_pb2.PromptScores) -> None:
        self._request.note_prompt_logprobs(scores)

    def on_drafts(self, drafts: node_pb2.VerifiedDrafts) -> None:
        self._request.route.drafted_tokens += drafts.drafted
        self._request.route.accepted_tokens += drafts.accepted

    def on_token(
        self,
        choice: int,
        index: int,
        token_id: int,
        finish: node_pb2.Finish,
        logprob: common_pb2.TokenLogprob | None,
    ) -> None:
        request = self._request
        if finish == node_pb2.FINISH_LENGTH and self._has_outgrown_node(index):
            request.commit(choice, index, token_id, node_pb2.FINISH_NONE, logprob)
            self.withdraw()
            return
        request.commit(choice, index, token_id, finish, logprob)
        if not request.open_choices:
            self._finish(ended_by_node=True)
        elif self.state is not AttemptState.DECODING:
            self._wake_waiter()

    def on_choice_aborted(self, choice: int) -> None:
        """The front end has ended a choice that the node would have gone on with."""
        if not self._request.open_choices:
            self._finish(ended_by_node=False)
        elif self.state is not AttemptState.DECODING:
            self._wake_waiter()
        elif self._decode:
            self._decode.reconciler.complete((self._ids[self._decode], self.number), choice)

    def fail(self, error: RelayError) -> None:
        if self.is_queued:
            self.withdraw()
        else:
            self._end(error)

    def _wake_waiter(self) -> None:
        """A hand-off and a migration both wait for the tokens of the node that they leave."""
        if self.state is AttemptState.MIGRATING:
            self._token_arrived.set()
        elif self._request.has_first_tokens:
            self._prompt_node_done.set()

    def _has_outgrown_node(self, index: int) -> bool:
        """Whether the choice ended only at this node's limit, and another node could take it further."""
        job = self._request.job
        return index + 1 < job.sampling.max_tokens and self._listener.can_hold(
            len(job.prompt.token_ids) + index + 2
        )

    # The way through the nodes

    def _run(self, steps: Callable[[], Coroutine[Any, Any, None]]) -> None:
        async def guarded() -> None:
            try:
                await steps()
            except RelayError as error:
                self._end(error)
            except Exception as error:
                self._end(internal_error(error))

        self._task = asyncio.create_task(guarded())

    async def _drive(self) -> None:
        if self._peer:
            await self._fetch(self.nodes[0], *self._peer)
        if self._prompt and self._decode:
            await self._hand_off(self._prompt, self._decode)
        elif self._prompt:
            await self._run_prompt(self._prompt)
        if self._decode:
            phase = "decode" if self._prompt and not self._is_partial else "prefill"
            self._timeline.enter(phase, self._decode_counters(self._decode))
            await self._run_decoder(self._decode, {})

    async def _fetch(self, reader: NodeClient, source: NodeClient, tokens: int) -> None:
        request, counters = (
            self._request,
            (self._prompt_counters if self._prompt else self._decode_counters)(reader),
        )
        self._timeline.enter("transfer", counters)
        head = _first_tokens_of(request.job.prompt, tokens)
        if fetched := await fetch_prefix(reader, source, head, next(self._request_ids)):
            request.route.peer_node = source.id
            request.route.peer_cached_tokens += fetched.gained_tokens
            self._timeline.note_transfer(source.id, counters, fetched.pull)

    async def _hand_off(self, prompt: NodeClient, decode: NodeClient) -> None:
        staging = self._ticket(decode, self._ids[decode])
        self._timeline.enter("queue", self._decode_counters(decode))
        # Reserve decode blocks first, so that a finished prefill never holds its blocks waiting for them.
        reservation = node_pb2.ReserveKvRequest(
            ticket=staging,
            choices=self._request.job.choices,
            max_tokens=self._sampling.max_tokens,
        )
        reservation.prompt.CopyFrom(self._head)  # a constructor would serialise and parse it
        reserved = await self._call(decode, decode.stub.ReserveKv, reservation)
        self._timeline.note_lookup(
            self._decode_counters(decode), len(self._head.token_ids), reserved.cached_tokens
        )
        lent = await self._run_prompt(prompt)
        await self._pull_and_merge(decode, staging, prompt, lent)
        self._request.route.decode_cached_tokens = reserved.cached_tokens
        await self._prompt_node_done.wait()
        self._forget(prompt, lent.request_id)  # its lease is confirmed, and its tokens are sent
        self._disengage(prompt)
        self._engaged[decode] = decode.view.finish_hand_off(self._engaged[decode])
        self._begin_decoding()

    async def _run_prompt(self, prompt: NodeClient) -> node_pb2.Ticket:
        self._timeline.enter("prefill", self._prompt_counters(prompt))
        call = node_pb2.RunPromptRequest(
            ticket=self._ticket(prompt, self._ids[prompt]),
            sampling=None if self._is_partial else self._sampling,
            choices=self._request.job.choices,
            lend=self._decode is not None,
        )
        call.prompt.CopyFrom(self._head)
        await self._call(prompt, prompt.stub.RunPrompt, call)
        return call.ticket

    async def _pull_and_merge(
        self, reader: NodeClient, staging: node_pb2.Ticket, source: NodeClient, lent: node_pb2.Ticket
    ) -> None:
        # Sent together, so that the merge follows the pull without a round trip.
        pull = outlasting_cancellation(
            reader.stub.PullKv(node_pb2.PullKvRequest(ticket=staging, source=lent))
        )
        merging = node_pb2.MergeKvRequest(ticket=staging, after_pull=True)
        merge = outlasting_cancellation(reader.stub.MergeKv(merging))
        key = staging.request_id, self.number
        try:
            with relay_errors(), reader.reconciler.calling(key):
                with reader.reconciler.calling(key):
                    pulled = await pull
                self._note_pull(reader, source, pulled)
                await merge
        except RelayError as error:
            if error.reason is Reason.NOT_LINKED:
                relink(reader, source)
            raise
        finally:
            merge.cancel()

    def _note_pull(self, reader: NodeClient, source: NodeClient, pulled: node_pb2.PullKvReply) -> None:
        route = self._request.route
        route.transport = pulled.transport
        route.kv_bytes += pulled.kv_bytes
        route.transfer_ms += pulled.transfer_ms
        if pulled.kv_bytes and (meter := reader.view.sources.get(source.info.epoch)):
            meter.observe(pulled.kv_bytes, pulled.transfer_ms / 1000)
        self._timeline.note_transfer(source.id, self._decode_counters(reader), pulled)

    async def _run_decoder(self, decode: NodeClient, staged: dict[int, int]) -> None:
        self._request.route.decode_node = decode.id
        continuations = [
            node_pb2.Continuation(choice=choice, token_ids=tokens, staged_request_id=staged.get(choice))
            for choice, tokens in self._request.open_choices.items()
        ]
        call = node_pb2.RunDecoderRequest(
            ticket=self._ticket(decode, self._ids[decode]),
            sampling=self._sampling,
            continuations=continuations,
            any_role=decode.role != common_pb2.ROLE_DECODE,
        )
        call.prompt.CopyFrom(self._request.job.prompt)
        await self._call(decode, decode.stub.RunDecoder, call)

    def _begin_decoding(self) -> None:
        self.state, self._decode_began = AttemptState.DECODING, time.monotonic()

    async def _move(self, source: NodeClient, target: NodeClient) -> None:
        try:
            staged = await asyncio.wait_for(self._transfer_kv(source, target), MOVE_SECONDS)
        except asyncio.TimeoutError:
            raise RelayError(Reason.LINK_FAILED, f"the KV was not moved within {MOVE_SECONDS:g} s.") from None
        if self.state is AttemptState.ENDED:
            return  # before Python 3.12, wait_for can swallow a cancellation
        if self.routing_request().needed_tokens > target.view.token_limit:  # by the source's last tokens
            self.withdraw()
            return
        for request_id in [request_id for client, request_id in self._held if client is source]:
            self._complete(source, request_id)
        self._disengage(source)
        self._decode, self.state = target, AttemptState.DECODING
        self._sampling = self._request.sampling_within(target.view.token_limit)
        self._request.route.moves += 1
        self._decode_counters(source).totals["moves"] += 1
        self._timeline.enter("decode", self._decode_counters(target))
        await self._run_decoder(target, staged)
        for request_id in staged.values():
            self._forget(target, request_id)
        self._complete_all_but((target, self._ids[target]))

    async def _transfer_kv(self, source: NodeClient, target: NodeClient) -> dict[int, int]:
        """Stops the choices on the source, and returns the request id of each one's staging."""
        request = self._request
        ids = {choice: next(self._request_ids) for choice in request.open_choices}
        lent = {choice: self._ticket(source, loan_id) for choice, loan_id in ids.items()}
        lending = node_pb2.LendKvRequest(ticket=self._ticket(source, self._ids[source]), loan_ids=ids)
        stopped = await self._call(source, source.stub.LendKv, lending)
        # Its last tokens travel apart from this reply. A choice that it does not list has finished.
        generated = {loan.choice: loan.generated_tokens for loan in stopped.loans}
        while any(len(tokens) != generated.get(choice) for choice, tokens in request.open_choices.items()):
            self._token_arrived.clear()
            await self._token_arrived.wait()
        loans = [loan for loan in stopped.loans if loan.kv_tokens and loan.choice in request.open_choices]
        # One by one, so that the later choices find the prompt's blocks there already.
        for loan in loans:
            prompt, staging = node_pb2.Prompt(), self._ticket(target, ids[loan.choice])
            prompt.CopyFrom(request.job.prompt)
            prompt.token_ids.extend(request.open_choices[loan.choice])
            del prompt.token_ids[loan.kv_tokens :]
            reservation = node_pb2.ReserveKvRequest(ticket=staging, prompt=prompt)
            await self._call(target, target.stub.ReserveKv, reservation)
            await self._pull_and_merge(target, staging, source, lent[loan.choice])
        return {loan.choice: ids[loan.choice] for loan in loans}

    # Tickets

    def _ticket(self, client: NodeClient, request_id: int) -> node_pb2.Ticket:
        self._held.add((client, request_id))
        client.reconciler.want((request_id, self.number), lambda: self._on_missing(client))
        ticket, origin = client.ticket(request_id, self.number), self._request.job.origin
        ticket.label, ticket.traceparent = origin.request_id, origin.traceparent
        return ticket

    async def _call(self, client: NodeClient, method: Callable[[Any], Any], call: Any) -> Any:
        with relay_errors(), client.reconciler.calling((call.ticket.request_id, self.number)):
            return await outlasting_cancellation(method(call))

    def _on_missing(self, client: NodeClient) -> None:
        if self.state is not AttemptState.MIGRATING:  # a migration changes tickets, and has its own deadline
            self._end(RelayError(Reason.NOT_SERVING, f"a message to or from {client.id} was lost."))

    def _forget(self, client: NodeClient, request_id: int) -> None:
        self._held.discard((client, request_id))
        client.reconciler.forget((request_id, self.number))

    def _complete(self, client: NodeClient, request_id: int) -> None:
        self._held.remove((client, request_id))
        client.reconciler.complete((request_id, self.number))

    def _complete_all_but(self, kept: tuple[NodeClient, int] | None) -> None:
        for client, request_id in [each for each in self._held if each != kept]:
            self._complete(client, request_id)

    # Bookkeeping

    def _prompt_counters(self, client: NodeClient) -> Counters:
        """A node is counted by its part in this attempt, even if its role has changed since."""
        return self._timeline.place("prompt", client.id)

    def _decode_counters(self, client: NodeClient) -> Counters:
        return self._timeline.place("decode", client.id)

    def _finish(self, ended_by_node: bool) -> None:
        if self._decode_began:
            self._request.route.decode_ms = (time.monotonic() - self._decode_began) * 1000
        last_node = self._decode or self._prompt
        if last_node and ended_by_node and self.state is not AttemptState.HANDING_OFF:
            self._forget(last_node, self._ids[last_node])
        self._end(None)

    def _end(self, error: RelayError | None) -> None:
        if self.state is not AttemptState.ENDED:
            self.abandon()
            self._listener.on_attempt_end(error)

    def _engage(self, client: NodeClient, work: Work) -> None:
        self._engaged[client] = work
        client.handlers[self._ids[client]] = self
        client.view.add(work)

    def _disengage(self, client: NodeClient) -> None:
        del client.handlers[self._ids[client]]
        client.view.remove(self._engaged.pop(client))
        client.window.leave(self)
        client.changed.set()


def _first_tokens_of(prompt: node_pb2.Prompt, count: int) -> node_pb2.Prompt:
    head = node_pb2.Prompt()
    head.CopyFrom(prompt)
    del head.token_ids[count:]
    return head
