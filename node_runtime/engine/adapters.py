"""Pages LoRA adapters in: from a coordinator to host memory, and from there to the device's slots.

The node lists in its heartbeats the adapters that queued sequences lack, and their coordinators send them.
Hashing, packing and copying run on other threads, so the sequences in the batch go on meanwhile.
"""

from __future__ import annotations

import asyncio
import time
from collections.abc import Coroutine
from dataclasses import dataclass
from typing import Any

import numpy as np

from kvrelay_common.lora.image import largest_image
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import lora_pb2, node_pb2
from node_runtime.distributed.workers import Workers, gather_all
from node_runtime.engine.core import Engine
from node_runtime.scheduler.adapter_slots import AdapterSlots
from node_runtime.worker.lora import RankLora

# Requests fail if no byte of their adapter has come for this long.
_SILENCE_SECONDS = 60.0
_RANK_CHUNK_BYTES = 1 << 20


@dataclass(slots=True)
class _Download:
    heard_at: float
    image: memoryview | None = None
    received: int = 0


class RankAdapters:
    """The calls that the pager makes on each of the replica's ranks."""

    def __init__(self, lora: RankLora) -> None:
        self._lora = lora
        self._images: dict[str, memoryview] = {}

    async def receive(self, digest: str, size: int, offset: int, chunk: bytes) -> None:
        if not offset:
            self._images[digest] = _buffer(size)
        self._images[digest][offset : offset + len(chunk)] = chunk

    async def stage(self, digest: str, image: memoryview | None = None) -> None:
        await asyncio.to_thread(self._lora.stage, digest, image or self._images.pop(digest))

    async def copy_to_slot(self, digest: str, slot: int) -> None:
        await asyncio.to_thread(self._lora.copy_to_slot, digest, slot)

    async def drop(self, digests: list[str]) -> None:
        self._lora.drop(digests)


class AdapterPager:
    """It serves the NodeLora service."""

    def __init__(self, engine: Engine, lora: RankLora, workers: Workers | None) -> None:
        self._engine = engine
        self._own_rank = RankAdapters(lora)
        self._workers = workers
        self._host_adapters = lora.host_adapters
        self._largest_image = largest_image(lora.support)
        self._on_host: dict[str, None] = {}  # the least recently used first
        self._downloads: dict[str, _Download] = {}
        self._staging: set[str] = set()
        self._tasks: set[asyncio.Task[None]] = set()
        self._slots = engine.scheduler.adapters = AdapterSlots(
            lora.support.max_loras, self._on_host, self._fill
        )
        engine.want_adapter, engine.describe_adapters = self._want, self._describe

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def send_adapter(self, chunk: lora_pb2.AdapterChunk) -> lora_pb2.SendAdapterReply:
        if not (download := self._downloads.get(chunk.digest)):
            return lora_pb2.SendAdapterReply(offset=chunk.size)
        data = chunk.data
        if chunk.size > self._largest_image or chunk.offset + len(data) > chunk.size:
            error = RelayError(Reason.BAD_REQUEST, "is too large for the node. Raise its --max-lora-rank.")
            self._fail(chunk.digest, error)
            raise error
        if download.image is None or len(download.image) != chunk.size:
            download.image, download.received = _buffer(chunk.size), 0
        if chunk.offset == download.received:
            download.image[chunk.offset : chunk.offset + len(data)] = data
            download.received, download.heard_at = chunk.offset + len(data), time.monotonic()
        if download.received == chunk.size:
            del self._downloads[chunk.digest]
            self._staging.add(chunk.digest)
            self._spawn(self._stage(chunk.digest, download.image))
        return lora_pb2.SendAdapterReply(offset=download.received)

    def _want(self, digest: str) -> None:
        """A sequence has been queued. If it lacks its adapter, the coordinators hear so at once."""
        if not (self._has(digest) or digest in self._downloads):
            self._engine.tick()

    def _describe(self, load: node_pb2.NodeLoad) -> None:
        queued = self._queued_adapters()
        self._choose_downloads([digest for digest in queued if digest not in self._slots])
        load.lora.CopyFrom(
            lora_pb2.LoraLoad(
                in_slots=self._slots.digests,
                on_host=self._on_host,
                in_use=dict.fromkeys([*self._slots.in_use, *queued]),
                missing=self._downloads,
            )
        )

    def _queued_adapters(self) -> list[str]:
        """In the order in which they will be needed."""
        digests = (sequence.needed_adapter for sequence in self._engine.scheduler.waiting)
        return list(dict.fromkeys(filter(None, digests)))

    def _has(self, digest: str) -> bool:
        return digest in self._slots or digest in self._on_host or digest in self._staging

    def _choose_downloads(self, without_slot: list[str]) -> None:
        """Only those that host memory has room for, so that none is evicted before its turn."""
        now, wanted = time.monotonic(), without_slot[: self._host_adapters]
        self._downloads = {
            digest: self._downloads.get(digest) or _Download(now)
            for digest in wanted
            if not self._has(digest)
        }
        for digest, download in list(self._downloads.items()):
            if now > download.heard_at + _SILENCE_SECONDS:
                cause = f"did not reach the node within {_SILENCE_SECONDS:g} s. Send the request again."
                self._fail(digest, RelayError(Reason.UNKNOWN_MODEL, cause))

    async def _stage(self, digest: str, image: memoryview) -> None:
        try:
            for offset in range(0, len(image), _RANK_CHUNK_BYTES) if self._workers else ():
                chunk = bytes(image[offset : offset + _RANK_CHUNK_BYTES])
                await gather_all(self._call_workers("receive", digest, len(image), offset, chunk))
            await gather_all([self._own_rank.stage(digest, image), *self._call_workers("stage", digest)])
        except RelayError as error:
            await self._drop([digest])
            self._fail(digest, error)
        else:
            self._on_host[digest] = None
        finally:
            self._staging.remove(digest)
        self._engine.steps.wake()
        await self._trim_host()

    def _fill(self, digest: str, slot: int) -> None:
        async def fill() -> None:
            own = self._own_rank.copy_to_slot(digest, slot)
            await gather_all([own, *self._call_workers("copy_to_slot", digest, slot)])
            self._slots.finish_fill(slot)
            self._engine.steps.wake()
            self._engine.tick()  # the next adapter in the queue can be sent now
            await self._trim_host()

        self._on_host[digest] = self._on_host.pop(digest)
        self._spawn(fill())

    async def _trim_host(self) -> None:
        without_slot = [digest for digest in self._queued_adapters() if digest not in self._slots]
        needed = {*without_slot[: self._host_adapters], *self._slots.filling}
        spare = [digest for digest in self._on_host if digest not in needed]
        if evicted := spare[: max(0, len(self._on_host) - self._host_adapters)]:
            await self._drop(evicted)

    async def _drop(self, digests: list[str]) -> None:
        for digest in digests:
            self._on_host.pop(digest, None)
        on_workers = self._call_workers("drop", digests)
        await self._own_rank.drop(digests)
        await gather_all(on_workers)

    def _fail(self, digest: str, error: RelayError) -> None:
        """Ends the requests that wait for the adapter. `error` completes "the adapter ..."."""
        self._downloads.pop(digest, None)
        for sequence in list(self._engine.scheduler.waiting):
            if sequence.needed_adapter == digest and sequence.request:
                self._engine.refuse(
                    sequence.request, RelayError(error.reason, f"the adapter {error.message}")
                )

    def _call_workers(self, method: str, *arguments: object) -> list[asyncio.Future[Any]]:
        return self._workers.call_all("adapters", method, *arguments) if self._workers else []

    def _spawn(self, work: Coroutine[Any, Any, None]) -> None:
        """A slot that could not be filled cannot be trusted, so any unexpected error ends the node."""

        def finish(task: asyncio.Task[None]) -> None:
            self._tasks.discard(task)
            failure = self._engine.steps.failure
            if not task.cancelled() and (error := task.exception()) and not failure.done():
                failure.set_result(error)

        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(finish)


def _buffer(size: int) -> memoryview:
    """Unlike a bytearray, it takes no time to fill with zeros."""
    return np.empty(size, np.uint8).data
