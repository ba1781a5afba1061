"""Puts a TensorRT-LLM node together."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from collections.abc import AsyncIterator, Callable, Coroutine
from pathlib import Path
from typing import Any

from kvrelay_proto.epochs import new_epoch
from kvrelay_proto.errors import StartupError
from kvrelay_proto.v1 import backend_pb2, node_pb2, profiling_pb2
from node_runtime.backends.trtllm.arguments import Limits, refuse_fp8_flags, settle_limits
from node_runtime.backends.trtllm.decode_calls import DecodeCalls
from node_runtime.backends.trtllm.engine import TrtllmEngine
from node_runtime.backends.trtllm.library import Library
from node_runtime.backends.trtllm.model import read_model
from node_runtime.backends.trtllm.peers import Peers
from node_runtime.backends.trtllm.pool_watch import PoolWatch
from node_runtime.backends.trtllm.prefixes import PrefixCalls
from node_runtime.backends.trtllm.prompt_calls import PromptCalls
from node_runtime.backends.trtllm.support import BACKEND, PREFIXES, UNSUPPORTED, RefusedCalls
from node_runtime.engine.sessions import Request
from node_runtime.engine.validation import RequestValidator
from node_runtime.server.block_usage import HOLDERS_SERVICE, Holders
from node_runtime.server.node import BaseNode
from node_runtime.server.node_server import NodeServer
from node_runtime.server.service import CommonCalls
from node_runtime.settings import EngineSettings, HostSettings

_SHUTDOWN_SECONDS = 5.0


@dataclasses.dataclass(frozen=True, slots=True)
class HostedTrtllmNode:
    node: BaseNode[TrtllmEngine, Peers]
    run: Callable[[], Coroutine[Any, Any, None]]  # as Duties.run


class _CommonCalls(CommonCalls):
    _engine: TrtllmEngine

    def _end_choice(self, request: Request, choice: int) -> None:
        if answer := self._engine.holdings[request].answers.get(choice):
            answer.stop()


@contextlib.asynccontextmanager
async def host_trtllm_node(
    folder: Path,
    engine_settings: EngineSettings,
    settings: HostSettings,
    progress: Callable[[str], object] = lambda phrase: None,
) -> AsyncIterator[HostedTrtllmNode]:
    refuse_fp8_flags(engine_settings)
    serving = NodeServer(folder, settings)
    model = read_model(folder, engine_settings.dtype, engine_settings.load_format)
    limits = settle_limits(model, engine_settings, settings)
    async with contextlib.AsyncExitStack() as stack:
        stack.enter_context(model.digests)  # hashes the weights while the library loads them
        library = await asyncio.to_thread(Library, model, limits, engine_settings, settings.role, progress)
        stack.push_async_callback(_shut_down, library)
        pool = PoolWatch(library, limits.transfer_seconds)
        await pool.start()
        limits = _within_pool(limits, pool.total, engine_settings)
        layout = model.layout(limits.block_size, library.version)
        validator = RequestValidator(layout, model.vocab_size, limits.max_num_seqs)
        engine = TrtllmEngine(library, pool, limits, validator, new_epoch())
        stack.callback(engine.close)
        engine.spawn(pool.follow())
        longest = limits.max_model_len
        if settings.role == "prompt":  # so that the router keeps longer prompts on a decode node
            longest = min(longest, limits.hand_off_tokens + 1)
        info = serving.describe(
            epoch=engine.epoch,
            backend=BACKEND,
            unsupported=UNSUPPORTED if model.reuses_blocks else (*UNSUPPORTED, PREFIXES),
            layout=layout,
            device=engine_settings.device,
            max_model_len=longest,
            max_num_seqs=limits.max_num_seqs,
        )
        node = BaseNode(info, engine, Peers(info, serving.peers), settings.lease_seconds)
        calls = _CommonCalls(node), PromptCalls(node), DecodeCalls(node), PrefixCalls(node)
        for service in (
            node_pb2.DESCRIPTOR.services_by_name["Node"],
            backend_pb2.DESCRIPTOR.services_by_name["StateExport"],
            node_pb2.DESCRIPTOR.services_by_name["KvExport"],
            profiling_pb2.DESCRIPTOR.services_by_name["NodeProfiling"],
        ):
            serving.rpc.add(service, *calls, RefusedCalls(service, *calls))
        serving.rpc.add(HOLDERS_SERVICE, Holders(engine, engine.holding))
        duties = await serving.start(node, engine, stack)
        yield HostedTrtllmNode(node, duties.run)


def _within_pool(limits: Limits, blocks: int, settings: EngineSettings) -> Limits:
    pool_tokens = blocks * limits.block_size
    if (settings.max_model_len or 0) > pool_tokens:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} is more than the {pool_tokens} tokens that the KV "
            "pool holds. Lower it, or raise --kv-blocks or --gpu-memory-utilization."
        )
    return dataclasses.replace(limits, max_model_len=min(limits.max_model_len, pool_tokens))


async def _shut_down(library: Library) -> None:
    """The library waits for its worker process, which may be the thing that hangs."""
    with contextlib.suppress(Exception):
        await asyncio.wait_for(asyncio.to_thread(library.shutdown), _SHUTDOWN_SECONDS)
