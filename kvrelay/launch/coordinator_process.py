"""A coordinator as the child of a CoordinatorHost, on this machine or on Ray."""

from __future__ import annotations

import asyncio
import contextlib
import logging
import os
import signal
import socket
from collections.abc import Coroutine
from pathlib import Path
from typing import Any

from coordinator.access import ACCESS, ACCESS_SETTINGS
from coordinator.cluster.adapters import AdapterImage, LoadedAdapter
from kvrelay.launch.calls import Calls
from kvrelay.launch.child import Parent
from kvrelay.launch.importing import lasting_imports
from kvrelay.launch.local_cluster import make_coordinator, until_terminated
from kvrelay.launch.process import configure_logging, run_until_signal, settle_in
from kvrelay.launch.remote_nodes import RemoteNodes
from kvrelay_common.model_files import tokenizer_fingerprint
from kvrelay_common.settings.cluster import ClusterSettings, ServeSettings
from kvrelay_proto.errors import RelayError, StartupError
from kvrelay_proto.v1 import lora_pb2

log = logging.getLogger(__name__)

# The least that a hand-over waits for its connections while no request runs.
_HAND_OVER_SECONDS = 15.0


class _CoordinatorProcess:
    """The parent calls its public methods, other than `run`."""

    def __init__(self, parent: Parent, settings: ServeSettings) -> None:
        with lasting_imports():
            from coordinator.frontend.listeners import HeldPorts

        self._parent, self._orders, self._settings = parent, parent.orders, settings
        self._folder = Path(self._orders["folder"])
        listening = socket.socket(fileno=self._orders["http_socket"])
        listening.set_inheritable(False)
        ports = HeldPorts(listening, settings.grpc_port, *self._orders["membership"])
        # The launcher's adapters take the place of those in the settings.
        self._coordinator = make_coordinator(settings.replace(lora_modules={}), self._folder, ports)
        self._calls = Calls(
            lambda message: parent.report(**message), lambda method, given: getattr(self, method)(*given)
        )
        self._tasks: set[asyncio.Task[Any]] = set()
        self._handed_over = asyncio.Event()
        self._adapter_socket = socket.socket(fileno=self._orders["adapter_socket"])
        self._adapter_socket.set_inheritable(False)
        self._reports_adapters = False  # until it has all its first ones

    async def run(self) -> None:
        parent, coordinator, loop = self._parent, self._coordinator, asyncio.get_running_loop()
        # The version outlives this process: after a restart, a node with other weights is still refused.
        coordinator.keep_weights(
            self._orders["weights_digest"],
            lambda digest: self._spawn(self._calls.call("note_weights_digest", digest)),
        )
        nodes = RemoteNodes(self._calls, coordinator.registry)
        parent.when_gone(
            lambda: os.kill(os.getpid(), signal.SIGINT),
            lambda message: loop.call_soon_threadsafe(self._calls.take, message),
        )
        parent.report(progress="loading the tokenizer")
        async with contextlib.AsyncExitStack() as stack:
            with lasting_imports():  # of transformers
                await stack.enter_async_context(coordinator.serve(nodes))
            stack.callback(self._cancel_tasks)
            self._spawn(nodes.follow_launcher())
            self._spawn(nodes.follow_registry())
            await self._load_first_adapters()
            coordinator.snapshots.subscribe(ACCESS, self._note_access)
            settle_in()
            if not self._orders["stands_by"]:
                await nodes.until_rejoined()  # or the connections that have waited would be refused
                await coordinator.open_ports()
            parent.report(serving=True)
            ends = map(self._spawn, (until_terminated(coordinator), self._handed_over.wait()))
            await asyncio.wait(list(ends), return_when=asyncio.FIRST_COMPLETED)

    # Taking over

    async def node_addresses(self) -> list[str]:
        clients = self._coordinator.registry.clients.values()
        return [each.address for each in clients if not each.draining.is_set()]

    async def adopt(self, addresses: list[str]) -> None:
        await self._coordinator.membership.adopt(addresses)

    async def prefixes(self) -> list[dict[str, Any]]:
        """With their text, for a version that has another tokenizer."""
        catalog, fingerprint = self._coordinator.prefixes, tokenizer_fingerprint(self._folder)
        return [
            {
                "id": prefix.prefix_id,
                "salt": prefix.cache_salt,
                "token_ids": list(prefix.token_ids),
                "text": await self._coordinator.processor.detokenize(prefix.token_ids, False),
                "tokenizer": fingerprint,
            }
            for prefix in [catalog.get(each.prefix_id) for each in catalog.describe_all()]
        ]

    async def preload(self, prefixes: list[dict[str, Any]]) -> None:
        catalog, processor = self._coordinator.prefixes, self._coordinator.processor
        known = {each.prefix_id for each in catalog.describe_all()}
        for prefix in (each for each in prefixes if each["id"] not in known):
            token_ids = prefix["token_ids"]
            if prefix["tokenizer"] != tokenizer_fingerprint(self._folder):
                token_ids = await processor.tokenize(prefix["text"], False)
            await catalog.preload(prefix["id"], token_ids, prefix["salt"])

    async def open_ports(self) -> None:
        await self._coordinator.open_ports()

    async def hand_over(self, keeps_nodes: bool) -> None:
        """Returns at once. The process ends when it has answered its last request."""
        self._spawn(self._hand_over(keeps_nodes))

    # Changes while serving

    async def reconfigure(self, values: dict[str, Any]) -> None:
        before = self._settings
        settings = self._settings = ServeSettings(**values)  # so that the launcher is not told its own news
        try:
            await self._coordinator.reconfigure(settings)
        except StartupError:
            self._settings = before
            raise
        self._coordinator.adapters.allowed_dirs = settings.allowed_lora_dirs

    async def adapter_paths(self) -> dict[str, str]:
        return self._coordinator.adapters.sources()

    async def set_adapters(self, paths: dict[str, str]) -> None:
        """Those that the settings list are read again, since they may have been retrained."""
        catalog = self._coordinator.adapters
        for name, path in paths.items():
            if self._is_listed(name, path) or catalog.sources().get(name) != path:
                await self._load_adapter(name, path)
        for name in catalog.sources().keys() - paths.keys():
            await catalog.unload(name)
        await self._note_adapters()

    async def until_replaced(self) -> None:
        await self._coordinator.scaler.until_replaced()

    async def scale(self, sizes: dict[str, int]) -> None:
        await self._coordinator.scaler.scale(sizes)

    async def replace(self, node_id: str) -> str:
        return (await self._coordinator.scaler.replace(node_id)).node_id

    async def _hand_over(self, keeps_nodes: bool) -> None:
        """A stream may take as long as it needs. Only clients that hold a request up are not waited for."""
        handing_over, idle_seconds = self._spawn(self._coordinator.hand_over(keeps_nodes)), 0.0
        registry = self._coordinator.registry
        while not handing_over.done() and idle_seconds < max(
            self._settings.drain_seconds, _HAND_OVER_SECONDS
        ):
            await asyncio.wait([handing_over], timeout=1)
            idle_seconds = 0 if registry.live_requests else idle_seconds + 1
        self._handed_over.set()

    async def _load_first_adapters(self) -> None:
        catalog, is_restart = self._coordinator.adapters, self._orders["is_restart"]
        catalog.on_change = self._keep_adapter
        for name, path in self._orders["adapters"].items():
            try:
                kept = self._kept_adapter(name)
                if kept and (is_restart or not self._is_listed(name, path)):
                    await catalog.inherit(kept)
                else:
                    await self._load_adapter(name, path)
            except RelayError as error:
                if not is_restart:
                    raise StartupError(f"--lora-modules: {error}") from None
                log.warning("the adapter %r is no longer served: %s", name, error)
        self._reports_adapters = True
        self._spawn(self._note_adapters())

    def _is_listed(self, name: str, path: str) -> bool:
        return self._settings.lora_modules.get(name) == path

    async def _load_adapter(self, name: str, path: str) -> None:
        """One that a command loaded must still lie in an allowed folder, and holds up no change."""
        is_listed = self._is_listed(name, path)
        try:
            await self._coordinator.adapters.load(name, path, True, trusted=is_listed, needs_node=False)
        except RelayError as error:
            if is_listed:
                raise
            log.warning("the adapter %r was not loaded again: %s", name, error)

    def _kept_adapter(self, name: str) -> LoadedAdapter | None:
        if name not in self._orders["kept_adapters"]:
            return None
        source, description, descriptor = self._orders["kept_adapters"][name]
        os.set_inheritable(descriptor, False)
        adapter = lora_pb2.Adapter.FromString(bytes.fromhex(description))
        return LoadedAdapter(source, adapter, AdapterImage(os.fdopen(descriptor, "rb"), adapter.digest))

    async def _keep_adapter(self, name: str, loaded: LoadedAdapter | None) -> None:
        if self._reports_adapters:
            self._spawn(self._note_adapters())
        if loaded:
            socket.send_fds(self._adapter_socket, [b"."], [loaded.image.file.fileno()])
            description = loaded.adapter.SerializeToString().hex()
            await self._calls.call("keep_adapter", name, loaded.source, description)
        else:
            await self._calls.call("drop_adapter", name)

    def _note_access(self, settings: ClusterSettings) -> None:
        changed = {
            name for name in ACCESS_SETTINGS if getattr(settings, name) != getattr(self._settings, name)
        }
        if changed:
            self._settings = self._settings.replace(**{name: getattr(settings, name) for name in changed})
            values = settings.model_dump(mode="json", include=changed)
            self._spawn(self._calls.call("change", "note_access", [values]))

    async def _note_adapters(self) -> None:
        await self._calls.call("note_adapters", await self.adapter_paths())

    def _spawn(self, work: Coroutine[Any, Any, Any]) -> asyncio.Task[Any]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _cancel_tasks(self) -> None:
        for task in self._tasks:
            task.cancel()


def main() -> None:
    parent = Parent()
    if parent.orders["from_main_thread"]:
        parent.die_with_thread()
    os.environ.update(parent.orders["hub_tokens"])  # for adapters. Children are started without them
    settings = ServeSettings(**parent.orders["settings"])
    configure_logging(parent.orders["id"], settings.log_level, settings.log_format)

    async def run() -> None:
        await _CoordinatorProcess(parent, settings).run()

    run_until_signal(run(), lambda error: parent.report(error=error))


if __name__ == "__main__":
    main()
