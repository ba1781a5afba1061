"""The clients go on at another coordinator when theirs fails."""

import asyncio
import contextlib
import dataclasses
import json
import signal
import socket

import pytest

from coordinator.dispatch import retries
from kvrelay import LLM, AsyncClient, Client, InvalidInputError, Reason, RelayError
from kvrelay.api import failover
from kvrelay_common import rpc
from kvrelay_common.rpc import CHANNEL_OPTIONS
from tests.support.commands import Background, kvrelay
from tests.support.in_process import random_prompt, until
from tests.support.reference import greedy_tokens

PROMPT = random_prompt(40, 0)
FORTY = {"max_tokens": 40, "ignore_eos": True}
SAMPLED = {**FORTY, "temperature": 1, "n": 2, "logprobs": 1, "prompt_logprobs": 0, "echo": True}


@dataclasses.dataclass
class Side:
    coordinator: object
    stop: object

    @property
    def live_requests(self):
        return self.coordinator.registry.live_requests


class Pair:
    """Two coordinators in front of one decode node."""

    async def start(self, lab):
        self.sides = []
        for _ in range(2):
            await lab.start_coordinator(split="never")
            self.sides.append(Side(lab.coordinator, lab.stop_coordinator))
        self.urls = [side.coordinator.url for side in self.sides]
        self.node = await lab.node("decode", join=tuple(side.coordinator.grpc_address for side in self.sides))
        await until(lambda: all(side.coordinator.registry.serving for side in self.sides), "both serve")
        return self


@pytest.fixture
async def pair(lab):
    return await Pair().start(lab)


@pytest.fixture
def absent():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


class Threaded:
    """Gives a Client the shape of an AsyncClient, since the lab needs the test's loop."""

    def __init__(self, urls):
        self._opening = asyncio.ensure_future(asyncio.to_thread(Client, urls))

    def __getattr__(self, name):
        async def call(*arguments, **options):
            return await asyncio.to_thread(getattr(await self._opening, name), *arguments, **options)

        return call

    async def stream(self, *arguments, **options):
        with (await self._opening).stream(*arguments, **options) as stream:
            while chunk := await asyncio.to_thread(next, stream, None):
                yield chunk


@pytest.fixture(params=[Threaded, AsyncClient], ids=["blocking", "async"])
async def connect(request):
    clients = []
    yield lambda urls: clients.append(request.param(urls)) or clients[-1]
    for client in clients:
        with contextlib.suppress(RelayError):  # it may never have opened
            await client.close()


async def read_into(chunks, stream):
    async for chunk in stream:
        chunks.append(chunk)


def token_count(chunks):
    return sum(len(chunk.token_ids) for chunk in chunks)


def assert_same(chunks, undisturbed):
    for answer in undisturbed.outputs:
        own = [chunk for chunk in chunks if chunk.index == answer.index]
        assert "".join(chunk.text for chunk in own) == answer.text
        assert [token for chunk in own for token in chunk.token_ids] == answer.token_ids
        assert sum(len(chunk.logprobs) for chunk in own) == len(answer.logprobs)
        assert [chunk.finish_reason for chunk in own if chunk.finish_reason] == [answer.finish_reason]
    assert [token for chunk in chunks for token in chunk.prompt_token_ids] == undisturbed.prompt_token_ids
    assert [chunk.usage for chunk in chunks if chunk.usage] == [undisturbed.usage]


async def test_a_stream_outlives_a_killed_coordinator_and_then_a_frozen_one(lab, monkeypatch):
    quick_pings = {name: 1000 for name, _ in CHANNEL_OPTIONS if "keepalive" in name or "ping_timeout" in name}
    monkeypatch.setattr(rpc, "CHANNEL_OPTIONS", tuple((dict(CHANNEL_OPTIONS) | quick_pings).items()))
    with contextlib.ExitStack() as stack:
        flags = ("--port", 0, "--grpc-port", 0, "--split", "never")
        commands = [stack.enter_context(Background("coordinator", lab.folder, *flags)) for _ in range(2)]
        await lab.start_coordinator(split="never")
        handles = [await asyncio.to_thread(command.cluster) for command in commands]
        everyone = [*handles, lab.coordinator]
        node = await lab.node("decode", join=tuple(each.grpc_address for each in everyone))
        for handle in handles:
            stack.callback(handle.channel.close)
            while not (await asyncio.to_thread(handle.status))["serving"]:
                await asyncio.sleep(0.02)

        client = Threaded([each.url for each in everyone])
        steps, chunks = lab.gate(node.runner, "launch", passes=8), []
        reading = asyncio.create_task(read_into(chunks, client.stream(PROMPT, seed=5, **SAMPLED)))
        await until(lambda: steps.waiting and token_count(chunks) >= 6, "the first has answered")
        commands[0].process.kill()
        while not (await asyncio.to_thread(handles[1].status))["requests"]:
            await asyncio.sleep(0.02)
        before = token_count(chunks)
        steps._passes.release(12)
        await until(lambda: token_count(chunks) > before, "the second has answered")
        commands[1].process.send_signal(signal.SIGSTOP)
        await until(lambda: lab.coordinator.registry.live_requests, "the third has the request")
        steps.open()
        await reading
        assert_same(chunks, await client.generate(PROMPT, seed=5, cache_salt="afresh", **SAMPLED))
        await client.close()


async def test_streams_and_whole_answers_go_on_when_a_coordinator_shuts_down(lab, pair, connect):
    client = connect(",".join(pair.urls))
    steps, chunks = lab.gate(pair.node.runner, "launch", passes=8), []
    reading = asyncio.create_task(read_into(chunks, client.stream(PROMPT, seed=5, **SAMPLED)))
    await until(lambda: steps.waiting and chunks, "some of the stream has come")
    whole = asyncio.create_task(client.generate(PROMPT, **FORTY))
    await until(lambda: pair.sides[0].live_requests == 2, "both run")
    await pair.sides[0].stop()
    steps.open()
    await reading
    assert_same(chunks, await client.generate(PROMPT, seed=5, cache_salt="afresh", **SAMPLED))
    assert (await whole).outputs[0].token_ids == greedy_tokens(lab.folder, PROMPT, 40)
    await pair.node.idle()


async def test_a_coordinator_that_comes_back_on_another_grpc_port_is_found(lab, pair, connect):
    client = connect(pair.urls)
    await client.model_info()
    await pair.sides[0].stop()
    assert (await client.status())["grpc_address"] == pair.sides[1].coordinator.grpc_address
    await lab.start_coordinator(port=int(pair.urls[0].rpartition(":")[2]))
    await pair.sides[1].stop()
    assert (await client.status())["grpc_address"] == lab.coordinator.grpc_address


async def test_one_that_is_down_at_the_start_is_passed_over(pair, connect, absent):
    for scheme in ("http://", "grpc://", ""):
        client = connect([scheme + absent, pair.urls[0]])
        await client.release_prefix(await client.preload_prefix(PROMPT))
        assert (await client.generate(PROMPT, max_tokens=1)).usage.completion_tokens == 1
        assert not await client.cancel("unknown")


async def test_a_cancel_finds_the_coordinator_and_is_not_undone(lab, pair, connect):
    steps = lab.gate(pair.node.runner, "launch", passes=4)
    reading = asyncio.create_task(read_into([], connect(pair.urls).stream(PROMPT, request_id="it", **FORTY)))
    await steps.reached()
    assert await connect(pair.urls[::-1]).cancel("it")
    with pytest.raises(RelayError, match="cancelled"):
        await reading
    await until(lambda: not any(side.live_requests for side in pair.sides), "neither has the request")


async def test_tries_are_bounded_by_their_number_and_by_the_timeout(connect, absent, monkeypatch):
    client = connect([f"grpc://{absent}", f"http://{absent}"])
    monkeypatch.setattr(failover, "ROUND_PAUSE_SECONDS", 0)
    with pytest.raises(RelayError, match=r"(?s)none of the 2 .*gRPC at.*HTTP at") as caught:
        await client.generate(PROMPT)
    assert caught.value.reason is Reason.NOT_SERVING
    monkeypatch.setattr(failover, "ROUNDS", 10**9)
    monkeypatch.setattr(failover, "ROUND_PAUSE_SECONDS", 0.02)
    for call in (client.generate(PROMPT, timeout=0.2), read_into([], client.stream(PROMPT, timeout=0.2))):
        with pytest.raises(RelayError) as caught:
            await call
        assert caught.value.reason is Reason.TIMED_OUT


async def test_a_request_that_was_given_up_on_is_not_sent_to_more_nodes(lab, pair, monkeypatch):
    monkeypatch.setattr(retries, "MAX_NODE_DEATHS", 1)
    steps = lab.gate(pair.node.runner, "launch")
    async with AsyncClient(pair.urls) as client:
        call = asyncio.create_task(client.generate(PROMPT))
        await steps.reached()
        await pair.node.stop()
        with pytest.raises(RelayError, match=r"^gave up after"):
            await call


async def test_llm_and_the_command_take_several(lab, pair):
    expected = greedy_tokens(lab.folder, PROMPT, 40)
    with await asyncio.to_thread(LLM, url=pair.urls) as llm:
        steps = lab.gate(pair.node.runner, "launch", passes=4)
        pending = llm.generate_async(PROMPT, **FORTY)
        batch = asyncio.create_task(asyncio.to_thread(llm.generate, [PROMPT] * 3, use_tqdm=False, **FORTY))
        await until(lambda: steps.waiting and pair.sides[0].live_requests == 4, "all run")
        await pair.sides[0].stop()
        await until(
            lambda: pair.sides[1].live_requests == 4, "all have moved, without waiting for each other"
        )
        steps.open()
        assert [each.outputs[0].token_ids for each in (await pending, *await batch)] == [expected] * 4
    flags = ("--url", llm.url, "--json", "--max-tokens", 3, "--ignore-eos")
    done = await asyncio.to_thread(kvrelay, "generate", "hello", *flags)
    assert len(json.loads(done.stdout)["token_ids"]) == 3, done.stderr


@pytest.mark.parametrize("urls", [[], "grpc://127.0.0.1:1,", ["grpc://127.0.0.1:1", None]])
def test_a_bad_list_is_refused(urls):
    with pytest.raises(InvalidInputError, match="the URL is"):
        Client(urls)
