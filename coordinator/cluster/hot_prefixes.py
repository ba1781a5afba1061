"""The latest prompts, whose cached KV a draining node passes on and a new node is given.

Nodes know their blocks only by hash, so it takes a prompt's tokens to ask for them.
"""

from __future__ import annotations

import asyncio
import contextlib
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass

from coordinator.cluster.fetch import fetch_prefix
from coordinator.cluster.node_client import NodeClient
from coordinator.cluster.registry import NodeRegistry
from kvrelay_proto.v1 import node_pb2

# A shorter prompt is computed about as soon as it is fetched.
_LEAST_TOKENS = 256
# With their keys, so many take about 30 MB.
_MOST_TOKENS = 4 << 20
# The most of its spare blocks that a node gives to another's prefixes.
_SPARE_SHARE = 0.5
# A drain takes at most this much longer.
_PASSING_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class _Prompt:
    prompt: node_pb2.Prompt
    keys: list[int]
    reused_tokens: int  # that it shared with earlier prompts


class HotPrefixes:
    def __init__(self, registry: NodeRegistry, request_ids: Iterator[int]) -> None:
        self._registry = registry
        self._request_ids = request_ids
        self._prompts: OrderedDict[int, _Prompt] = OrderedDict()  # by their last keys, the oldest first
        self._tokens = 0

    def note(self, prompt: node_pb2.Prompt, keys: list[int], cached_tokens: int) -> None:
        """Takes a prompt that has been computed, in place of the earlier turns that it extends."""
        if len(prompt.token_ids) < _LEAST_TOKENS or not keys:
            return
        for key in self._prompts.keys() & keys:
            self._forget(key)
        self._prompts[keys[-1]] = _Prompt(prompt, keys, cached_tokens)
        self._tokens += len(prompt.token_ids)
        while self._tokens > _MOST_TOKENS:
            self._forget(next(iter(self._prompts)))

    async def pass_on(self, leaving: NodeClient) -> None:
        """Gives what only this node has to the others, those of its role first."""
        with contextlib.suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._pass_on(leaving), _PASSING_SECONDS)

    async def warm_up(self, newcomer: NodeClient) -> None:
        """Gives it the prefixes that have been hit. It serves requests meanwhile."""
        room, seen = _room_of(newcomer), set()
        for each in self._hottest():
            keys = each.keys[: each.reused_tokens // newcomer.view.block_size]
            if each.reused_tokens < _LEAST_TOKENS or not newcomer.view.local_transport:
                return
            if keys[-1] in seen or not (peers := self._peers_of(newcomer)):
                continue
            seen.add(keys[-1])
            source = max(peers, key=lambda peer: _tokens_on(peer, keys))
            room -= await self._copy(newcomer, source, each.prompt, keys, room, _tokens_on(newcomer, keys))

    async def _pass_on(self, leaving: NodeClient) -> None:
        room = {peer: _room_of(peer) for peer in self._peers_of(leaving)}
        for each in self._hottest():
            if not (peers := [peer for peer in room if peer.ready]):
                return
            peers = [peer for peer in peers if peer.role == leaving.role] or peers
            elsewhere = max(_tokens_on(peer, each.keys) for peer in peers)
            target = max(peers, key=room.__getitem__)
            room[target] -= await self._copy(target, leaving, each.prompt, each.keys, room[target], elsewhere)

    async def _copy(
        self,
        reader: NodeClient,
        source: NodeClient,
        prompt: node_pb2.Prompt,
        keys: list[int],
        room: int,
        after_tokens: int,
    ) -> int:
        """Returns the blocks that the prefix has taken of `room`."""
        await asyncio.sleep(0)  # most prompts need no call, and many of those would hold up the event loop
        view, tokens = reader.view, _tokens_on(source, keys)
        if tokens < after_tokens + _LEAST_TOKENS // 2 or view.cache.blocks_held(tokens) > room:
            return 0
        head = node_pb2.Prompt(token_ids=prompt.token_ids[:tokens], cache_salt=prompt.cache_salt)
        head.adapter.CopyFrom(prompt.adapter)
        reply = await fetch_prefix(reader, source, head, next(self._request_ids), after_tokens)
        return view.cache.blocks_held(reply.gained_tokens) if reply else 0

    def _hottest(self) -> list[_Prompt]:
        """Those that have had a hit, and then the others, each from the latest."""
        return sorted(self._prompts.values(), key=lambda each: each.reused_tokens >= _LEAST_TOKENS)[::-1]

    def _peers_of(self, client: NodeClient) -> list[NodeClient]:
        clients = self._registry.clients.values()
        return [each for each in clients if each.ready and each is not client and each.view.local_transport]

    def _forget(self, key: int) -> None:
        self._tokens -= len(self._prompts.pop(key).prompt.token_ids)


def _tokens_on(client: NodeClient, keys: list[int]) -> int:
    size = client.view.block_size
    return client.view.resumable_blocks(keys, len(keys) * size + 1) * size


def _room_of(client: NodeClient) -> int:
    return int(_SPARE_SHARE * client.view.spare_blocks)
