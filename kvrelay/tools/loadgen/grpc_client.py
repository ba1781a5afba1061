"""Sends requests to a kvrelay cluster over gRPC and times each token. It also reads and resizes the pools."""

from __future__ import annotations

import asyncio
import contextlib
import functools
import time
from collections.abc import AsyncIterator, Callable, Iterable, Iterator

import grpc

from kvrelay.tools.loadgen.driver import closed_loop, run_workload
from kvrelay.tools.loadgen.summary import Trial
from kvrelay.tools.loadgen.timing import BenchError, Timing, require_success
from kvrelay.tools.loadgen.workload import Prompts, Workload
from kvrelay.tools.traces import TraceRequest
from kvrelay_common.credentials import Credentials
from kvrelay_common.rpc import open_channel, relay_errors
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import admin_pb2, admin_pb2_grpc, inference_pb2_grpc
from kvrelay_proto.v1.inference_pb2 import GenerateReply, GenerateRequest, GetModelRequest, Sampling

_SETTLE_SECONDS = 5.0


class GrpcClient:
    def __init__(self, channel: grpc.aio.Channel, vocab_size: int) -> None:
        self.channel = channel
        self.vocab_size = vocab_size
        self.on_finish: Callable[[], object] = lambda: None  # called after each request, to show progress
        self.admin_timeout: float | None = None
        self._inference = inference_pb2_grpc.InferenceStub(channel)
        self._admin = admin_pb2_grpc.AdminStub(channel)
        self._prompts = Prompts(vocab_size)

    # Making requests

    def prompt(self, tokens: int) -> list[int]:
        return self._prompts.token_ids(TraceRequest(0.0, tokens, 1))

    def request(self, prompt_tokens: int, output_tokens: int) -> GenerateRequest:
        """A greedy request with a new random prompt and an output of fixed length."""
        return self._request_like(TraceRequest(0.0, prompt_tokens, output_tokens))

    def _request_like(self, shape: TraceRequest) -> GenerateRequest:
        sampling = Sampling(max_tokens=shape.output_tokens, temperature=0, ignore_eos=True)
        return GenerateRequest(prompt_token_ids=self._prompts.token_ids(shape), sampling=sampling)

    # Sending them

    async def stream(self, request: GenerateRequest, on_reply: Callable[[GenerateReply], bool]) -> None:
        """Hangs up when `on_reply` returns False. Raises RelayError if the request fails."""
        with relay_errors():
            call = self._inference.Generate(request)
            try:
                async for reply in call:
                    if not on_reply(reply):
                        return
            finally:
                call.cancel()

    async def send(
        self, request: GenerateRequest, timing: Timing | None = None, may_be_cached: bool = False
    ) -> Timing:
        """Records a failure, but raises BenchError for a cache hit or an output of the wrong length.

        Give `timing` to watch it fill.
        """
        timing, last = timing or Timing(), GenerateReply()
        arrivals, output = timing.arrivals, timing.output

        def record(reply: GenerateReply) -> bool:
            nonlocal last
            last = reply
            arrivals.extend([time.perf_counter()] * len(reply.token_ids))
            if output:
                output.text += reply.text
                output.token_ids += reply.token_ids
            return True

        try:
            await self.stream(request, record)
        except RelayError as error:
            timing.error = str(error)
        else:
            timing.route, timing.finish_reason = last.route, last.finish_reason
            timing.prompt_tokens, timing.cached_tokens = last.usage.prompt_tokens, last.usage.cached_tokens
            timing.output_tokens = len(arrivals)
            if (timing.cached_tokens and not may_be_cached) or len(arrivals) != request.sampling.max_tokens:
                raise BenchError(
                    f"a request had {timing.cached_tokens} cached tokens, and got "
                    f"{len(arrivals)} tokens of {request.sampling.max_tokens}."
                )
        self.on_finish()
        return timing

    async def send_all(self, requests: Iterable[GenerateRequest], concurrency: int) -> list[Timing]:
        """Makes every request before it sends the first. Raises BenchError if any fails."""

        async def send(request: GenerateRequest) -> Timing:
            timing = await self.send(request)
            require_success([timing])
            return timing

        return await closed_loop(list(requests), send, concurrency)

    async def send_until(
        self, stop: asyncio.Event, users: int, prompt: int, output: int, may_be_cached: bool = False
    ) -> list[Timing]:
        """Each user sends again at once. Requests that are in flight at `stop` run to their end."""

        def requests() -> Iterator[GenerateRequest]:
            while not stop.is_set():
                yield self.request(prompt, output)

        return await closed_loop(requests(), functools.partial(self.send, may_be_cached=may_be_cached), users)

    async def run(self, workload: Workload) -> Trial:
        requests = [self._request_like(each) for each in workload.requests]
        send = functools.partial(self.send, may_be_cached=workload.shares_prefixes)
        return await run_workload(workload, requests, send)

    # The pools

    async def status(self) -> admin_pb2.ClusterStatus:
        with relay_errors():
            return await self._admin.GetStatus(admin_pb2.GetStatusRequest(), timeout=self.admin_timeout)

    async def nodes(self) -> list[admin_pb2.NodeStatus]:
        return list((await self.status()).nodes)

    async def idle_nodes(self) -> list[admin_pb2.NodeStatus]:
        """The nodes, once they have freed their blocks or it is clear that they will not."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while True:
            nodes = await self.nodes()
            if not any(node.blocks.in_use for node in nodes) or time.monotonic() > deadline:
                return nodes
            await asyncio.sleep(0.05)

    async def drain(self, node_id: str) -> None:
        with relay_errors():
            await self._admin.DrainNode(
                admin_pb2.DrainNodeRequest(node_id=node_id), timeout=self.admin_timeout
            )

    async def set_role(self, node_id: str, role: str) -> admin_pb2.NodeStatus:
        request = admin_pb2.SetNodeRoleRequest(node_id=node_id, role=role)
        with relay_errors():
            return await self._admin.SetNodeRole(request, timeout=self.admin_timeout)

    async def scale(self, prompt: int, decode: int, timeout: float) -> None:
        """Returns when the pools have exactly these nodes, all of them ready."""
        deadline = time.monotonic() + timeout
        with relay_errors():
            await self._admin.Scale(
                admin_pb2.ScaleRequest(prompt=prompt, decode=decode), timeout=self.admin_timeout
            )
        wanted = [("decode", "ready")] * decode + [("prompt", "ready")] * prompt
        while (
            sorted((node.role, node.state) for node in await self.nodes() if node.state != "dead") != wanted
        ):
            if time.monotonic() > deadline:
                raise BenchError(f"the pools did not reach {prompt} + {decode} nodes.")
            await asyncio.sleep(0.2)


@contextlib.asynccontextmanager
async def connect_grpc(address: str, credentials: Credentials | None = None) -> AsyncIterator[GrpcClient]:
    async with open_channel(address, credentials) as channel:
        with relay_errors():
            model = await inference_pb2_grpc.InferenceStub(channel).GetModel(GetModelRequest())
        yield GrpcClient(channel, model.vocab_size)
