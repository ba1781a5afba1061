"""Preloaded prefixes. The library cannot pin blocks, so they get the priority that is evicted last."""

from __future__ import annotations

import asyncio
import contextlib

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.backends.trtllm import support
from node_runtime.backends.trtllm.engine import TrtllmEngine
from node_runtime.scheduler.sequence import Purpose

_HIGHEST_PRIORITY, _DEFAULT_PRIORITY = 100, 35


class RetainedPrefixes:
    def __init__(self, engine: TrtllmEngine, info: node_pb2.NodeInfo) -> None:
        self._info = info
        self._engine = engine
        self._prefixes: dict[int, node_pb2.Prefix] = {}  # loaded, or being loaded
        # A release must not overtake its own preload, nor the next preload the release.
        self._lock = asyncio.Lock()

    async def preload(self, prefix: node_pb2.Prefix) -> None:
        engine = self._engine
        if prefix.owner:
            raise support.unsupported(support.MANUAL_CLIENTS)
        if support.PREFIXES in self._info.unsupported:
            raise support.unsupported(support.PREFIXES)
        if prefix.prefix_id in self._prefixes:
            raise RelayError(
                Reason.PREFIX_EXISTS, f"prefix {prefix.prefix_id} is loaded already. Release it first."
            )
        engine.validator.sequence(Purpose.PREFILL, node_pb2.Prompt(token_ids=prefix.token_ids))
        engine.check_fit(len(prefix.token_ids), 1)
        blocks = sum(
            len(each.token_ids) // engine.limits.block_size for each in (*self._prefixes.values(), prefix)
        )
        if blocks > engine.pool.total // 2:
            raise RelayError(
                Reason.NO_FREE_BLOCKS,
                f"prefixes would take {blocks} of the {engine.pool.total} KV blocks, and may take half. "
                "Release a prefix, ask for less, or raise --kv-blocks.",
            )
        self._prefixes[prefix.prefix_id] = prefix
        await asyncio.shield(engine.spawn(self._load(prefix)))

    def release(self, session_id: int, prefix_id: int) -> None:
        if session_id or prefix_id not in self._prefixes:
            raise RelayError(Reason.UNKNOWN_PREFIX, f"prefix {prefix_id} is not loaded.")
        prefix = self._prefixes.pop(prefix_id)
        self._publish([each for each in self._info.prefixes if each.prefix_id != prefix_id])
        self._engine.spawn(self._unload(prefix))

    async def _load(self, prefix: node_pb2.Prefix) -> None:
        try:
            async with self._lock:
                await self._touch(prefix, _HIGHEST_PRIORITY)
        except RelayError:
            if self._prefixes.get(prefix.prefix_id) is prefix:
                del self._prefixes[prefix.prefix_id]
            raise
        if self._prefixes.get(prefix.prefix_id) is not prefix:
            raise RelayError(Reason.REQUEST_CANCELLED, f"prefix {prefix.prefix_id} was released meanwhile.")
        self._publish([*self._info.prefixes, prefix])

    async def _unload(self, prefix: node_pb2.Prefix) -> None:
        """Resets the blocks' priority, and then raises it again for prefixes that share any of them."""
        start = slice(self._engine.limits.block_size)
        with contextlib.suppress(RelayError):
            async with self._lock:
                await self._touch(prefix, _DEFAULT_PRIORITY)
                for other in list(self._prefixes.values()):
                    if other.token_ids[start] == prefix.token_ids[start]:
                        await self._touch(other, _HIGHEST_PRIORITY)

    async def _touch(self, prefix: node_pb2.Prefix, priority: int) -> None:
        engine = self._engine
        allocation = engine.admission.allocate(1, engine.blocks_for(len(prefix.token_ids) + 1), 0)
        try:
            await allocation.granted.wait()
            await engine.library.touch(prefix.token_ids, prefix.cache_salt, priority)
        finally:
            engine.admission.release(allocation)

    def _publish(self, prefixes: list[node_pb2.Prefix]) -> None:
        listed = node_pb2.PrefixList(prefixes=prefixes).prefixes
        del self._info.prefixes[:]
        self._info.prefixes.extend(listed)
        for session in self._engine.sessions:
            session.events.add_prefixes(listed)
