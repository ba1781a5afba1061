"""The requests of a light node. Each step gives every one of them a token, at a fixed rate and no cost."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from kvrelay.tools.bench.coordinator.script import token_at
from kvrelay_proto.v1 import node_pb2


@dataclass(slots=True)
class _Sequence:
    request_id: int
    attempt: int
    stream: int  # its seed
    index: int
    end: int
    max_tokens: int


class LightSteps:
    """It serves the calls of a request with one choice, whether or not that is split."""

    def __init__(self, script: Sequence[int], rate: float, load: node_pb2.NodeLoad) -> None:
        self.step_times: list[float] = []
        self.first_steps: dict[int, int] = {}  # by stream
        self._script = script
        self._interval = 1 / rate
        self._load = load
        self._running: list[_Sequence] = []
        self._reserved: set[tuple[int, int]] = set()
        self._event = node_pb2.NodeEvent()
        self._has_work = asyncio.Event()

    async def run(self, send: Callable[[node_pb2.NodeEvent], Awaitable[None]]) -> None:
        due = 0.0
        while True:
            if not self._running:
                await self._has_work.wait()
                due = time.perf_counter()
            # A late step is made up for by the next, but a pause is not followed by a burst.
            due = max(due + self._interval, time.perf_counter() - self._interval)
            await asyncio.sleep(due - time.perf_counter())
            self._has_work.clear()
            await send(self._step())

    async def run_decoder(self, call: node_pb2.RunDecoderRequest) -> node_pb2.RunDecoderReply:
        index = len(call.continuations[0].token_ids)
        self._reserved.discard((call.ticket.request_id, call.ticket.attempt))
        if not index:
            self._report_prefill(call.ticket, call.prompt)
        self._add(call.ticket, call.sampling, index, call.sampling.max_tokens)
        return node_pb2.RunDecoderReply()

    async def run_prompt(self, call: node_pb2.RunPromptRequest) -> node_pb2.RunPromptReply:
        self._report_prefill(call.ticket, call.prompt)
        if call.HasField("sampling"):
            self._add(call.ticket, call.sampling, 0, 1)
        return node_pb2.RunPromptReply()

    async def reserve_kv(self, call: node_pb2.ReserveKvRequest) -> node_pb2.ReserveKvReply:
        self._reserved.add((call.ticket.request_id, call.ticket.attempt))
        return node_pb2.ReserveKvReply()

    async def pull_kv(self, call: object) -> node_pb2.PullKvReply:
        return node_pb2.PullKvReply(transport="none")

    async def merge_kv(self, call: object) -> node_pb2.MergeKvReply:
        return node_pb2.MergeKvReply()

    async def reconcile(self, call: node_pb2.ReconcileRequest) -> node_pb2.ReconcileReply:
        if ended := {(each.request_id, each.attempt) for each in call.completions}:
            self._reserved -= ended
            self._running = [each for each in self._running if (each.request_id, each.attempt) not in ended]
        if call.inventory:
            self._event.inventory.SetInParent()
            self._has_work.set()
        return node_pb2.ReconcileReply()

    def _report_prefill(self, ticket: node_pb2.Ticket, prompt: node_pb2.Prompt) -> None:
        tokens = len(prompt.token_ids)
        self._event.prefills.add(request_id=ticket.request_id, attempt=ticket.attempt, computed_tokens=tokens)
        self._has_work.set()

    def _add(self, ticket: node_pb2.Ticket, sampling: node_pb2.SamplingSpec, index: int, end: int) -> None:
        stream = sampling.seed
        self._running.append(
            _Sequence(ticket.request_id, ticket.attempt, stream, index, end, sampling.max_tokens)
        )
        self.first_steps[stream] = len(self.step_times)
        self._has_work.set()

    def _step(self) -> node_pb2.NodeEvent:
        event, self._event, running = self._event, node_pb2.NodeEvent(), self._running
        batch, script = event.tokens, self._script
        batch.request_ids.extend([each.request_id for each in running])
        batch.attempts.extend([each.attempt for each in running])
        batch.choices.extend([0] * len(running))
        batch.indices.extend([each.index for each in running])
        batch.token_ids.extend([token_at(script, each.stream, each.index) for each in running])
        last, other = node_pb2.FINISH_LENGTH, node_pb2.FINISH_NONE
        batch.finishes.extend([last if each.index + 1 == each.max_tokens else other for each in running])
        for each in running:
            each.index += 1
        self._running = [each for each in running if each.index < each.end]
        self._load.running = len(self._running)
        self._load.generated_tokens += len(running)
        if event.HasField("inventory"):
            held = [*self._reserved, *((each.request_id, each.attempt) for each in self._running)]
            for request_id, attempt in held:
                event.inventory.tickets.add(request_id=request_id, attempt=attempt)
        self.step_times.append(time.perf_counter())
        return event
