"""A process of many nodes with no model. Each joins over gRPC, links, beats and serves like a real one."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import os
import random
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Any

import grpc

from kvrelay.launch.child import Parent
from kvrelay.launch.process import run_until_signal, settle_in
from kvrelay.tools.bench.fleet.light_steps import LightSteps
from kvrelay_common.cost_model.messages import encode_token_budget
from kvrelay_common.cost_model.model import CostModel
from kvrelay_common.cost_model.token_budget import TokenBudget
from kvrelay_common.credentials import PeerAccess
from kvrelay_common.model_files import config_fingerprint, tokenizer_fingerprint
from kvrelay_common.rpc import RpcServer, open_channel
from kvrelay_proto import PROTOCOL_VERSION, RELEASE
from kvrelay_proto.epochs import new_epoch
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.layout import LAYOUT_VERSION
from kvrelay_proto.v1 import common_pb2, node_pb2, node_pb2_grpc
from node_runtime.engine.events import EventQueue
from node_runtime.settings import HEARTBEAT_SECONDS

BLOCK_SIZE = 16
_BLOCKS = 30_000
_JOINING_AT_ONCE = 2
_LAYOUT = node_pb2.KvLayout(
    version=LAYOUT_VERSION,
    model_fingerprint="light",
    block_size=BLOCK_SIZE,
    width=1,
    layers=32,
    head_count=8,
    head_dim=128,
    dtype="bfloat16",
)
# Made up, so that the router forecasts every way of splitting.
_COSTS = encode_token_budget(TokenBudget(CostModel((1, 256, 8192), (0.006, 0.008, 0.18), 1e-6, 4e-8, 1e-9)))


class _LightNode:
    def __init__(self, shared_keys: list[int], script: list[int], rate: float) -> None:
        # Every node has a different part of the shared prefix, which is the router's worst case.
        self._keys = shared_keys[: random.randrange(1, max(2, len(shared_keys)))]
        self._load = node_pb2.NodeLoad(
            blocks=common_pb2.BlockCounts(size=BLOCK_SIZE, total=_BLOCKS, free=_BLOCKS),
            memory=node_pb2.MemoryUse(total=1, weights=1, kv_pool=1, held=1),
        )
        self.steps = LightSteps(script, rate, self._load)

    async def attach(self, request: object, send: Callable[[node_pb2.NodeEvent], Awaitable[None]]) -> None:
        await send(node_pb2.NodeEvent(load=self._load, cached_keys=self._keys, costs=_COSTS))
        events, writing = EventQueue(), asyncio.Lock()

        async def send_in_turn(event: node_pb2.NodeEvent) -> None:
            async with writing:
                await send(event)

        async def beat() -> None:
            while True:
                await asyncio.sleep(HEARTBEAT_SECONDS)
                events.add_load(self._load)

        duties = asyncio.gather(beat(), self.steps.run(send_in_turn))
        try:
            for number in itertools.count():
                event = await events.take()
                assert event
                event.load.steps = number  # which lets the benchmark count them
                await send_in_turn(event)
        finally:
            duties.cancel()
            await asyncio.gather(duties, return_exceptions=True)

    async def link(self, request: object) -> node_pb2.LinkReply:
        return node_pb2.LinkReply(transport="none")

    async def get_block_status(self, request: object) -> node_pb2.NodeLoad:
        return self._load

    def __getattr__(self, name: str) -> Callable[..., Awaitable[Any]]:
        async def refuse(*arguments: object) -> None:
            raise RelayError(Reason.BAD_REQUEST, f"a light node cannot {name}.")

        return getattr(self.steps, name, refuse)


async def _serve(orders: dict[str, Any], nodes: list[_LightNode]) -> None:
    folder, turns = Path(orders["folder"]), asyncio.Semaphore(_JOINING_AT_ONCE)
    common = node_pb2.NodeInfo(
        host="127.0.0.1",
        pid=os.getpid(),
        protocol_version=PROTOCOL_VERSION,
        version=RELEASE,
        backend="native",
        layout=_LAYOUT,
        tokenizer_fingerprint=tokenizer_fingerprint(folder),
        config_fingerprint=config_fingerprint(folder),
        max_model_len=_BLOCKS,
        max_num_seqs=256,
        hardware="none",
        device_share=1,
        max_num_batched_tokens=8192,
        pipeline_depth=2,
        has_served=True,  # or a coordinator without a launcher would have it wait for those that have
    )

    async def run(role: common_pb2.Role) -> None:
        async with turns:
            server = RpcServer(common.host, 0, "--port", pings=True)
            nodes.append(_LightNode(orders["keys"], orders.get("script", [0]), orders.get("rate", 1.0)))
            server.add(node_pb2.DESCRIPTOR.services_by_name["Node"], nodes[-1])
            await server.start()
            info = node_pb2.NodeInfo(
                epoch=new_epoch(), role=role, port=server.port, device_id=str(server.port)
            )
            info.MergeFrom(common)
            channel = open_channel(orders["coordinator"], PeerAccess(orders.get("token")).credentials)
            call = node_pb2_grpc.MembershipStub(channel).Join(info)
            await call.read()
            await asyncio.sleep(0.1)  # one process answers all of their links
        with contextlib.suppress(grpc.RpcError):  # the coordinator stops first
            await call.read()

    roles = {"decode": common_pb2.ROLE_DECODE, "prompt": common_pb2.ROLE_PROMPT}
    await asyncio.gather(*(run(roles[each]) for each in orders["roles"]))


def main() -> None:
    parent = Parent()
    nodes: list[_LightNode] = []

    def report_steps(told: object) -> None:
        steps = (each.steps for each in nodes)
        parent.report(
            nodes=[{"step_times": each.step_times, "first_steps": each.first_steps} for each in steps]
        )

    parent.when_gone(lambda: os._exit(0), report_steps)
    settle_in()
    run_until_signal(_serve(parent.orders, nodes), lambda error: parent.report(error=error))


if __name__ == "__main__":
    main()
