"""One try at a request on the nodes chosen for it, through the Node service's explicit operations."""

from __future__ import annotations

import asyncio
import time
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator
from typing import Any

from coordinator.dispatch.demand import Demand
from coordinator.dispatch.ledger import Ledger
from coordinator.monitoring.tallies import Tally
from coordinator.pools.linking import relink
from coordinator.pools.member import Member
from coordinator.pools.view import Work
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.rpc import relay_errors
from kvrelay_proto.v1 import common_pb2, node_pb2

# A move that has not brought the KV over by then is given up, and the KV is computed again.
MOVE_SECONDS = 10.0


class Attempt:
    """`on_end` is called once, with the error if there is one, unless `abandon` comes first."""

    def __init__(
        self,
        ledger: Ledger,
        request_ids: Iterator[int],
        prompt: tuple[Member, Work] | None,
        decode: tuple[Member, Work] | None,
        on_end: Callable[[RelayError | None], None],
        head_tokens: int = 0,
    ) -> None:
        """With fewer `head_tokens` than the prompt has, the prompt node supplies only those."""
        route, whole = ledger.route, ledger.job.prompt
        self._is_partial = 0 < head_tokens < len(whole.token_ids)
        self._head = _first_tokens_of(whole, head_tokens) if self._is_partial else whole
        self.number = route.attempts = route.attempts + 1
        self.is_moving = False
        self._ids: dict[Member, int] = defaultdict(lambda: ledger.request_id)  # as each node knows it
        self._ledger = ledger
        self._timeline = ledger.timeline
        self._request_ids = request_ids
        self._prompt = prompt and prompt[0]
        self._decode = decode and decode[0]
        self._on_end = on_end
        self._ended = False
        self._reported: set[Member] = set()  # that they have done their part of the prefill
        self._prompt_node_done = asyncio.Event()
        self._decoding_since: float | None = None
        # The nodes that it still needs, and the tickets under which they hold what only it can free.
        self._engaged: dict[Member, Work] = {}
        self._held: set[tuple[Member, int]] = set()
        for member, work in filter(None, (prompt, decode)):
            self._engage(member, work)
        route.prompt_node = self._prompt.id if self._prompt else ""
        route.prompt_node_tokens = len(self._head.token_ids) if self._prompt else 0
        route.decode_node = route.transport = ""
        self._task = asyncio.create_task(self._guarded(self._drive))

    def abandon(self) -> None:
        """Stops, and frees what the nodes hold."""
        self._ended = True
        self._task.cancel()
        self._complete_all_but(None)
        for member in list(self._engaged):
            self._disengage(member)

    @property
    def can_move(self) -> bool:
        return self._task.done() and self._decoding_since is not None and self._ledger.has_first_tokens

    def demand(self) -> Demand:
        assert self._decode
        return self._ledger.demand(self._decode.info.layout, may_split=False)

    def move(self, target: Member, work: Work) -> None:
        """Takes the running answers and their KV to another decode node."""
        assert self._decode
        source, self.is_moving = self._decode, True
        # After a change of role, the target may be the node that has completed this request's prefill.
        self._ids[target] = next(self._request_ids)
        self._timeline.enter("transfer", self._decode_tally(target))
        self._engage(target, work)
        self._task = asyncio.create_task(self._guarded(lambda: self._move(source, target)))

    def note_recovery(self, cause: str) -> None:
        """Counts it against a node that was lost, or else against the one that it was last on."""
        if self._prompt and self._prompt.lost.is_set() and self._decoding_since is None:
            place = self._prompt_tally(self._prompt)
        elif self._decode and (self._decode.lost.is_set() or cause == "handoff"):
            place = self._decode_tally(self._decode)
        else:
            place = self._timeline.phases[-1].place
        place.totals[f"{cause}_recoveries"] += 1

    # What the nodes report

    def on_prefill(self, member: Member, report: node_pb2.PrefillReport) -> None:
        is_head = member is self._prompt and self._decoding_since is None
        is_tail = self._is_partial and not is_head
        self._ledger.note_prefill(report, is_tail)
        # Later reports follow preemptions, which count as part of decoding.
        if not self._reported or (is_tail and member not in self._reported):
            self._reported.add(member)
            self._timeline.note_prefill(report)
            if self._decode:
                self._timeline.enter("transfer" if is_head else "decode", self._decode_tally(self._decode))
        if self._is_partial and is_head:
            self._prompt_node_done.set()
        self._engaged[member] = member.view.finish_prefill(self._engaged[member])
        if member is not self._prompt:
            self._ledger.route.decode_prefill_tokens += report.computed_tokens
            if self._decoding_since is None:
                self._ledger.route.decode_cached_tokens = report.cached_tokens
                self._decoding_since = time.monotonic()

    def on_prompt_scores(self, scores: node_pb2.PromptScores) -> None:
        self._ledger.note_prompt_scores(scores)

    def on_token(
        self,
        choice: int,
        index: int,
        token_id: int,
        finish: node_pb2.Finish,
        logprob: common_pb2.TokenLogprob | None,
    ) -> None:
        ledger = self._ledger
        choice_ended = ledger.commit(choice, index, token_id, finish, logprob)
        if choice_ended and not ledger.open_choices:
            self._finish(ended_by_node=bool(finish))
        elif self._decoding_since is None:
            if ledger.has_first_tokens:
                self._prompt_node_done.set()
        elif choice_ended and not finish and self._decode:
            self._decode.complete(self._ids[self._decode], self.number, choice)

    def fail(self, error: RelayError) -> None:
        self._end(error)

    # The way through the nodes

    async def _guarded(self, steps: Callable[[], Coroutine[Any, Any, None]]) -> None:
        try:
            with relay_errors():
                await steps()
        except RelayError as error:
            if error.reason is Reason.NOT_LINKED and self._prompt and self._decode:
                relink(self._decode, self._prompt)
            self._end(error)

    async def _drive(self) -> None:
        if self._prompt and self._decode:
            await self._hand_off(self._prompt, self._decode)
        elif self._prompt:
            await self._run_prompt(self._prompt)
        if self._decode:
            phase = "decode" if self._prompt and not self._is_partial else "prefill"
            self._timeline.enter(phase, self._decode_tally(self._decode))
            await self._run_decoder(self._decode, {})

    async def _hand_off(self, prompt: Member, decode: Member) -> None:
        job, route = self._ledger.job, self._ledger.route
        staging = self._ticket(decode, self._ids[decode])
        self._timeline.enter("queue", self._decode_tally(decode))
        # Decode blocks first: a finished prefill then never waits for room, holding the prompt node's.
        reserved = await decode.stub.ReserveKv(
            node_pb2.ReserveKvRequest(
                ticket=staging, prompt=self._head, choices=job.choices, max_tokens=job.sampling.max_tokens
            )
        )
        self._timeline.note_lookup(
            self._decode_tally(decode), len(self._head.token_ids), reserved.cached_tokens
        )
        await self._pull_and_merge(decode, staging, prompt, await self._run_prompt(prompt))
        route.decode_cached_tokens = reserved.cached_tokens
        await self._prompt_node_done.wait()
        self._disengage(prompt)
        self._engaged[decode] = decode.view.finish_hand_off(self._engaged[decode])
        self._decoding_since = time.monotonic()

    async def _run_prompt(self, prompt: Member) -> node_pb2.Ticket:
        job, ticket = self._ledger.job, self._ticket(prompt, self._ids[prompt])
        self._timeline.enter("prefill", self._prompt_tally(prompt))
        await prompt.stub.RunPrompt(
            node_pb2.RunPromptRequest(
                ticket=ticket,
                prompt=self._head,
                sampling=None if self._is_partial else job.sampling,
                choices=job.choices,
                lend=self._decode is not None,
            )
        )
        return ticket

    async def _pull_and_merge(
        self, reader: Member, staging: node_pb2.Ticket, source: Member, lent: node_pb2.Ticket
    ) -> None:
        # Sent together, so that the merge follows the pull without a round trip.
        pull = reader.stub.PullKv(node_pb2.PullKvRequest(ticket=staging, source=lent))
        merge = reader.stub.MergeKv(node_pb2.MergeKvRequest(ticket=staging, after_pull=True))
        try:
            pulled = await pull
            self._held.remove((source, lent.request_id))  # confirming the lease has ended it
            route = self._ledger.route
            route.transport = pulled.transport
            route.kv_bytes += pulled.kv_bytes
            route.transfer_ms += pulled.transfer_ms
            if pulled.kv_bytes and (meter := reader.view.sources.get(source.info.epoch)):
                meter.observe(pulled.kv_bytes, pulled.transfer_ms / 1000)
            self._timeline.note_transfer(source.id, self._decode_tally(reader), pulled)
            await merge
        finally:
            merge.cancel()

    async def _run_decoder(self, decode: Member, staged: dict[int, int]) -> None:
        job = self._ledger.job
        self._ledger.route.decode_node = decode.id
        continuations = [
            node_pb2.Continuation(choice=choice, token_ids=tokens, staged_request_id=staged.get(choice))
            for choice, tokens in self._ledger.open_choices.items()
        ]
        await decode.stub.RunDecoder(
            node_pb2.RunDecoderRequest(
                ticket=self._ticket(decode, self._ids[decode]),
                prompt=job.prompt,
                sampling=job.sampling,
                continuations=continuations,
            )
        )

    async def _move(self, source: Member, target: Member) -> None:
        try:
            staged = await asyncio.wait_for(self._carry_kv(source, target), MOVE_SECONDS)
        except asyncio.TimeoutError:
            raise RelayError(Reason.LINK_FAILED, f"the KV was not moved within {MOVE_SECONDS:g} s.") from None
        if self._ended:
            return  # before Python 3.12, wait_for can swallow a cancellation
        self._disengage(source)
        self._decode, self.is_moving = target, False
        self._ledger.route.moves += 1
        self._decode_tally(source).totals["moves"] += 1
        self._timeline.enter("decode", self._decode_tally(target))
        await self._run_decoder(target, staged)
        self._held -= {(target, staged[choice]) for choice in staged}
        self._complete_all_but((target, self._ids[target]))

    async def _carry_kv(self, source: Member, target: Member) -> dict[int, int]:
        """Stops the answers on the source, and returns the request id of each one's staging."""
        ledger = self._ledger
        ids = {choice: next(self._request_ids) for choice in ledger.open_choices}
        lent = {choice: self._ticket(source, loan_id) for choice, loan_id in ids.items()}
        stopped = await source.stub.LendKv(
            node_pb2.LendKvRequest(ticket=source.ticket(self._ids[source], self.number), loan_ids=ids)
        )
        # Its last tokens travel apart from this reply. An answer that it does not list has finished.
        generated = {loan.choice: loan.generated_tokens for loan in stopped.loans}
        while any(len(tokens) != generated.get(choice) for choice, tokens in ledger.open_choices.items()):
            await asyncio.sleep(0.001)
        loans = [loan for loan in stopped.loans if loan.kv_tokens and loan.choice in ledger.open_choices]
        # One by one, so that the later answers find the prompt's blocks there already.
        for loan in loans:
            prompt, staging = node_pb2.Prompt(), self._ticket(target, ids[loan.choice])
            prompt.CopyFrom(ledger.job.prompt)
            prompt.token_ids.extend(ledger.open_choices[loan.choice])
            del prompt.token_ids[loan.kv_tokens :]
            await target.stub.ReserveKv(node_pb2.ReserveKvRequest(ticket=staging, prompt=prompt))
            await self._pull_and_merge(target, staging, source, lent[loan.choice])
        return {loan.choice: ids[loan.choice] for loan in loans}

    # Bookkeeping

    def _ticket(self, member: Member, request_id: int) -> node_pb2.Ticket:
        self._held.add((member, request_id))
        ticket, origin = member.ticket(request_id, self.number), self._ledger.job.origin
        ticket.label, ticket.traceparent = origin.request_id, origin.span.traceparent
        return ticket

    # By the part that a node has in this attempt, which outlasts a change of its role.

    def _prompt_tally(self, member: Member) -> Tally:
        return self._timeline.place("prompt", member.id)

    def _decode_tally(self, member: Member) -> Tally:
        return self._timeline.place("decode", member.id)

    def _complete_all_but(self, kept: tuple[Member, int] | None) -> None:
        for member, request_id in self._held - {kept}:
            member.complete(request_id, self.number)
        self._held &= {kept}

    def _finish(self, ended_by_node: bool) -> None:
        if self._decoding_since is not None:
            self._ledger.route.decode_ms = (time.monotonic() - self._decoding_since) * 1000
        last_node = self._decode or self._prompt
        if last_node and ended_by_node and (self._decoding_since is not None or not self._decode):
            self._held.discard((last_node, self._ids[last_node]))
        self._end(None)

    def _end(self, error: RelayError | None) -> None:
        if not self._ended:
            self.abandon()
            self._on_end(error)

    def _engage(self, member: Member, work: Work) -> None:
        self._engaged[member] = work
        member.tenants[self._ids[member]] = self
        member.view.add(work)

    def _disengage(self, member: Member) -> None:
        del member.tenants[self._ids[member]]
        member.view.remove(self._engaged.pop(member))


def _first_tokens_of(prompt: node_pb2.Prompt, count: int) -> node_pb2.Prompt:
    head = node_pb2.Prompt()
    head.CopyFrom(prompt)
    del head.token_ids[count:]
    return head
