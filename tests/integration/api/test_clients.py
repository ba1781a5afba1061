import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from kvrelay import AsyncClient, Chat, Client, InvalidInputError, Reason, RelayError
from tests.support.clusters import wait_until
from tests.support.programs import run_python
from tests.support.reference import greedy_tokens

PROMPT = list(range(10, 50))
ENDLESS = {"max_tokens": 2000, "ignore_eos": True}
HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture
def client(tiny_cluster):
    with Client(tiny_cluster.url) as client:
        yield client
    tiny_cluster.wait_idle()


@pytest.fixture
def refusing_address():
    """A port that is ours, and on which nothing listens."""
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield f"127.0.0.1:{held.getsockname()[1]}"


def test_every_form_of_address_reaches_the_cluster(tiny_cluster):
    http, grpc = tiny_cluster.url, tiny_cluster.grpc_address
    for url in (http, f"{http}/v1/", http.removeprefix("http://"), grpc, f"grpc://{grpc}"):
        with Client(url) as client:
            assert client.status()["grpc_address"] == grpc


@pytest.mark.parametrize("url", ["", "localhost", "grpc://host", "ftp://host:1", "http://host:port", None])
def test_a_malformed_address_is_refused(url):
    with pytest.raises(ValueError, match="Give http://HOST:PORT"):
        Client(url)


@pytest.mark.parametrize("scheme", ["http://", "grpc://", ""])
def test_an_absent_cluster_is_named(refusing_address, scheme):
    with pytest.raises(RelayError, match=f"{refusing_address}.*kvrelay serve") as caught:
        Client(scheme + refusing_address).generate("hello")
    assert caught.value.reason is Reason.NOT_SERVING
    assert not isinstance(caught.value, ValueError)


def test_whole_and_streamed_answers_are_those_of_transformers(client, tiny_cluster):
    expected = greedy_tokens(tiny_cluster.folder, PROMPT, 32)
    output = client.generate(np.array(PROMPT), ignore_eos=True)
    chunks = list(client.stream({"prompt_token_ids": PROMPT}, ignore_eos=True))

    assert output.outputs[0].token_ids == expected == [token for chunk in chunks for token in chunk.token_ids]
    assert output.text == "".join(chunk.text for chunk in chunks)
    assert output.prompt_token_ids == chunks[0].prompt_token_ids == PROMPT
    assert (output.outputs[0].finish_reason, chunks[-1].finish_reason) == ("length", "length")
    assert (output.route.prompt_node, chunks[-1].route.decode_node) == ("prompt-0", "decode-0")
    assert (output.usage.prompt_tokens, output.usage.completion_tokens) == (40, 32)


def test_chat_runs_the_template(client):
    token_ids = client.tokenize(Chat(HELLO))
    assert client.detokenize(token_ids) == "<|im_start|>user\nhello<|im_end|>\n<|im_start|>assistant\n"
    assert client.chat(HELLO, max_tokens=1).prompt_token_ids == token_ids
    unopened = client.chat(HELLO, max_tokens=1, add_generation_prompt=False).prompt_token_ids
    assert client.detokenize(unopened) == "<|im_start|>user\nhello<|im_end|>\n"


def test_each_way_of_cancelling_frees_the_cluster(client, tiny_cluster):
    named = client.stream(PROMPT, request_id="mine", **ENDLESS)
    next(named)
    assert client.cancel("mine")
    with pytest.raises(RelayError, match="cancelled"):
        list(named)
    assert not client.cancel("mine")

    with client.stream(PROMPT, **ENDLESS) as closed:
        next(closed)
    assert list(closed) == []

    with pytest.raises(RelayError) as caught:
        client.generate(PROMPT, timeout=0.05, **ENDLESS)
    assert caught.value.reason is Reason.TIMED_OUT

    before = tiny_cluster.wait_idle()["decode-0"]["generated_tokens"]
    for _ in client.stream(PROMPT, **ENDLESS):
        break
    assert tiny_cluster.wait_idle()["decode-0"]["generated_tokens"] - before < 1999


def test_prefixes(client):
    assert client.preload_prefix(PROMPT, prefix_id=0) == 0
    try:
        assert [each["tokens"] for each in client.list_prefixes()] == [40]
        output = client.generate([7, 8], prefix_id=0, max_tokens=1)
        assert (output.prompt_token_ids, output.usage.cached_tokens) == ([*PROMPT, 7, 8], 32)
        with pytest.raises(ValueError, match="prefix_id is None"):
            client.release_prefix(None)
    finally:
        client.release_prefix(0)
    with pytest.raises(InvalidInputError, match="prefix 0 is not loaded"):
        client.generate([7], prefix_id=0)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ("", "the prompt is empty"),
        ([], "the prompt is empty"),
        (None, "neither text nor"),
        (b"bytes", "neither text nor"),
        (["two", "texts"], "neither text nor"),
        ([1.5], "neither text nor"),
        ([-1], "outside the vocabulary"),
        ([512], "outside the vocabulary of 512"),
        ([5] * 3000, "maximum context length is 2048"),
        ("\ud800", "lone surrogate"),
        ({"prompt": "a", "prompt_token_ids": [1]}, "exactly one of"),
        (Chat([]), "messages must be a list"),
        (Chat([{"content": "a"}]), "must have a role"),
        (Chat([{"role": "user", "content": [{"type": "image_url"}]}]), "image_url"),
        (Chat([{"role": "user", "content": "a", "images": ["AAAA"]}]), "has images"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt_is_a_value_error(client, prompt, message):
    with pytest.raises(ValueError, match=message) as caught:
        client.generate(prompt)
    assert isinstance(caught.value, RelayError)


def test_a_closed_client_says_so(client):
    client.close()
    with pytest.raises(RelayError, match="was closed"):
        client.generate("hello")


async def test_async_client(client, tiny_cluster):
    async with AsyncClient(tiny_cluster.url) as remote:
        prompts = [PROMPT[:length] for length in (3, 17, 40)]
        outputs = await asyncio.gather(*(remote.generate(prompt, max_tokens=6) for prompt in prompts))
        assert [each.outputs for each in outputs] == [
            client.generate(p, max_tokens=6).outputs for p in prompts
        ]
        assert "".join([chunk.text async for chunk in remote.stream(PROMPT, max_tokens=6)]) == outputs[2].text
        assert (await remote.chat(HELLO)).text == client.chat(HELLO).text
        assert await remote.detokenize(await remote.tokenize("你好")) == "你好"
        assert (await remote.model_info())["vocab_size"] == 512
        assert (await remote.status())["serving"]

        prefix_id = await remote.preload_prefix("a shared start")
        listed = await remote.list_prefixes()
        await remote.release_prefix(prefix_id)
        assert [each["prefix_id"] for each in listed] == [prefix_id]

        with pytest.raises(ValueError, match="vocabulary"):
            await anext(remote.stream([512]))
    with pytest.raises(RelayError, match="was closed"):
        await remote.generate("hello")


async def test_async_cancelling(tiny_cluster):
    async with AsyncClient(tiny_cluster.grpc_address) as remote:
        named = remote.stream(PROMPT, **ENDLESS)
        await anext(named)
        assert await remote.cancel(named.request_id)
        with pytest.raises(RelayError, match="cancelled"):
            [chunk async for chunk in named]

        async with remote.stream(PROMPT, **ENDLESS) as closed:
            await anext(closed)
        assert [chunk async for chunk in closed] == []

        before = (await asyncio.to_thread(tiny_cluster.wait_idle))["decode-0"]["generated_tokens"]
        async for _ in remote.stream(PROMPT, **ENDLESS):
            break
        await asyncio.to_thread(tiny_cluster.wait_idle)
        task = asyncio.create_task(remote.generate(PROMPT, **ENDLESS))
        await asyncio.to_thread(wait_until, lambda: tiny_cluster.status()["requests"], "the request is live")
        task.cancel()
        after = (await asyncio.to_thread(tiny_cluster.wait_idle))["decode-0"]["generated_tokens"]
        assert after - before < 1999


def test_an_async_client_outlives_its_event_loop(tiny_cluster):
    remote = AsyncClient(tiny_cluster.url)
    assert asyncio.run(remote.tokenize("a b")) == asyncio.run(remote.tokenize("a b")) != []


def test_threads_share_a_client_and_one_closes_the_stream_of_another(client, tiny_cluster):
    expected = client.generate(PROMPT, max_tokens=4).text
    with ThreadPoolExecutor(8) as pool:
        assert set(pool.map(lambda _: client.generate(PROMPT, max_tokens=4).text, range(16))) == {expected}
        stream = client.stream(PROMPT, **ENDLESS)
        next(stream)
        reading = pool.submit(list, stream)
        stream.close()
        assert not any(chunk.finish_reason for chunk in reading.result())


def test_a_blocking_client_survives_ctrl_c_and_a_fork_and_lets_its_program_exit(tiny_cluster):
    program = """
import os, signal, sys, threading, time
from kvrelay import LLM, Client

llm = LLM(url=sys.argv[1])
tokens = llm.client.tokenize("a b")
while threading.active_count() > 1:  # gRPC prepares for a fork only while no thread is inside it
    time.sleep(0.01)
if not (child := os.fork()):
    signal.alarm(60)
    os._exit(Client(sys.argv[1]).tokenize("a b") != tokens)
assert os.waitpid(child, 0)[1] == 0

def live():
    return llm.client.status()["requests"]

def interrupt():
    while not live():
        time.sleep(0.01)
    os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
for generate in (llm.client.generate, llm.generate):
    try:
        threading.Thread(target=interrupt).start()
        generate("a", max_tokens=2000, ignore_eos=True)
    except KeyboardInterrupt:
        print("interrupted")
    while live():
        time.sleep(0.01)
left_open = llm.client.stream("a", max_tokens=2000, ignore_eos=True)
next(left_open)
"""
    before = tiny_cluster.wait_idle()["decode-0"]["generated_tokens"]
    assert run_python("-c", program, tiny_cluster.url) == "interrupted\n" * 2
    assert tiny_cluster.wait_idle()["decode-0"]["generated_tokens"] - before < 1999


def test_clients_and_commands_load_neither_torch_nor_transformers(tiny_cluster):
    program = """
import asyncio, sys
import kvrelay
assert "grpc" not in sys.modules
from kvrelay import *
from kvrelay.cli.main import app

url = sys.argv[1]
Client(url).generate("a")
asyncio.run(AsyncClient(url).generate("a"))
LLM(url=url).generate("a")
for command in (["status"], ["prefix", "list"], ["generate", "a", "--max-tokens", "2"]):
    app([*command, "--url", url], standalone_mode=False)
print(sorted({"torch", "transformers"} & set(sys.modules)))
"""
    assert run_python("-c", program, tiny_cluster.url).endswith("\n[]\n")
