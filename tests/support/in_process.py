"""Real nodes and coordinators on the test's own event loop, where a test can stall or damage them.

They speak real gRPC and use the real transports, and start in a fraction of a second.
"""

import asyncio
import contextlib
import functools
import random
import threading

import pytest

from coordinator.server import Coordinator
from decode_node.service import DECODE_ROLE
from kvrelay.tools.node_driver import attach_to
from kvrelay_common.rpc import join_address, open_channel, relay_errors
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import admin_pb2_grpc, inference_pb2, inference_pb2_grpc
from node_runtime.backends.native import native_backend
from node_runtime.server.app import host_node
from node_runtime.settings import EngineSettings, HostSettings
from node_runtime.worker.model_runner import ModelRunner
from prompt_node.service import PROMPT_ROLE
from tests.support.clusters import greedy_request
from tests.support.tiny_models import VOCAB_SIZE, tiny_model


def random_prompt(length, seed, vocab=VOCAB_SIZE):
    return random.Random(f"{length} {seed}").choices(range(3, vocab), k=length)


async def until(condition, what):
    """The limit only ends a hang; it times nothing."""
    for _ in range(12000):
        if condition():
            return
        await asyncio.sleep(0.005)
    raise AssertionError(f"gave up waiting until {what}")


@contextlib.contextmanager
def refused(reason, words=""):
    with pytest.raises(RelayError, match=words or None) as caught, relay_errors():
        yield
    assert caught.value.reason is reason, caught.value


async def collect(stream):
    """A Generate call's replies, joined as GenerateUnary would give them."""
    result, choices = inference_pb2.GenerateResult(), {}
    async for reply in stream:
        choice = choices.setdefault(reply.index, inference_pb2.GenerateReply())
        assert not choice.finish_reason
        choice.text += reply.text
        choice.token_ids.extend(reply.token_ids)
        choice.logprobs.extend(reply.logprobs)
        choice.finish_reason = reply.finish_reason
        result.prompt_logprobs.extend(reply.prompt_logprobs)
    result.choices.extend(choices[index] for index in sorted(choices))
    result.usage.CopyFrom(reply.usage)
    result.route.CopyFrom(reply.route)
    return result


class Gate:
    """Stands in front of a blocking function, and lets calls through only as the test allows."""

    def __init__(self, owner, name, passes=0):
        self.waiting = self._is_open = False
        self._passes = threading.Semaphore(passes)
        function = getattr(owner, name)

        def gated(*arguments):
            self.waiting = not self._passes.acquire(blocking=False)
            if self.waiting:
                self._passes.acquire()
                self.waiting = False
            if self._is_open:
                self._passes.release()
            return function(*arguments)

        setattr(owner, name, gated)

    def open(self):
        """From now on each call gives its pass back. Releasing a million would take half a second."""
        self._is_open = True
        self._passes.release(100)  # more than there are threads

    async def reached(self):
        await until(lambda: self.waiting, "a call reaches the gate")


class LocalNode:
    def __init__(self, hosted, stack):
        self.hosted, self.runner, self.engine = hosted, hosted.node.engine.runner, hosted.node.engine
        self.info = hosted.node.info
        self.address = join_address(self.info.host, self.info.port)
        self.role = "prompt" if self.info.role == PROMPT_ROLE.role else "decode"
        self.stop = stack.aclose

    @property
    def load(self):
        return self.engine.load()

    @property
    def requests(self):
        return [request for session in self.engine.sessions for request in session.requests.values()]

    @property
    def is_idle(self):
        load = self.load
        return not (load.blocks.in_use or load.running or load.waiting or self.requests)

    async def idle(self):
        await until(lambda: self.is_idle, "the node has given everything back")

    def reader_of(self, source):
        return self.hosted.node.links._entries[source.info.epoch].opened.result().reader.readers[0]


class _LabCoordinator(Coordinator):
    def _make_app(self, *services):
        """At the first HTTP request, which most tests never send. The routes take most of the start."""
        make = functools.cache(functools.partial(super()._make_app, *services))

        async def app(scope, receive, send):
            await make()(scope, receive, send)

        return app


class Lab:
    def __init__(self, stack):
        self.folder = tiny_model()
        self.coordinator = None
        self._stack = stack

    async def node(self, role, folder=None, ready=True, runner=None, **settings):
        """Joins the lab's coordinator, if it has one."""
        host = {name: settings.pop(name) for name in HostSettings.model_fields if name in settings}
        if self.coordinator:
            host.setdefault("join", (self.coordinator.grpc_address,))
        engine = EngineSettings(**{"kv_blocks": 64, "max_num_batched_tokens": 32, "threads": 1, **settings})
        folder = folder or self.folder
        stack = await self._stack.enter_async_context(contextlib.AsyncExitStack())
        hosting = host_node(
            folder,
            native_backend(lambda: runner or ModelRunner(folder, engine)),
            HostSettings(role=role, **host),
            (PROMPT_ROLE, DECODE_ROLE),
        )
        node = LocalNode(await stack.enter_async_context(hosting), stack)
        if self.coordinator and ready:
            await self.joined(node)
        return node

    async def joined(self, node):
        members = self.coordinator.registry.clients
        await until(
            lambda: any(m.ready and m.info.epoch == node.info.epoch for m in members.values()), "it joins"
        )

    async def driver(self, node, manual=None):
        return await self._stack.enter_async_context(attach_to(node.address, manual))

    async def start_coordinator(self, provisioner=None, **settings):
        settings = ClusterSettings(model="tiny", **{"port": 0, "grpc_port": 0, "split": "always", **settings})
        self.coordinator = _LabCoordinator(self.folder, settings)
        stack = await self._stack.enter_async_context(contextlib.AsyncExitStack())
        await stack.enter_async_context(self.coordinator.serve(provisioner))
        self.stop_coordinator = stack.aclose
        self.channel = await self._stack.enter_async_context(open_channel(self.coordinator.grpc_address))
        self.inference = inference_pb2_grpc.InferenceStub(self.channel)
        self.admin = admin_pb2_grpc.AdminStub(self.channel)

    async def pair(self, prompt=None, decode=None, **settings):
        """A coordinator with one node of each role."""
        await self.start_coordinator()
        return [
            await self.node(role, **settings | (own or {}))
            for role, own in (("prompt", prompt), ("decode", decode))
        ]

    def greedy(self, prompt, max_tokens, **fields):
        return self.inference.GenerateUnary(greedy_request(prompt, max_tokens, **fields))

    def gate(self, owner, name, passes=0):
        gate = Gate(owner, name, passes)
        self._stack.callback(gate.open)
        return gate
