"""The LoRA adapters that a coordinator serves, and their way to the nodes.

Each is copied as it is loaded, and the copy lives while a name or a request refers to it. So a stream can go
on at any node, whatever has become of the adapter's name or files.
"""

from __future__ import annotations

import asyncio
import contextlib
import hashlib
import logging
import os
import tempfile
import time
import weakref
from collections.abc import Awaitable, Callable, Mapping, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from coordinator.bad_input import bad_request, quoted
from coordinator.cluster.node_client import NodeClient
from coordinator.cluster.registry import NodeRegistry
from coordinator.routing.adapter_index import RoutedAdapter
from coordinator.snapshots import Snapshots, Topic
from kvrelay_common.lora.image import misfit, read_manifest
from kvrelay_common.lora.peft_folder import PeftFolder, about_adapter, find_adapter
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_common.settings.lora import check_adapter_name
from kvrelay_proto.errors import Reason, RelayError, StartupError
from kvrelay_proto.v1 import lora_pb2, node_pb2
from kvrelay_proto.v1.lora_pb2_grpc import NodeLoraStub

log = logging.getLogger(__name__)

# By name.
ADAPTERS = Topic[Mapping[str, lora_pb2.Adapter]]("adapters")

# An image outlives its name this long, for requests that are being prepared, or that come from another
# coordinator to be resumed.
_GRACE_SECONDS = 120.0
_CHUNK_BYTES = 1 << 20
_CHUNK_SECONDS = 20.0


class AdapterImage:
    """It lies in a file without a name, which no crash can leave behind."""

    def __init__(self, file: IO[bytes], digest: str) -> None:
        """It takes the file over."""
        self.file = file
        weakref.finalize(self, file.close)
        self.modules, _ = read_manifest(lambda size: os.pread(file.fileno(), size, 0))
        self.size = os.fstat(file.fileno()).st_size
        self.routed = RoutedAdapter(digest, max(module.rank for module in self.modules))
        self.has_fitted = False  # a node's model

    @classmethod
    def copy_of(cls, folder: PeftFolder) -> AdapterImage:
        """It blocks while it reads and hashes."""
        digest = hashlib.sha256()
        try:
            with contextlib.ExitStack() as on_failure, folder.opened() as files:
                file = on_failure.enter_context(tempfile.TemporaryFile())
                for part in files.image():
                    digest.update(part)
                    file.write(part)
                file.flush()
                on_failure.pop_all()
        except OSError as error:
            raise bad_request(f"cannot be copied to {tempfile.gettempdir()}: {error.strerror}.") from None
        return cls(file, digest.hexdigest())

    def chunk(self, offset: int) -> lora_pb2.AdapterChunk:
        data = os.pread(self.file.fileno(), _CHUNK_BYTES, offset)
        return lora_pb2.AdapterChunk(digest=self.routed.digest, size=self.size, offset=offset, data=data)


class LoadedAdapter(NamedTuple):
    source: str  # its folder, or its path or hub name as the settings give it
    adapter: lora_pb2.Adapter
    image: AdapterImage


class AdapterCatalog:
    def __init__(self, registry: NodeRegistry, snapshots: Snapshots, settings: ClusterSettings) -> None:
        self.allowed_dirs: Sequence[str] = settings.allowed_lora_dirs
        # It is told what a name now stands for, one change at a time.
        self.on_change: Callable[[str, LoadedAdapter | None], Awaitable[None]] | None = None
        self._registry = registry
        self._snapshots = snapshots
        self._settings = settings
        self._loaded: dict[str, LoadedAdapter] = {}  # by name
        self._images = weakref.WeakValueDictionary[str, AdapterImage]()  # by digest
        self._sending: set[tuple[NodeClient, str]] = set()
        self._changing = asyncio.Lock()

    def sources(self) -> dict[str, str]:
        return {name: each.source for name, each in self._loaded.items()}

    def statuses(self) -> list[lora_pb2.AdapterStatus]:
        clients = self._registry.clients.values()
        return [
            lora_pb2.AdapterStatus(
                adapter=adapter, nodes=[each.id for each in clients if each.view.adapters.has(adapter.digest)]
            )
            for _, adapter, _ in self._loaded.values()
        ]

    # Loading and unloading

    async def load_modules(self) -> None:
        """Loads --lora-modules."""
        try:
            for name, path in self._settings.lora_modules.items():
                await self.load(name, path, trusted=True, needs_node=False)
        except RelayError as error:
            raise StartupError(f"--lora-modules: {error}") from None

    async def load(
        self, name: str, path: str, replace: bool = False, trusted: bool = False, needs_node: bool = True
    ) -> lora_pb2.Adapter:
        """A `trusted` path comes from the settings, and may be anywhere or on the hub."""
        async with self._changing:
            self._check_name(name, replace)
            if needs_node and not self._registry.clients:
                raise RelayError(
                    Reason.NOT_SERVING, "no node has joined yet. Try again when /health answers 200."
                )
            with about_adapter(name, path):
                folder = await asyncio.to_thread(self._open, path, trusted)
                image = await asyncio.to_thread(AdapterImage.copy_of, folder)
                if needs_node or any(each.info.HasField("lora") for each in self._registry.clients.values()):
                    self._check_fit(image, list(self._registry.clients.values()))
            adapter = lora_pb2.Adapter(
                name=name,
                path=str(folder.path),
                digest=image.routed.digest,
                rank=image.routed.rank,
                size=image.size,
                loaded_at=int(time.time()),
            )
            await self._serve(name, LoadedAdapter(path if trusted else adapter.path, adapter, image))
            log.info("loaded the adapter %r from %r, with the digest %s", name, adapter.path, adapter.digest)
            return adapter

    async def inherit(self, loaded: LoadedAdapter) -> None:
        """Serves what the coordinator before this one had loaded."""
        async with self._changing:
            self._check_name(loaded.adapter.name, replace=True)
            await self._serve(loaded.adapter.name, loaded)

    async def unload(self, name: str) -> lora_pb2.Adapter:
        async with self._changing:
            if not (loaded := self._loaded.get(name)):
                message = f"no adapter is called {quoted(name)}. `kvrelay lora list` shows them."
                raise RelayError(Reason.UNKNOWN_MODEL, message, "lora_name")
            await self._serve(name, None)
            log.info("unloaded the adapter %r", name)
            return loaded.adapter

    def _check_name(self, name: str, replace: bool) -> None:
        if not self._settings.enable_lora:
            raise bad_request("LoRA is off. Start the cluster with --enable-lora.")
        try:
            check_adapter_name(name)
        except ValueError as error:
            raise bad_request(f"the name is {quoted(name)}. {error}.", "lora_name") from None
        if name in self._settings.model_names:
            raise bad_request(f"{quoted(name)} is the model's own name. Choose another.", "lora_name")
        if name in self._loaded and not replace:
            raise bad_request(
                f"the adapter {quoted(name)} has already been loaded. To replace it, set load_inplace, "
                "or give `kvrelay lora load` --replace.",
                "lora_name",
            )

    def _open(self, path: str, trusted: bool) -> PeftFolder:
        if not path or "\0" in path:
            raise bad_request("has no valid path. Give its folder.", "lora_path")
        if trusted:
            return PeftFolder(find_adapter(path, self._settings.download_dir))
        return PeftFolder(Path(path).absolute(), list(map(Path, self.allowed_dirs)))

    def _check_fit(self, image: AdapterImage, clients: Sequence[NodeClient]) -> None:
        reason: str | None = "needs a node that was started with --enable-lora, and there is none."
        for client in clients:
            if client.info.HasField("lora") and not (reason := misfit(image.modules, client.info.lora)):
                image.has_fitted = True
                return
        raise bad_request(str(reason))

    async def _serve(self, name: str, loaded: LoadedAdapter | None) -> None:
        if before := self._loaded.pop(name, None):
            asyncio.get_running_loop().call_later(_GRACE_SECONDS, lambda: before)
        if loaded:
            image = self._images.setdefault(loaded.adapter.digest, loaded.image)
            loaded = self._loaded[name] = loaded._replace(image=image)
        try:
            await self._snapshots.publish(ADAPTERS, {key: each.adapter for key, each in self._loaded.items()})
        finally:  # the change is made, even if the caller has gone
            if self.on_change:
                await self.on_change(name, loaded)

    # Serving

    def hold(self, prompt: node_pb2.Prompt) -> AdapterImage | None:
        """The prompt's adapter, which nodes can be sent for as long as the caller keeps the result."""
        if not prompt.HasField("adapter"):
            return None
        with about_adapter(prompt.adapter.name):
            if not (image := self._images.get(prompt.adapter.digest)):
                cause = "has been unloaded or replaced since the request began. Send it again from the start."
                raise RelayError(Reason.UNKNOWN_MODEL, cause, "model")
            nodes = self._registry.decoders()
            if nodes and not (
                image.has_fitted and any(each.view.adapters.can_run(image.routed) for each in nodes)
            ):
                self._check_fit(image, nodes)
        return image

    def send_missing(self, client: NodeClient, digests: Sequence[str]) -> None:
        """Takes those that a node's heartbeat lists. Some may be another coordinator's."""
        for digest in digests:
            if (image := self._images.get(digest)) and (client, digest) not in self._sending:
                self._sending.add(key := (client, digest))
                sending = client.spawn(_send(client, image))
                sending.add_done_callback(lambda _, key=key: self._sending.remove(key))  # type: ignore[misc]


async def _send(client: NodeClient, image: AdapterImage) -> None:
    """After a failure, the node's next heartbeat asks again."""
    offset = 0
    try:
        while offset < image.size:
            chunk = await asyncio.to_thread(image.chunk, offset)
            offset = (await client.ask("SendAdapter", chunk, _CHUNK_SECONDS, NodeLoraStub)).offset
    except RelayError as error:
        log.info("%r was not sent the adapter %s: %s", client.id, image.routed.digest, error)
