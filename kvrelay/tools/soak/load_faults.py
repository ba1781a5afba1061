"""The faults that clients cause, and lost control messages. Each returns whether it took effect."""

from __future__ import annotations

import asyncio
import contextlib
import random
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import aiohttp

from coordinator.limits import MAX_PROMPTS, MAX_QUEUED_REQUESTS
from kvrelay.tools.loadgen.grpc_client import GrpcClient
from kvrelay.tools.soak import workload
from kvrelay.tools.soak.client import Case, CheckingClient
from kvrelay.tools.soak.counters import HUNG_SECONDS, SoakCounters
from kvrelay.tools.soak.fleet import Fleet
from kvrelay.tools.soak.proxy import LOSSES
from kvrelay.tools.soak.tiny_model import OVERFLOW_TEXT, OVERFLOW_TOKEN
from kvrelay.tools.soak.workload import Received
from kvrelay_proto.errors import Reason
from kvrelay_proto.v1.inference_pb2 import GenerateReply, GenerateRequest

LOAD_FAULTS = ("lost_messages", "disconnect", "overflow", "slow_grammar", "large_n", "burst")

_HTTP_TIMEOUT = aiohttp.ClientTimeout(total=HUNG_SECONDS)
_LOST_SHARE = 0.1
_LOSING_SECONDS = 2.0
_BURST_BATCH = 256
_FULL_QUEUE_BATCHES = MAX_QUEUED_REQUESTS // _BURST_BATCH
_NEARLY_FULL = MAX_QUEUED_REQUESTS * 3 // 4
_ANSWERED_BURSTS = 4  # one in this many is waited for to its end
_BURST_PROMPTS = 16  # distinct ones
_DISCONNECTED_STREAMS = 256
_DISCONNECTED_BATCHES = 2
# So long that an abandoned request would not end by itself before it was counted.
_ABANDONED_TOKENS = 200
_GRAMMAR_TOKENS = 200
# Ambiguous, so that each token's mask takes longer than the last one's.
_SLOW_GRAMMAR = "start: s\ns: /[a-z ]/" + "".join(" |" + " s" * count for count in range(2, 9))


class LoadFaults:
    def __init__(
        self,
        client: CheckingClient,
        admin: GrpcClient,
        http: aiohttp.ClientSession,
        url: str,
        fleet: Fleet,
        counters: SoakCounters,
        ordinary: list[Case],
        full_batch: int,
        rng: random.Random,
    ) -> None:
        """`full_batch` is the largest `n` that the nodes take."""
        self._client = client
        self._admin = admin
        self._http = http
        self._url = url
        self._fleet = fleet
        self._counters = counters
        self._ordinary = ordinary
        self._rng = rng
        self._flood = asyncio.Lock()
        self._large = _case("large n", workload.PREAMBLE, n=full_batch, temperature=1, seed=1, max_tokens=4)
        prompts = [workload.words(2, rng) for _ in range(_BURST_PROMPTS)]
        self._burst_cases = {
            tokens: [_case(f"burst {each!r}", each, temperature=0, max_tokens=tokens) for each in prompts]
            for tokens in (1, 2)
        }

    @property
    def cases(self) -> list[Case]:
        return [self._large, *self._burst_cases[1], *self._burst_cases[2]]

    async def cause(self, fault: str) -> bool:
        causes: dict[str, Callable[[], Awaitable[bool]]] = {
            "lost_messages": self._lose_messages,
            "disconnect": self._disconnect,
            "overflow": self._overflow,
            "slow_grammar": self._slow_grammar,
            "large_n": self._large_n,
            "burst": self._burst,
        }
        return await causes[fault]()

    async def _lose_messages(self) -> bool:
        """Sends requests of its own until calls have been lost in each of the ways."""
        before, began, sent = self._fleet.losses.copy(), time.monotonic(), []
        self._fleet.lose_messages(_LOST_SHARE)
        while (seconds := time.monotonic() - began) < HUNG_SECONDS:
            if seconds > _LOSING_SECONDS and set(self._fleet.losses - before) == set(LOSSES):
                break
            sent.append(asyncio.create_task(self._send(self._rng.choice(self._ordinary))))
            await asyncio.sleep(0.1)
        self._fleet.lose_messages(0)
        await asyncio.gather(*sent)
        losses = self._fleet.losses - before
        self._counters.effects.update({f"calls_{way}": count for way, count in losses.items()})
        return set(losses) == set(LOSSES)

    async def _disconnect(self) -> bool:
        """Thousands of requests, over gRPC and HTTP, are abandoned in the same instant."""
        sampling = {"max_tokens": _ABANDONED_TOKENS, "ignore_eos": True}
        prompts = [workload.words(3, self._rng) for _ in range(_DISCONNECTED_STREAMS)]
        wanted = _DISCONNECTED_BATCHES * MAX_PROMPTS + len(prompts)
        async with self._flooding():
            batch = {"prompt": self._rng.choices(prompts, k=MAX_PROMPTS), **sampling}
            calls: list[asyncio.Task[Any]] = [
                asyncio.create_task(self._post(batch)) for _ in range(_DISCONNECTED_BATCHES)
            ]
            calls += [
                asyncio.create_task(self._client.send(GenerateRequest(prompt=prompt, sampling=sampling)))
                for prompt in prompts
            ]
            # Some end meanwhile, and other clients' requests count too.
            while (live := (await self._admin.status()).requests) < wanted * 0.95:
                if any(call.done() for call in calls[:_DISCONNECTED_BATCHES]):
                    break
                await asyncio.sleep(0.05)
            await asyncio.sleep(self._rng.uniform(0, 0.5))
            streams = sum(call.cancel() for call in calls[_DISCONNECTED_BATCHES:])
            batches = sum(call.cancel() for call in calls[:_DISCONNECTED_BATCHES])
            await asyncio.wait(calls)
        for outcome in (call.result() for call in calls if not call.cancelled()):
            if error := outcome.error if isinstance(outcome, Received) else outcome.get("error"):
                self._counters.fail("lost", f"a request failed before its client had left: {error}")
        self._counters.effects["abandoned"] += streams + batches * MAX_PROMPTS
        return live >= wanted * 0.95 and batches == _DISCONNECTED_BATCHES

    async def _overflow(self) -> bool:
        """In a prefill on either kind of node, and in a decode step. They share a prefix with others."""
        head = workload.PREAMBLE + workload.words(4, self._rng)
        requests = [
            _request(head + OVERFLOW_TEXT + " and", max_tokens=8),
            _request(head + OVERFLOW_TEXT, max_tokens=8, n=2),
            _request(OVERFLOW_TEXT + head, max_tokens=1),
            _request(head, max_tokens=8, temperature=0, logit_bias={OVERFLOW_TOKEN: 100}),
        ]
        failed = 0
        for received in await asyncio.gather(*map(self._client.send, requests)):
            if not received.error:
                self._counters.fail("wrong", "a request that overflows was answered")
            elif received.error.reason is not Reason.NUMERIC_OVERFLOW:
                self._counters.fail(
                    "wrong", f"an overflow gave {received.error.reason.name}: {received.error}"
                )
            else:
                failed += 1
        self._counters.effects["overflows_failed_alone"] += failed
        return failed > 0

    async def _slow_grammar(self) -> bool:
        """It must keep to its grammar until the node ends it for being too slow."""
        request = _request(
            workload.words(3, self._rng),
            max_tokens=_GRAMMAR_TOKENS,
            min_tokens=_GRAMMAR_TOKENS,
            seed=self._rng.getrandbits(32),
            constraint={"grammar": _SLOW_GRAMMAR},
        )
        received = await self._client.send(request)
        text = "".join(choice.text for choice in received.choices.values())
        if not re.fullmatch("[a-z ]*", text):
            self._counters.fail("wrong", f"{text!r} is outside its slow grammar")
        if received.error and received.error.reason is not Reason.BAD_REQUEST:
            self._counters.fail("lost", f"a slow grammar gave {received.error.reason.name}: {received.error}")
            return False
        was_ended = bool(received.error and text)
        self._counters.effects["slow_grammars_ended"] += was_ended
        return was_ended

    async def _large_n(self) -> bool:
        """Requests that each need a node's whole batch, among ordinary ones."""
        results = await asyncio.gather(*(self._send(self._large) for _ in range(3)))
        self._counters.effects["large_n_answers"] += sum(len(received.choices) for received in results)
        return any(len(received.choices) == self._large.request.sampling.n for received in results)

    async def _burst(self) -> bool:
        """Sends batches until the queue refuses one. Those that it took are answered, or abandoned."""
        is_abandoned = self._counters.faults["burst"] % _ANSWERED_BURSTS > 0
        async with self._flooding():
            # One batch goes through both pools. The others want one token, which keeps the soak short.
            batches = [asyncio.create_task(self._send_batch(2))]
            live, refused, more = 0, 0, _FULL_QUEUE_BATCHES + 1
            # The refusal can come while the batches that were taken are still being tokenized.
            while not (refused and live >= _NEARLY_FULL) and not all(batch.done() for batch in batches):
                if not refused and len(batches) < 4 * _FULL_QUEUE_BATCHES:
                    batches += [asyncio.create_task(self._send_batch(1)) for _ in range(more)]
                await asyncio.sleep(0.25)
                live = max(live, (await self._admin.status()).requests)
                refused, more = sum(batch.done() and not batch.result() for batch in batches), 2
            # The refusal must not have waited for the queue to empty.
            took_effect = bool(refused) and not all(batch.done() for batch in batches)
            if is_abandoned:
                self._counters.effects["abandoned"] += _BURST_BATCH * sum(batch.cancel() for batch in batches)
            await asyncio.wait(batches)
        for batch in batches:
            if not batch.cancelled():
                batch.result()
        return took_effect and live >= _NEARLY_FULL

    async def _send_batch(self, tokens: int) -> bool:
        """Returns False if the queue was full."""
        cases = self._rng.choices(self._burst_cases[tokens], k=_BURST_BATCH)
        prompts = [case.request.prompt for case in cases]
        reply = await self._post(
            {"prompt": prompts, "max_tokens": tokens, "temperature": 0, "return_token_ids": True}
        )
        if error := reply.get("error"):
            if error["reason"] == Reason.OVERLOADED.name:
                self._counters.effects["burst_refused"] += len(cases)
                return False
            self._counters.fail("lost", f"a burst's batch: {error['reason']}: {error['message']}", len(cases))
            return True
        choices = {choice["index"]: choice for choice in reply["choices"]}
        self._counters.fail("lost", "a burst's batch lacks choices", len(cases) - len(choices))
        for index, choice in choices.items():
            completion = GenerateReply(**{key: choice[key] for key in ("text", "token_ids", "finish_reason")})
            received = Received({0: completion})
            received.usage.prompt_tokens = len(choice["prompt_token_ids"])
            received.usage.completion_tokens = len(completion.token_ids)
            self._client.check(cases[index], received)
        self._counters.effects["burst_answered"] += len(choices)
        return True

    async def _send(self, case: Case) -> Received:
        received = await self._client.send(case.request)
        self._client.check(case, received)
        return received

    async def _post(self, body: dict[str, Any]) -> dict[str, Any]:
        try:
            async with self._http.post(
                f"{self._url}/v1/completions", json=body, timeout=_HTTP_TIMEOUT
            ) as response:
                return dict(await response.json())
        except asyncio.TimeoutError:
            raise self._counters.halt("hung", f"a batch had no answer after {HUNG_SECONDS:g} s") from None
        except aiohttp.ClientError as error:
            raise self._counters.halt("lost", f"a batch's connection failed: {error}") from None

    @contextlib.asynccontextmanager
    async def _flooding(self) -> AsyncIterator[None]:
        """One flood at a time, so that each finds the queue's room for itself."""
        async with self._flood:
            deadline = time.monotonic() + HUNG_SECONDS
            while (await self._admin.status()).requests > MAX_PROMPTS // 2:
                if time.monotonic() > deadline:
                    raise self._counters.halt(
                        "orphans", "the coordinator's queue did not empty after a flood"
                    )
                await asyncio.sleep(0.1)
            self._client.begin_or_end_flood()
            yield
            self._client.begin_or_end_flood()


def _request(prompt: str, **sampling: Any) -> GenerateRequest:
    return GenerateRequest(prompt=prompt, sampling=sampling)


def _case(name: str, prompt: str, **sampling: Any) -> Case:
    return Case(name, _request(prompt, **sampling))
