"""A gRPC client that sends distinct prompts for answers of fixed length, and times each token."""

from __future__ import annotations

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Iterable
from dataclasses import dataclass, field

from kvrelay.tools.bench.prompts import Prompts
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay.tools.traces import TraceRequest
from kvrelay_common.credentials import Credentials
from kvrelay_common.rpc import open_channel, relay_errors
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc

_SETTLE_SECONDS = 5.0


@dataclass(slots=True)
class Timing:
    sent_at: float
    arrivals: list[float] = field(default_factory=list)  # one a token
    route: inference_pb2.Route = field(default_factory=inference_pb2.Route)
    error: RelayError | None = None


class GrpcClient:
    def __init__(
        self, inference: inference_pb2_grpc.InferenceStub, admin: admin_pb2_grpc.AdminStub, vocab_size: int
    ) -> None:
        self.on_answer: Callable[[], object] = lambda: None
        self._inference = inference
        self._admin = admin
        self.vocab_size = vocab_size
        self._prompts = Prompts(vocab_size)

    def prompt(self, tokens: int) -> list[int]:
        return self._prompts.token_ids(TraceRequest(0.0, tokens, 1))

    def request(self, prompt_tokens: int, output_tokens: int) -> inference_pb2.GenerateRequest:
        return self.request_like(TraceRequest(0.0, prompt_tokens, output_tokens))

    def request_like(self, shape: TraceRequest) -> inference_pb2.GenerateRequest:
        sampling = inference_pb2.Sampling(max_tokens=shape.output_tokens, temperature=0, ignore_eos=True)
        return inference_pb2.GenerateRequest(
            prompt_token_ids=self._prompts.token_ids(shape), sampling=sampling
        )

    async def time(
        self,
        request: inference_pb2.GenerateRequest,
        timing: Timing | None = None,
        may_be_cached: bool = False,
    ) -> Timing:
        """A failed request is recorded. One that was cached or cut short spoils the run."""
        timing = timing or Timing(time.perf_counter())
        try:
            with relay_errors():
                async for reply in self._inference.Generate(request):
                    timing.arrivals += [time.perf_counter()] * len(reply.token_ids)
        except RelayError as error:
            timing.error = error
        else:
            timing.route = reply.route
            was_cached = reply.usage.cached_tokens and not may_be_cached
            if was_cached or len(timing.arrivals) != request.sampling.max_tokens:
                raise BenchError(
                    f"a request had {reply.usage.cached_tokens} cached tokens, and got "
                    f"{len(timing.arrivals)} tokens of {request.sampling.max_tokens}."
                )
        self.on_answer()
        return timing

    async def time_all(self, requests: Iterable[inference_pb2.GenerateRequest], at_once: int) -> list[Timing]:
        """Keeps `at_once` requests going. Any failure spoils the run."""
        waiting, timings = iter(list(requests)), []

        async def work() -> None:
            for request in waiting:
                timings.append(await self.time(request))
                if error := timings[-1].error:
                    raise BenchError(f"a request failed: {error}")

        await asyncio.gather(*(work() for _ in range(at_once)))
        return timings

    async def cluster_status(self) -> admin_pb2.ClusterStatus:
        with relay_errors():
            status: admin_pb2.ClusterStatus = await self._admin.GetStatus(admin_pb2.GetStatusRequest())
        return status

    async def status(self) -> list[admin_pb2.NodeStatus]:
        return list((await self.cluster_status()).nodes)

    async def drain(self, node_id: str) -> None:
        with relay_errors():
            await self._admin.DrainNode(admin_pb2.DrainNodeRequest(node_id=node_id))

    async def scale(self, prompt: int, decode: int) -> None:
        with relay_errors():
            await self._admin.Scale(admin_pb2.ScaleRequest(prompt=prompt, decode=decode))

    async def set_role(self, node_id: str, role: str) -> admin_pb2.NodeStatus:
        with relay_errors():
            return await self._admin.SetNodeRole(admin_pb2.SetNodeRoleRequest(node_id=node_id, role=role))

    async def nodes(self) -> list[admin_pb2.NodeStatus]:
        """The nodes, once their blocks have been given back or it is clear that they will not be."""
        deadline = time.monotonic() + _SETTLE_SECONDS
        while True:
            nodes = await self.status()
            if not any(node.blocks.in_use for node in nodes) or time.monotonic() > deadline:
                return nodes
            await asyncio.sleep(0.05)


@contextlib.asynccontextmanager
async def connect_grpc(
    grpc_address: str, credentials: Credentials | None = None
) -> AsyncIterator[GrpcClient]:
    async with open_channel(grpc_address, credentials) as channel:
        inference = inference_pb2_grpc.InferenceStub(channel)
        with relay_errors():
            model = await inference.GetModel(inference_pb2.GetModelRequest())
        yield GrpcClient(inference, admin_pb2_grpc.AdminStub(channel), model.vocab_size)
