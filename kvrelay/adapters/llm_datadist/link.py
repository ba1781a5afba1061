"""Transfers with one linked cluster. The owner of the target always does the copying."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import threading
from collections.abc import Iterator

import torch

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_datadist.cache import Cache, Storage
from kvrelay.adapters.llm_datadist.cache_table import CacheTable
from kvrelay.adapters.llm_datadist.channel import Channel
from kvrelay.adapters.llm_datadist.config import Settings
from kvrelay.adapters.llm_datadist.messages import (
    BY_TICKET,
    Confirm,
    Done,
    Forget,
    Goodbye,
    Lookup,
    Offer,
    Push,
    Selection,
)
from kvrelay.adapters.llm_datadist.planning import End, plan
from kvrelay_proto.errors import StartupError
from node_runtime.transports import (
    Exporter,
    Reader,
    Region,
    TransportError,
    TransportTimeout,
    check_transport,
    connect,
    frames,
)
from node_runtime.transports.connection import Connection


class Link:
    def __init__(
        self, connection: Connection, cluster_id: int, caches: CacheTable, settings: Settings
    ) -> None:
        self.cluster_id = cluster_id
        self.last_transport: str | None = None
        self._caches = caches
        self._settings = settings
        # Caches are exported on the address that the link itself uses, and on no other.
        self._host, self._peer_host = connection.hosts()
        connection.set_timeout(settings.timeout)
        self._channel = Channel(connection, f"cluster {cluster_id}", settings.timeout)
        self._lock = threading.Lock()
        self._exporters: dict[int, Exporter] = {}
        self._readers: dict[tuple[int, torch.device], Reader] = {}
        self._pushes: dict[int, tuple[Cache, int]] = {}
        self._tickets = itertools.count()
        self._pulling = threading.Lock()
        self._releasing = threading.Lock()
        self._released = False

    @property
    def is_up(self) -> bool:
        return not self._released and not self._channel.ended

    @property
    def is_busy(self) -> bool:
        return self._pulling.locked() or bool(self._pushes)

    def serve(self) -> None:
        """Answers the peer until the link ends."""
        try:
            self._channel.serve(
                {
                    Lookup: self._offer,
                    Confirm: self._confirm,
                    Push: self._pull_for_peer,
                    Forget: lambda forget: self._close_readers(forget.cache_id),
                    Goodbye: lambda _: self._release(),
                }
            )
        finally:
            self._release()

    def ping(self) -> None:
        self._channel.ping()

    def say_goodbye(self, timeout: float) -> None:
        """When this returns, the peer has unlinked too."""
        self._channel.call(Goodbye(), Done, timeout)

    def close(self) -> None:
        self._channel.end()
        self._release()

    def pull(
        self, source: Lookup, target: Storage, row: int, selection: Selection, only_check: bool = False
    ) -> None:
        with self._pulling:
            offer = self._channel.call(source, Offer)
            source_end = End.offered(offer)
            spans = plan(source_end, End.local(target, row), selection)
            if only_check:
                return
            try:
                reader = self._reader(offer, target.region.device)
                reader.read_spans(spans, target.region)
                self.last_transport = reader.name
                tensors = source_end.tensors("source", selection.source_tensors)
                self._channel.call(Confirm(frames.encode(source), offer.cache_id, tensors), Done)
            except TransportTimeout:
                raise self._channel.timed_out(self._settings.timeout) from None
            except TransportError as error:
                self._close_readers(offer.cache_id)
                self._channel.call(source, Offer)  # if the cache or the link has gone, this says so
                raise LLMException(f"reading from cluster {self.cluster_id} failed: {error}") from None
            except LLMException:
                self._close_readers(offer.cache_id)  # its Forget may have come before it was connected
                raise

    def push(
        self, source: Cache, row: int, target: Lookup, selection: Selection, only_check: bool = False
    ) -> None:
        ticket = next(self._tickets)
        self._pushes[ticket] = source, row
        try:
            self._channel.call(
                Push(ticket, frames.encode(target), frames.encode(selection), only_check), Done
            )
        finally:
            del self._pushes[ticket]

    def withdraw(self, cache_id: int) -> None:
        """Takes back a cache that is going. Its memory stays allocated while the peer has it mapped."""
        with self._releasing, self._lock:
            exporter = self._exporters.pop(cache_id, None)
        if exporter:
            exporter.close()
            with contextlib.suppress(LLMException):  # a peer unmaps everything when its link ends
                self._channel.call(Forget(cache_id), Done)

    def _pull_for_peer(self, push: Push) -> None:
        selection = frames.decode(push.selection, Selection)
        with self._caches.finding(frames.decode(push.target, Lookup), to_write=True) as found:
            if found.tensors:
                selection = dataclasses.replace(selection, target_tensors=list(found.tensors))
            self.pull(Lookup(BY_TICKET, push.ticket), found.storage, found.row, selection, push.only_check)

    @contextlib.contextmanager
    def _source(self, lookup: Lookup) -> Iterator[tuple[Storage, int]]:
        if lookup.by != BY_TICKET:
            with self._caches.finding(lookup) as found:
                yield found.storage, found.row
        elif push := self._pushes.get(lookup.number):
            with self._caches.using("the pushed cache", push[0]) as storage:
                yield storage, push[1]
        else:
            raise LLMException("the push was given up", LLMStatusCode.LLM_KV_CACHE_NOT_EXIST)

    def _offer(self, lookup: Lookup) -> Offer:
        with self._source(lookup) as (storage, row):
            endpoints = self._exporter(storage).endpoints
        end = End.local(storage, row)
        return Offer(
            cache_id=storage.cache_id,
            row=row,
            is_blocks=end.is_blocks,
            num_tensors=end.num_tensors,
            shape=end.shape,
            data_type=end.data_type.name,
            tokens_are_outermost=end.tokens_are_outermost,
            transports=list(endpoints),
            endpoints=list(endpoints.values()),
        )

    def _confirm(self, confirm: Confirm) -> None:
        lookup = frames.decode(confirm.lookup, Lookup)
        if lookup.by == BY_TICKET:
            with self._source(lookup):
                return
        self._caches.confirm_read(lookup, confirm.cache_id, confirm.tensors)

    def _transport_for(self, device: torch.device) -> str:
        try:
            check_transport(self._settings.transport, device)
        except StartupError:  # a host cache, when the choice was made for the device's
            return "auto"
        return self._settings.transport

    def _exporter(self, storage: Storage) -> Exporter:
        with self._lock:
            if self._released:
                raise self._channel.lost()
            if storage.cache_id not in self._exporters:
                transport = self._transport_for(storage.region.device)
                self._exporters[storage.cache_id] = Exporter(storage.region, self._host, transport)
            return self._exporters[storage.cache_id]

    def _reader(self, offer: Offer, device: torch.device) -> Reader:
        if reader := self._readers.get((offer.cache_id, device)):
            return reader
        # A reader keeps the region that it is connected for, which must not keep a real cache alive.
        placeholder = Region.of(torch.empty(1, device=device))
        endpoints = dict(zip(offer.transports, offer.endpoints, strict=False))
        reader = connect(
            endpoints, self._peer_host, placeholder, self._transport_for(device), self._settings.timeout
        )
        with self._lock:
            if not self._released:
                self._readers[offer.cache_id, device] = reader
                return reader
        reader.close()
        raise self._channel.lost()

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
