"""Clients that only note what came when. They share the machine, so they parse nothing until later."""

from __future__ import annotations

import asyncio
import json
import time
import urllib.parse
from collections.abc import Iterator
from typing import NamedTuple, Protocol

import grpc
import httptools

from kvrelay.tools.loadgen.timing import BenchError
from kvrelay_common.rpc import relay_errors
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import inference_pb2

GENERATE = "/kvrelay.v1.Inference/Generate"
PROMPT = "Explain, in a few sentences and for a reader who is new to it, how a relay race is run and won."

# The time, on the clock that all of a machine's processes share, and the bytes.
Arrival = tuple[float, bytes]


class Chunk(NamedTuple):
    arrived_at: float
    token_ids: list[int]
    text: str


class Received(NamedTuple):
    sent_at: float
    arrivals: list[Arrival]


class Front(Protocol):
    async def receive(self, stream: int, length: int) -> Received: ...

    def chunks(self, arrivals: list[Arrival]) -> Iterator[Chunk]: ...


def grpc_request(stream: int, length: int) -> bytes:
    sampling = inference_pb2.Sampling(max_tokens=length, seed=stream, ignore_eos=True)
    return inference_pb2.GenerateRequest(prompt=PROMPT, sampling=sampling).SerializeToString()


def read_reply(arrived_at: float, content: bytes) -> Chunk:
    reply = inference_pb2.GenerateReply.FromString(content)
    return Chunk(arrived_at, list(reply.token_ids), reply.text)


class GrpcFront:
    def __init__(self, channel: grpc.aio.Channel) -> None:
        self._generate: grpc.aio.UnaryStreamMultiCallable[bytes, bytes]
        self._generate = channel.unary_stream(GENERATE)

    async def receive(self, stream: int, length: int) -> Received:
        request = grpc_request(stream, length)
        sent_at = time.monotonic()
        try:
            with relay_errors():
                return Received(sent_at, [(time.monotonic(), each) async for each in self._generate(request)])
        except RelayError as error:
            raise BenchError(f"a gRPC stream failed: {error}") from None

    def chunks(self, arrivals: list[Arrival]) -> Iterator[Chunk]:
        return (read_reply(*arrival) for arrival in arrivals)


class HttpFront:
    def __init__(self, url: str, chat: bool) -> None:
        self._address = urllib.parse.urlsplit(url)
        self._path = "/v1/chat/completions" if chat else "/v1/completions"
        self._prompt = {"messages": [{"role": "user", "content": PROMPT}]} if chat else {"prompt": PROMPT}

    async def receive(self, stream: int, length: int) -> Received:
        options = {"max_tokens": length, "seed": stream, "ignore_eos": True, "return_token_ids": True}
        body = json.dumps({**self._prompt, **options, "stream": True})
        request = (
            f"POST {self._path} HTTP/1.1\r\nHost: {self._address.netloc}\r\nConnection: close\r\n"
            f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n\r\n{body}"
        )
        transport, listener = await asyncio.get_running_loop().create_connection(
            _Listener, str(self._address.hostname), self._address.port or 0
        )
        try:
            sent_at = time.monotonic()
            transport.write(request.encode())
            await listener.closed.wait()
        finally:
            transport.close()
        return Received(sent_at, listener.arrivals)

    def chunks(self, arrivals: list[Arrival]) -> Iterator[Chunk]:
        body = _Body()
        parser = httptools.HttpResponseParser(body)
        for arrived_at, content in arrivals:
            parser.feed_data(content)
            *events, body.unread = body.unread.split(b"\n\n")
            for event in events:
                if event != b"data: [DONE]":
                    yield _read_event(arrived_at, event)
        if body.unread:
            raise BenchError(f"an HTTP stream failed: {body.unread.decode(errors='replace')}")


def _read_event(arrived_at: float, event: bytes) -> Chunk:
    content = json.loads(event.removeprefix(b"data: "))
    if "error" in content:
        raise BenchError(f"an HTTP stream failed: {content['error']['message']}")
    (choice,) = content["choices"]
    text = choice["delta"].get("content", "") if "delta" in choice else choice["text"]
    return Chunk(arrived_at, choice.get("token_ids", []), text)


class _Listener(asyncio.Protocol):
    def __init__(self) -> None:
        self.arrivals: list[Arrival] = []
        self.closed = asyncio.Event()

    def data_received(self, data: bytes) -> None:
        self.arrivals.append((time.monotonic(), data))

    def connection_lost(self, error: Exception | None) -> None:
        self.closed.set()


class _Body:
    unread = b""

    def on_body(self, content: bytes) -> None:
        self.unread += content
