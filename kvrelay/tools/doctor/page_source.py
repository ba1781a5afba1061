"""Exports known pages on loopback, to try or to time a transport. Run as a module, it is their process."""

from __future__ import annotations

import contextlib
import logging
import logging.handlers
import os
import threading
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import psutil
import torch

from kvrelay.launch.child import Child, Parent
from node_runtime.kv_transfer.transports import (
    Exporter,
    Reader,
    Region,
    TransportError,
    allocate_region,
    connect,
)

_HOST = "127.0.0.1"
_SILENCE_SECONDS = 60.0


class PageSource(NamedTuple):
    endpoints: dict[str, bytes]
    pid: int
    # What its process held with the pages made, and nothing exported yet.
    resident_bytes: int


@contextlib.contextmanager
def page_source(
    device: torch.device, transport: str, pages: int, page_bytes: int, own_process: bool = True
) -> Iterator[PageSource]:
    """Every exported int32 holds its own index, so no two pages or places in a page are alike."""
    if not own_process:
        region = allocate_region(pages * page_bytes, device)
        region.bytes.copy_(torch.arange(region.nbytes // 4, dtype=torch.int32).view(torch.uint8))
        region.synchronize()
        resident_bytes = psutil.Process().memory_info().rss
        with _warnings() as warnings:
            exporter = Exporter(region, _HOST, transport)
        with contextlib.closing(exporter):
            if transport not in exporter.endpoints:
                raise TransportError(warnings[-1].getMessage())
            yield PageSource(exporter.endpoints, os.getpid(), resident_bytes)
        return
    orders = {"device": str(device), "transport": transport, "pages": pages, "page_bytes": page_bytes}
    child = Child("kvrelay.tools.doctor.page_source", orders)
    try:
        if "exited" in (report := next(child.reports())):
            raise TransportError(f"the exporting process failed: {report['exited']}")
        if "error" in report:
            raise TransportError(report["error"])
        endpoints = {name: bytes.fromhex(each) for name, each in report["endpoints"].items()}
        yield PageSource(endpoints, child.pid, report["resident_bytes"])
    finally:
        child.stop()


@contextlib.contextmanager
def reader_for(source: PageSource, local: Region, transport: str) -> Iterator[Reader]:
    """Raises TransportError where a node's link would fall back."""
    with _warnings() as warnings:
        reader = connect(source.endpoints, _HOST, local, transport, _SILENCE_SECONDS)
    with contextlib.closing(reader):
        if reader.name != transport:
            raise TransportError(warnings[-1].getMessage())
        yield reader


def holds_pages(region: Region, pages: np.ndarray) -> bool:
    """Whether `region` is filled with these pages of a source, in this order."""
    rows = region.bytes.view(torch.int32).view(len(pages), -1).cpu().numpy()
    within = np.arange(rows.shape[1])
    return all(np.array_equal(row, page * len(row) + within) for page, row in zip(pages, rows, strict=True))


@contextlib.contextmanager
def _warnings() -> Iterator[list[logging.LogRecord]]:
    """A transport that falls back says why only in the log."""
    handler, log = (
        logging.handlers.BufferingHandler(1000),
        logging.getLogger("node_runtime.kv_transfer.transports"),
    )
    handler.setLevel(logging.WARNING)
    log.addHandler(handler)
    try:
        yield handler.buffer
    finally:
        log.removeHandler(handler)


def main() -> None:
    parent = Parent()
    parent.when_gone(lambda: os._exit(0))
    orders = parent.orders
    arguments = torch.device(orders["device"]), orders["transport"], orders["pages"], orders["page_bytes"]
    try:
        with page_source(*arguments, own_process=False) as source:
            endpoints = {name: each.hex() for name, each in source.endpoints.items()}
            parent.report(endpoints=endpoints, resident_bytes=source.resident_bytes)
            threading.Event().wait()
    except TransportError as error:
        parent.report(error=str(error))


if __name__ == "__main__":
    main()
