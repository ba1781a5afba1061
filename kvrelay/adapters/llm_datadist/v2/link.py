"""Transfers with one linked cluster. The owner of the target always does the copying."""

from __future__ import annotations

import contextlib
import itertools
import threading
from collections.abc import Iterator

import torch

from kvrelay.adapters.llm_datadist.configs import Settings
from kvrelay.adapters.llm_datadist.memory import Storage
from kvrelay.adapters.llm_datadist.status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_datadist.v2.cache_table import CacheTable
from kvrelay.adapters.llm_datadist.v2.link_stream import LinkStream
from kvrelay.adapters.llm_datadist.v2.llm_types import Cache
from kvrelay.adapters.llm_datadist.v2.planning import CacheView, plan
from kvrelay_proto.errors import StartupError
from kvrelay_proto.v1.datadist_pb2 import CacheLookup, CacheOffer, CacheSelection
from kvrelay_proto.v1.datadist_pb2 import DataDistMessage as Message
from node_runtime.kv_transfer.transports import (
    Exporter,
    Reader,
    Region,
    TransportError,
    TransportTimeout,
    check_transport,
    connect,
)


class Link:
    """This end exports its caches on `host`, and reads the peer's from `peer_host`."""

    def __init__(
        self,
        stream: LinkStream,
        cluster_id: int,
        host: str,
        peer_host: str,
        caches: CacheTable,
        settings: Settings,
    ) -> None:
        self.cluster_id = cluster_id
        self.last_transport: str | None = None
        self._stream = stream
        self._host = host
        self._peer_host = peer_host
        self._caches = caches
        self._settings = settings
        self._lock = threading.Lock()
        self._exporters: dict[int, Exporter] = {}
        self._readers: dict[tuple[int, torch.device], Reader] = {}
        self._pushes: dict[int, tuple[Cache, int]] = {}
        self._push_ids = itertools.count()
        self._pulling = threading.Lock()
        self._releasing = threading.Lock()
        self._released = False

    @property
    def is_up(self) -> bool:
        return not self._released and not self._stream.ended

    @property
    def is_busy(self) -> bool:
        return self._pulling.locked() or bool(self._pushes)

    def serve(self) -> None:
        """Answers the peer until the link ends."""
        try:
            self._stream.serve(self._handle, self._may_block)
        finally:
            self._release()

    def ping(self) -> None:
        self._stream.ping()

    def unlink_peer(self, timeout: float) -> None:
        self._stream.call(Message(unlink=True), timeout)

    def close(self) -> None:
        self._stream.end()
        self._release()

    def pull(
        self,
        source: CacheLookup,
        target: Storage,
        row: int,
        selection: CacheSelection,
        only_check: bool = False,
    ) -> None:
        with self._pulling:
            offer = self._stream.call(Message(lookup=source)).offer
            source_view = CacheView.offered(offer)
            spans = plan(source_view, CacheView.local(target, row), selection)
            if only_check:
                return
            try:
                reader = self._reader(offer, target.region.device)
                reader.read_spans(spans, target.region)
                self.last_transport = reader.name
                tensors = source_view.tensors("source", selection.source_tensors)
                self._stream.call(
                    Message(confirm=Message.Confirm(lookup=source, cache_id=offer.cache_id, tensors=tensors))
                )
            except TransportTimeout:
                raise self._stream.timed_out(self._settings.timeout) from None
            except TransportError as error:
                self._close_readers(offer.cache_id)
                self._stream.call(
                    Message(lookup=source)
                )  # raises the true cause if the cache or link has gone
                raise LLMException(f"reading from cluster {self.cluster_id} failed: {error}") from None
            except LLMException:
                self._close_readers(offer.cache_id)  # the peer's `unmap` may have come before the reader
                raise

    def push(
        self,
        source: Cache,
        row: int,
        target: CacheLookup,
        selection: CacheSelection,
        only_check: bool = False,
    ) -> None:
        push = Message.Push(
            push_id=next(self._push_ids), target=target, selection=selection, only_check=only_check
        )
        self._pushes[push.push_id] = source, row
        try:
            self._stream.call(Message(push=push))
        finally:
            del self._pushes[push.push_id]

    def withdraw(self, cache_id: int) -> None:
        """Stops exporting a cache. The peer must unmap it too, or its memory would stay allocated."""
        with self._releasing, self._lock:
            exporter = self._exporters.pop(cache_id, None)
        if exporter:
            exporter.close()
            with contextlib.suppress(LLMException):  # a peer unmaps everything when its link ends
                self._stream.call(Message(unmap=cache_id))

    def _may_block(self, request: Message) -> bool:
        """Starting a thread would take longer than answering the calls of a usual transfer."""
        match request.WhichOneof("body"):
            case "lookup":
                with contextlib.suppress(LLMException), self._source(request.lookup) as (storage, _):
                    return storage.cache_id not in self._exporters or storage.stream is not None
            case "confirm":  # the others may free the cache
                return request.confirm.lookup.by not in (CacheLookup.BY_MODEL, CacheLookup.BY_PUSH)
            case "ping":
                return False
        return True

    def _handle(self, request: Message) -> CacheOffer | None:
        match request.WhichOneof("body"):
            case "lookup":
                return self._offer(request.lookup)
            case "confirm":
                self._confirm(request.confirm)
            case "push":
                self._pull_for_peer(request.push)
            case "unmap":
                self._close_readers(request.unmap)
            case "unlink":
                self._release()
            case "ping":
                pass
            case _:
                raise LLMException(
                    "it does not know this call. Run one release at both ends",
                    LLMStatusCode.LLM_FEATURE_NOT_ENABLED,
                )
        return None

    def _pull_for_peer(self, push: Message.Push) -> None:
        with self._caches.finding(push.target, to_write=True) as found:
            if found.tensors:
                push.selection.target_tensors[:] = found.tensors
            source = CacheLookup(by=CacheLookup.BY_PUSH, id=push.push_id)
            self.pull(source, found.storage, found.row, push.selection, push.only_check)

    @contextlib.contextmanager
    def _source(self, lookup: CacheLookup) -> Iterator[tuple[Storage, int]]:
        if lookup.by != CacheLookup.BY_PUSH:
            with self._caches.finding(lookup) as found:
                yield found.storage, found.row
        elif push := self._pushes.get(lookup.id):
            with self._caches.using("the pushed cache", push[0]) as storage:
                yield storage, push[1]
        else:
            raise LLMException("the push was given up", LLMStatusCode.LLM_KV_CACHE_NOT_EXIST)

    def _offer(self, lookup: CacheLookup) -> CacheOffer:
        with self._source(lookup) as (storage, row):
            # A push has waited already, and a layer-wise one must not wait for the later layers.
            if storage.stream is not None and lookup.by != CacheLookup.BY_PUSH:
                storage.stream.synchronize()
            endpoints = self._exporter(storage).endpoints
        view = CacheView.local(storage, row)
        return CacheOffer(
            cache_id=storage.cache_id,
            row=row,
            is_blocks=view.is_blocks,
            num_tensors=view.num_tensors,
            shape=view.shape,
            data_type=view.data_type.name,
            tokens_are_outermost=view.tokens_are_outermost,
            endpoints=endpoints,
        )

    def _confirm(self, confirm: Message.Confirm) -> None:
        if confirm.lookup.by == CacheLookup.BY_PUSH:
            with self._source(confirm.lookup):
                return
        self._caches.confirm_read(confirm.lookup, confirm.cache_id, list(confirm.tensors))

    def _transport_for(self, device: torch.device) -> str:
        try:
            check_transport(self._settings.transport, device)
        except StartupError:  # the setting is for device caches, and this one is on the host
            return "auto"
        return self._settings.transport

    def _exporter(self, storage: Storage) -> Exporter:
        with self._lock:
            if self._released:
                raise self._stream.lost()
            if storage.cache_id not in self._exporters:
                transport = self._transport_for(storage.region.device)
                tls, ports = self._settings.access.tls, self._settings.ports
                try:
                    exporter = Exporter(storage.region, self._host, transport, tls, ports)
                except StartupError as error:
                    raise LLMException(str(error).replace("--port-range", "port_range")) from None
                self._exporters[storage.cache_id] = exporter
            return self._exporters[storage.cache_id]

    def _reader(self, offer: CacheOffer, device: torch.device) -> Reader:
        if reader := self._readers.get((offer.cache_id, device)):
            return reader
        # A reader holds the region that it is given here, so a real cache would never be freed.
        placeholder = Region.of(torch.empty(1, device=device))
        reader = connect(
            offer.endpoints,
            self._peer_host,
            placeholder,
            self._transport_for(device),
            self._settings.timeout,
            self._settings.access.tls,
        )
        with self._lock:
            if not self._released:
                self._readers[offer.cache_id, device] = reader
                return reader
        reader.close()
        raise self._stream.lost()

    def _close_readers(self, cache_id: int) -> None:
        with self._lock:
            readers = [self._readers.pop(key) for key in list(self._readers) if key[0] == cache_id]
        for reader in readers:
            reader.close()

    def _release(self) -> None:
        with self._releasing:  # a second caller must also wait until the memory is out of use
            with self._lock:
                self._released = True
                readers, exporters = self._readers, self._exporters
                self._readers, self._exporters = {}, {}
            for reader in readers.values():
                reader.close()
            for exporter in exporters.values():
                exporter.close()
