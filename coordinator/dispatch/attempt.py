"""One try at a request on the nodes chosen for it, through the Node service's explicit operations."""

from __future__ import annotations

import asyncio
import dataclasses
import time
from collections.abc import Callable

from coordinator.dispatch.ledger import Ledger
from coordinator.pools.linking import relink
from coordinator.pools.member import Member
from coordinator.pools.view import Work
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.rpc import relay_errors
from kvrelay_proto.v1 import common_pb2, node_pb2


class Attempt:
    """`on_end` is called once, with the error if there is one, unless `abandon` comes first."""

    def __init__(
        self,
        request_id: int,
        number: int,
        ledger: Ledger,
        prompt: tuple[Member, Work] | None,
        decode: tuple[Member, Work] | None,
        on_end: Callable[[RelayError | None], None],
    ) -> None:
        self.number = number
        self._request_id = request_id
        self._ledger = ledger
        self._prompt = prompt and prompt[0]
        self._decode = decode and decode[0]
        self._on_end = on_end
        self._ended = False
        self._first_tokens = asyncio.Event()
        self._decoding_since: float | None = None
        # The nodes that it still needs, and those that hold something which they will not free unasked.
        self._engaged = dict(filter(None, (prompt, decode)))
        self._holding: set[Member] = set()
        for member, work in self._engaged.items():
            member.tenants[request_id] = self
            member.view.add(work)
        route = ledger.route
        route.prompt_node = self._prompt.id if self._prompt else ""
        route.decode_node = route.transport = ""
        route.attempts = number
        self._task = asyncio.create_task(self._drive())

    def abandon(self) -> None:
        """Stops, and frees what the nodes hold."""
        self._ended = True
        self._task.cancel()
        for member in self._holding:
            member.complete(self._request_id, self.number)
        self._holding.clear()
        for member in list(self._engaged):
            self._disengage(member)

    # What the nodes report

    def on_prefill(self, member: Member, report: node_pb2.PrefillReport) -> None:
        self._ledger.note_prefill(report)
        work = self._engaged[member]
        self._engaged[member] = dataclasses.replace(work, prefill_tokens=0)
        member.view.remove(Work(prefill_tokens=work.prefill_tokens))
        if member is self._decode:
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
                self._first_tokens.set()
        elif choice_ended and not finish and self._decode:
            self._decode.complete(self._request_id, self.number, choice)

    def fail(self, error: RelayError) -> None:
        self._end(error)

    # The way through the nodes

    async def _drive(self) -> None:
        try:
            with relay_errors():
                if self._prompt and self._decode:
                    await self._hand_off(self._prompt, self._decode)
                elif self._prompt:
                    await self._run_prompt(self._prompt)
                if self._decode:
                    await self._run_decoder(self._decode)
        except RelayError as error:
            if error.reason is Reason.NOT_LINKED and self._prompt and self._decode:
                relink(self._decode, self._prompt)
            self._end(error)

    async def _hand_off(self, prompt: Member, decode: Member) -> None:
        job, route = self._ledger.job, self._ledger.route
        staging = self._ticket(decode)
        # Decode blocks first: a finished prefill then never waits for room, holding the prompt node's.
        reserved = await decode.stub.ReserveKv(
            node_pb2.ReserveKvRequest(ticket=staging, prompt=job.prompt, choices=job.choices)
        )
        source = await self._run_prompt(prompt)
        pulled = await decode.stub.PullKv(node_pb2.PullKvRequest(ticket=staging, source=source))
        self._holding.remove(prompt)  # confirming the lease has ended it
        route.transport, route.decode_cached_tokens = pulled.transport, reserved.cached_tokens
        route.kv_bytes += pulled.kv_bytes
        route.transfer_ms += pulled.transfer_ms
        await decode.stub.MergeKv(node_pb2.MergeKvRequest(ticket=staging))
        await self._first_tokens.wait()
        self._disengage(prompt)
        self._decoding_since = time.monotonic()

    async def _run_prompt(self, prompt: Member) -> node_pb2.Ticket:
        job, ticket = self._ledger.job, self._ticket(prompt)
        await prompt.stub.RunPrompt(
            node_pb2.RunPromptRequest(
                ticket=ticket,
                prompt=job.prompt,
                sampling=job.sampling,
                choices=job.choices,
                lend=self._decode is not None,
            )
        )
        return ticket

    async def _run_decoder(self, decode: Member) -> None:
        job = self._ledger.job
        self._ledger.route.decode_node = decode.id
        await decode.stub.RunDecoder(
            node_pb2.RunDecoderRequest(
                ticket=self._ticket(decode),
                prompt=job.prompt,
                sampling=job.sampling,
                continuations=self._ledger.continuations(),
            )
        )

    def _ticket(self, member: Member) -> node_pb2.Ticket:
        self._holding.add(member)
        return member.ticket(self._request_id, self.number)

    def _finish(self, ended_by_node: bool) -> None:
        if self._decoding_since is not None:
            self._ledger.route.decode_ms = (time.monotonic() - self._decoding_since) * 1000
        if ended_by_node and (self._decoding_since is not None or not self._decode):
            self._holding.clear()
        self._end(None)

    def _end(self, error: RelayError | None) -> None:
        if not self._ended:
            self.abandon()
            self._on_end(error)

    def _disengage(self, member: Member) -> None:
        del member.tenants[self._request_id]
        member.view.remove(self._engaged.pop(member))
