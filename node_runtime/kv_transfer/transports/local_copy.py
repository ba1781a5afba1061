"""Copies spans between two regions of this process."""

from __future__ import annotations

import threading

import torch

from node_runtime.kv_transfer.transports.device_copy import DeviceCopier
from node_runtime.kv_transfer.transports.host_copy import copy_on_host
from node_runtime.kv_transfer.transports.region import Region
from node_runtime.kv_transfer.transports.spans import Spans

_MAX_PIECES = 16384


class LocalCopier:
    """Fastest on the host and on `device`, whose kernel is compiled here. Any thread may use it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._kernel = DeviceCopier(device, _MAX_PIECES) if device.type == "cuda" else None
        self._kernel_in_use = threading.Lock()

    def copy(self, spans: Spans, source: Region, target: Region) -> None:
        """Runs after the work queued on the caller's stream, and has finished when it returns."""
        if not len(spans):
            return
        source.extent.check_spans("source", spans.sources, spans.lengths)
        target.extent.check_spans("target", spans.targets, spans.lengths)
        spans = spans.joined(source.extent, target.extent)
        addresses = Spans(source.addresses(spans.sources), target.addresses(spans.targets), spans.lengths)
        source.settle()
        target.settle()
        if source.device.type == target.device.type == "cpu":
            copy_on_host(addresses)
        elif self._kernel and self._reaches(source) and self._reaches(target):
            with self._kernel_in_use:
                self._kernel.copy(addresses)
        else:
            for start, end, length in zip(spans.sources, spans.targets, spans.lengths, strict=True):
                target.window(int(end), int(length)).copy_(source.window(int(start), int(length)))
            target.settle()

    def _reaches(self, region: Region) -> bool:
        return region.device == self._device or all(part.is_pinned() for part in region.parts)
