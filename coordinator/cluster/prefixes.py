"""The cluster's preloaded prefixes. Every node pins each of them."""

from __future__ import annotations

import asyncio
import contextlib
import itertools
import logging
from collections.abc import Sequence

from coordinator.bad_input import unknown_prefix
from coordinator.cluster.node_client import CALL_SECONDS, NodeClient
from coordinator.cluster.registry import NodeRegistry
from coordinator.teams import team_of_salt
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import admin_pb2, node_pb2

log = logging.getLogger(__name__)


class PrefixCatalog:
    def __init__(self, registry: NodeRegistry) -> None:
        self._registry = registry
        self._prefixes: dict[int, node_pb2.Prefix] = {}
        self._released: set[int] = set()  # a node that was away at the time must not bring these back
        self._reported: dict[NodeClient, set[int]] = {}
        self._lock = asyncio.Lock()

    def follow(self, client: NodeClient) -> None:
        """Takes over what the node pins and unpins from now on, which another coordinator may order."""
        self._reported[client] = set(client.prefix_ids)
        client.on_prefixes = self._on_report

    def forget(self, client: NodeClient) -> None:
        del self._reported[client]

    def _on_report(self, client: NodeClient, prefixes: Sequence[node_pb2.Prefix]) -> None:
        now = {prefix.prefix_id: prefix for prefix in prefixes}
        before, self._reported[client] = self._reported[client], set(now)
        # What this coordinator has unpinned itself is not in prefix_ids any more.
        for prefix_id in (before - set(now)) & client.prefix_ids:
            client.prefix_ids.remove(prefix_id)
            self._prefixes.pop(prefix_id, None)
            self._released.add(prefix_id)
        for prefix_id in set(now) - before - client.pinning:
            client.prefix_ids.add(prefix_id)
            self._prefixes.setdefault(prefix_id, now[prefix_id])
        client.pinning -= set(now)

    def get(self, prefix_id: int) -> node_pb2.Prefix:
        if prefix_id not in self._prefixes:
            raise unknown_prefix(prefix_id)
        return self._prefixes[prefix_id]

    def describe_all(self) -> list[admin_pb2.PrefixInfo]:
        return [self._describe(self._prefixes[prefix_id]) for prefix_id in sorted(self._prefixes)]

    async def preload(self, prefix_id: int | None, token_ids: list[int], salt: str) -> admin_pb2.PrefixInfo:
        # Shielded, or a caller that hangs up would leave it pinned on some nodes and listed nowhere.
        return await asyncio.shield(self._preload(prefix_id, token_ids, salt))

    async def release(self, prefix_id: int) -> None:
        async with self._lock:
            del self._prefixes[self.get(prefix_id).prefix_id]
            self._released.add(prefix_id)
            await asyncio.shield(asyncio.gather(*(_unpin(client, prefix_id) for client in self._clients())))

    async def reconcile(self, client: NodeClient) -> None:
        """Learns a joining node's prefixes, as after a restart, and gives it those that it lacks."""
        async with self._lock:
            for prefix in client.info.prefixes:
                if prefix.prefix_id not in self._released:
                    self._prefixes.setdefault(prefix.prefix_id, prefix)
                if self._prefixes.get(prefix.prefix_id) != prefix:
                    await _unpin(client, prefix.prefix_id)
            lacking = [
                (each, prefix)
                for each in self._clients()
                for prefix in self._prefixes.values()
                if prefix.prefix_id not in each.prefix_ids
            ]
            failures = await asyncio.gather(*(_pin(each, prefix) for each, prefix in lacking))
            for failure in filter(None, failures):
                if failure.reason is not Reason.PREFIX_EXISTS:  # another coordinator was quicker
                    log.warning("%s", failure)

    async def _preload(self, prefix_id: int | None, token_ids: list[int], salt: str) -> admin_pb2.PrefixInfo:
        async with self._lock:
            if prefix_id is None:
                prefix_id = next(number for number in itertools.count() if number not in self._prefixes)
            if prefix_id in self._prefixes:
                raise RelayError(
                    Reason.PREFIX_EXISTS,
                    f"prefix {prefix_id} is loaded already. Release it first.",
                    "prefix_id",
                )
            clients = self._clients()
            if not clients:
                raise RelayError(Reason.NOT_SERVING, "no node is ready. `kvrelay status` shows why.")
            prefix = node_pb2.Prefix(prefix_id=prefix_id, token_ids=token_ids, cache_salt=salt)
            failures = await asyncio.gather(*(_pin(client, prefix) for client in clients))
            if failure := next(filter(None, failures), None):
                await asyncio.gather(*(_unpin(client, prefix_id) for client in clients))
                raise failure
            self._prefixes[prefix_id] = prefix
            return self._describe(prefix)

    def _clients(self) -> list[NodeClient]:
        return [client for client in self._registry.clients.values() if client.attached.is_set()]

    def _describe(self, prefix: node_pb2.Prefix) -> admin_pb2.PrefixInfo:
        tokens, layout = len(prefix.token_ids), self._registry.layout
        return admin_pb2.PrefixInfo(
            prefix_id=prefix.prefix_id,
            team=team_of_salt(prefix.cache_salt),
            tokens=tokens,
            pinned_tokens=tokens - tokens % layout.block_size if layout else 0,
            nodes=sorted(client.id for client in self._clients() if prefix.prefix_id in client.prefix_ids),
        )


async def _pin(client: NodeClient, prefix: node_pb2.Prefix) -> RelayError | None:
    """Returns the node's refusal. A node that is lost meanwhile gets the prefix when it returns."""
    client.pinning.add(prefix.prefix_id)
    try:
        await _until_pinned(client, prefix)
    except RelayError as error:
        client.pinning.discard(prefix.prefix_id)
        if client.lost.is_set() or error.reason is Reason.NOT_SERVING:
            return None
        return RelayError(error.reason, f"{client.id} cannot pin prefix {prefix.prefix_id}: {error}")
    client.prefix_ids.add(prefix.prefix_id)
    await client.refresh_load(timeout=1)
    return None


async def _until_pinned(client: NodeClient, prefix: node_pb2.Prefix) -> None:
    """A preload may take any time, so its call has no deadline. It is repeated in case it was lost."""

    def send() -> asyncio.Task[object]:
        call = client.spawn(client.ask("PreloadPrefix", prefix))
        # Once one call has settled it, nobody reads the refusals of the others, and asyncio would log them.
        call.add_done_callback(lambda done: done.cancelled() or done.exception())
        return call

    first = send()
    calls = {first}
    try:
        while True:
            done, calls = await asyncio.wait(calls, timeout=CALL_SECONDS, return_when=asyncio.FIRST_COMPLETED)
            if client.lost.is_set():
                raise RelayError(Reason.NOT_SERVING, f"{client.id} was lost.")
            for call in done:
                try:
                    await call
                    return
                except RelayError as error:
                    if call is first or error.reason is not Reason.PREFIX_EXISTS:
                        raise
            if not done:
                if prefix.prefix_id not in client.pinning:  # the node has reported it, and its reply is lost
                    return
                calls.add(send())
    finally:
        for call in calls:
            call.cancel()


async def _unpin(client: NodeClient, prefix_id: int) -> None:
    if prefix_id in client.prefix_ids:
        client.prefix_ids.remove(prefix_id)
        with contextlib.suppress(RelayError):
            await client.call_until_answered(
                "ReleasePrefix", node_pb2.ReleasePrefixRequest(prefix_id=prefix_id)
            )
        await client.refresh_load(timeout=1)
