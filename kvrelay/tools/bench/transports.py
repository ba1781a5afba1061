"""Measures NIXL beside TCP between two processes, and the memory that each takes beyond the pools."""

from __future__ import annotations

import contextlib
import statistics
import time
from collections.abc import Iterator

import numpy as np
import psutil
import torch

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.bench.memory_watch import growth_samples
from kvrelay.tools.doctor.page_source import PageSource, holds_pages, page_source, reader_for
from kvrelay.tools.loadgen.timing import BenchError
from node_runtime.kv_transfer.transports import Reader, Region, TransportError, allocate_region

# One layer of a block of 16 tokens in Llama-3.1-8B.
_PAGE_BYTES = 64 << 10


def figures(device_name: str, pool_bytes: int = 512 << 20, repeats: int = 5) -> list[Figure]:
    """Reads a whole pool, in order and shuffled. A second copy of it would show in `extra_memory_bytes`."""
    try:
        return [_measure(name, torch.device(device_name), pool_bytes, repeats) for name in ("tcp", "nixl")]
    except TransportError as error:
        raise BenchError(f"{str(error).rstrip('.')}.") from None


def _measure(transport: str, device: torch.device, pool_bytes: int, repeats: int) -> Figure:
    pages = pool_bytes // _PAGE_BYTES
    orders = {"in_order": np.arange(pages), "shuffled": np.random.default_rng(0).permutation(pages)}
    local = allocate_region(pages * _PAGE_BYTES, device)
    local.bytes.fill_(1)  # so that it is resident before memory is counted
    local.synchronize()
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(page_source(device, transport, pages, _PAGE_BYTES))
        with _growth(source, device) as samples:
            reader = stack.enter_context(reader_for(source, local, transport))
            for order in orders.values():
                reader.read(order, orders["in_order"], _PAGE_BYTES)
        rates = {name: _rate(reader, local, order, repeats) for name, order in orders.items()}
    return Figure(
        f"transport_{transport}",
        f"Reading {device.type} memory over {transport}, in the slower of two orders",
        min(rates.values()),
        "GB/s",
        details={f"{name}_gb_per_s": rate for name, rate in rates.items()}
        | {"page_bytes": _PAGE_BYTES, "pool_bytes": local.nbytes, "extra_memory_bytes": max(samples)},
    )


def _rate(reader: Reader, local: Region, order: np.ndarray, repeats: int) -> float:
    seconds, targets = [], np.arange(len(order))
    for _ in range(repeats):
        began = time.perf_counter()
        reader.read(order, targets, _PAGE_BYTES)
        seconds.append(time.perf_counter() - began)
    if not holds_pages(local, order):
        raise BenchError(f"the pages that came over {reader.name} are wrong.")
    return local.nbytes / statistics.median(seconds) / 1e9


@contextlib.contextmanager
def _growth(source: PageSource, device: torch.device) -> Iterator[list[int]]:
    """Samples of what both processes, and a GPU, have grown by. Loading the library counts too."""
    processes = psutil.Process(), psutil.Process(source.pid)

    def on_device() -> int:
        return -torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0

    def total() -> int:
        return sum(process.memory_info().rss for process in processes) + on_device()

    before = processes[0].memory_info().rss + source.resident_bytes + on_device()
    with growth_samples(total, before) as samples:
        yield samples
