"""The base class of every transport's reader. It checks each read, and closes safely."""

from __future__ import annotations

import abc
import threading
from typing import ClassVar

import numpy as np

from node_runtime.hardware.host_identity import this_host
from node_runtime.kv_transfer.transports.errors import NotApplicable, TransportError
from node_runtime.kv_transfer.transports.spans import Spans, check_pages, check_spans
from node_runtime.memory.region import Extent, Region


class Reader(abc.ABC):
    """Copies from another process's region into a local one.

    A read blocks, and returns or raises only once nothing can still write the target. The caller must
    confirm afterwards that the source did not change and that its process is alive.
    """

    name: ClassVar[str]

    def __init__(self, source: Extent, local: Region) -> None:
        self.source = source
        self._local: Region | None = local
        self._reading = threading.Lock()
        self._closed = False

    def read(self, source_pages: np.ndarray, target_pages: np.ndarray, page_bytes: int) -> None:
        """Copies pages, seeing both regions as [n, page_bytes]. No target page may be named twice."""
        sources, targets = _indices("source_pages", source_pages), _indices("target_pages", target_pages)
        if len(sources) != len(targets):
            raise TransportError(f"{len(sources)} source pages cannot fill {len(targets)} target pages")
        if page_bytes <= 0:
            raise TransportError(f"page_bytes must be positive, not {page_bytes}")
        with self._reading:
            local = self._open_target()
            if len(sources):
                check_pages(self.source, "source", sources, page_bytes)
                check_pages(local.extent, "target", targets, page_bytes)
                lengths = np.full(len(sources), page_bytes, dtype=np.int64)
                self._copy(Spans(sources * page_bytes, targets * page_bytes, lengths), local)

    def read_spans(self, spans: Spans, target: Region) -> None:
        """Copies byte ranges into any region on the device that this reader was connected for."""
        spans = Spans(*(_indices("spans", each) for each in (spans.sources, spans.targets, spans.lengths)))
        if not len(spans.sources) == len(spans.targets) == len(spans):
            raise TransportError("every span needs a source, a target and a length")
        with self._reading:
            device = self._open_target().device
            if target.device != device:
                raise TransportError(f"this reader writes to {device}, not to {target.device}")
            if len(spans):
                check_spans(self.source, "source", spans.sources, spans.lengths)
                check_spans(target.extent, "target", spans.targets, spans.lengths)
                self._copy(spans, target)

    def close(self) -> None:
        """Releases the source. From another thread, it returns once a running read has stopped."""
        self._closed = True
        self._interrupt()
        with self._reading:
            if self._local is not None:
                self._local = None
                self._release()

    def _open_target(self) -> Region:
        if self._closed or self._local is None:
            raise TransportError(f"the {self.name} reader is closed")
        return self._local

    @abc.abstractmethod
    def _copy(self, spans: Spans, target: Region) -> None:
        """Copies one or more spans that are known to be in range."""

    def _interrupt(self) -> None:  # noqa: B027
        """Makes a running `_copy` end soon, if it could otherwise wait on the peer."""

    @abc.abstractmethod
    def _release(self) -> None:
        """Called once, with no copy running."""


def require_this_host(host_id: str) -> None:
    if host_id != this_host():
        raise NotApplicable("the exporter is on another host")


def _indices(name: str, values: np.ndarray) -> np.ndarray:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TransportError(f"{name} must be a flat array of integers, not {array.dtype} {array.shape}")
    return array.astype(np.int64, copy=False)
