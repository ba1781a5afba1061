import contextlib

import pytest

from decode_node.service import DECODE_ROLE
from kvrelay_common.rpc import join_address
from node_runtime.backends.trtllm.backend import trtllm_backend
from node_runtime.server.app import host_node
from node_runtime.settings import EngineSettings, HostSettings
from prompt_node.service import PROMPT_ROLE
from tests.integration.backends.libraries import assert_greedy, model_for, stand_in_imported
from tests.support.in_process import until


class TrtllmNode:
    """As much of LocalNode as both back ends have."""

    def __init__(self, hosted, stack):
        self.hosted, self.engine, self.info = hosted, hosted.node.engine, hosted.node.info
        self.address = join_address(self.info.host, self.info.port)
        self.stop = stack.aclose

    @property
    def load(self):
        return self.engine.load()

    async def idle(self):
        def is_idle():
            load, executor = self.load, self.executor
            held = executor and executor.transceiver and executor.transceiver.held
            return not (load.blocks.in_use or load.running or load.waiting or self.engine.resources or held)

        await until(is_idle, "the node has given everything back")

    @property
    def executor(self):
        """The stand-in's own account, which is never stale. None on the real library."""
        executor = self.engine.library._llm._executor
        return executor if hasattr(executor, "transceiver") else None


class Rig:
    """The lab, with nodes of one back end."""

    def __init__(self, lab, backend, stack):
        self.lab, self.backend, self._stack = lab, backend, stack
        lab.folder = model_for(backend)

    async def node(self, role, folder=None, **settings):
        settings = {"block_size": 32, "kv_blocks": 32, "max_num_batched_tokens": 64, **settings}
        if self.backend == "native":
            return await self.lab.node(role, folder, **settings)
        host = {name: settings.pop(name) for name in HostSettings.model_fields if name in settings}
        if self.lab.coordinator:
            host.setdefault("join", (self.lab.coordinator.grpc_address,))
        engine = EngineSettings(backend="trtllm", device="cuda:0", **settings)
        stack = await self._stack.enter_async_context(contextlib.AsyncExitStack())
        folder, roles = folder or self.lab.folder, (PROMPT_ROLE, DECODE_ROLE)
        hosting = host_node(folder, trtllm_backend(folder, engine), HostSettings(role=role, **host), roles)
        node = TrtllmNode(await stack.enter_async_context(hosting), stack)
        if host.get("join"):
            await self.lab.joined(node)
        return node

    async def pair(self, **settings):
        await self.lab.start_coordinator()
        return [await self.node(role, **settings) for role in ("prompt", "decode")]

    async def driven_pair(self, prompt_settings=None, **settings):
        """Two linked nodes without a coordinator, and a driver for each."""
        nodes = [await self.node("prompt", **prompt_settings or {}), await self.node("decode", **settings)]
        source, reader = [await self.lab.driver(node) for node in nodes]
        await reader.link(source)
        return *nodes, source, reader

    def assert_greedy(self, prompt, tokens, count):
        assert_greedy(self.backend, prompt, tokens, count)


@pytest.fixture
async def rig(lab, backend):
    async with contextlib.AsyncExitStack() as stack:
        if backend == "stand-in":
            stack.enter_context(stand_in_imported())
        yield Rig(lab, backend, stack)
