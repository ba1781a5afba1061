"""Measures LLMDataDist's pull_blocks between two processes, beside a plain copy and a raw socket.

Run as a module, this is the process that holds the source cache.
"""

from __future__ import annotations

import contextlib
import functools
import json
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import psutil
import torch

from kvrelay.adapters.llm_datadist import (
    BlocksCacheKey,
    Cache,
    CacheDesc,
    DataType,
    LLMClusterInfo,
    LLMConfig,
    LLMDataDist,
    LLMRole,
)
from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.bench.memory_watch import growth_samples
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay_common.auth import child_environment
from kvrelay_common.secret_store import local_token

_HOST = "127.0.0.1"
_SOURCE_ID, _TARGET_ID = 1, 2
# Llama-3.1-8B's layers, with K and V apart, and its KV heads.
_TENSORS, _HEADS, _HEAD_DIM = 64, 8, 128


def figures() -> Iterator[Figure]:
    try:
        measured = run()
    except RuntimeError as error:
        raise BenchError(str(error)) from None
    sizes = {name: measured[name] for name in ("cache_bytes", "block_bytes", "threads")}
    for transport, baseline in (("shm", "a plain copy"), ("tcp", "a raw socket")):
        found = measured[transport]
        if found["transport"] != transport:
            raise BenchError(f"blocks went over {found['transport']}, not {transport}. Enlarge /dev/shm.")
        yield Figure(
            f"datadist_{transport}",
            f"pull_blocks over {transport}, in the slower of two orders, against {baseline}",
            min(found["in_order_gb_per_s"], found["shuffled_gb_per_s"]),
            "GB/s",
            found["baseline_gb_per_s"],
            {name: found[name] for name in ("in_order_gb_per_s", "shuffled_gb_per_s", "extra_memory_bytes")}
            | sizes,
        )


def run(tokens: int = 4096, block_size: int = 128, repeats: int = 5) -> dict[str, Any]:
    """Pulls every block of a host cache, in order and shuffled. Rates are medians, in GB/s.

    `extra_memory_bytes` is the most that the two processes together grew by, from before the link to the
    end of the first pulls. A second copy would show as `cache_bytes`. It is None without Linux's PSS.
    """
    if not 0 < block_size <= tokens or repeats < 1:
        raise ValueError("the benchmark needs at least one whole block and one repeat")
    desc = _describe(tokens // block_size, block_size)
    command = [sys.executable, "-m", "kvrelay.tools.bench.datadist", str(desc.batch_size), str(block_size)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=child_environment()
    ) as source:
        assert source.stdout
        if not (line := source.stdout.readline()):
            raise RuntimeError("the benchmark's source process did not start; its error is above")
        link_port, raw_port = json.loads(line)
        with socket.create_connection((_HOST, raw_port)) as raw:
            return {
                "cache_bytes": desc.num_tensors * desc.size,
                "block_bytes": desc.row_bytes,
                "threads": torch.get_num_threads(),
                "shm": _measure("shm", desc, repeats, source.pid, link_port, raw),
                "tcp": _measure("tcp", desc, repeats, source.pid, link_port, raw),
            }


def _describe(blocks: int, block_size: int) -> CacheDesc:
    return CacheDesc(_TENSORS, [blocks, block_size, _HEADS, _HEAD_DIM], DataType.DT_INT16)


@contextlib.contextmanager
def _cluster(role: LLMRole, cluster_id: int, config: LLMConfig) -> Iterator[LLMDataDist]:
    config.device, config.sync_kv_timeout = "cpu", 30_000
    datadist = LLMDataDist(role, cluster_id)
    datadist.init(config.generate_options())
    try:
        yield datadist
    finally:
        datadist.finalize()


def _bytes_of(cache: Cache) -> torch.Tensor:
    assert cache.storage
    return cache.storage.region.bytes


def _mark(tensor_index: int, blocks: np.ndarray) -> torch.Tensor:
    """What the source's blocks are filled with."""
    return torch.from_numpy((blocks * _TENSORS + tensor_index) % 32749).to(torch.int16).view(-1, 1, 1, 1)


def _measure(
    transport: str, desc: CacheDesc, repeats: int, source_pid: int, port: int, raw: socket.socket
) -> dict[str, Any]:
    with _cluster(
        LLMRole.DECODER, _TARGET_ID, LLMConfig(transport=transport, cluster_token=local_token())
    ) as datadist:
        cache = datadist.cache_manager.allocate_blocks_cache(desc)
        target = _bytes_of(cache).fill_(1)
        in_order = np.arange(desc.batch_size)
        shuffled = np.random.default_rng(0).permutation(in_order)

        def pull(sources: np.ndarray) -> None:
            key = BlocksCacheKey(_SOURCE_ID)
            datadist.cache_manager.pull_blocks(key, cache, sources.tolist(), in_order.tolist())

        peer = LLMClusterInfo(_SOURCE_ID)
        peer.append_remote_ip_info(_HOST, port)
        with _peak_growth([psutil.Process(), psutil.Process(source_pid)]) as growth:
            datadist.link_clusters([peer], timeout=30_000)
            pull(in_order)
            pull(shuffled)
        if not all((tensor == _mark(index, shuffled)).all() for index, tensor in enumerate(cache.tensors)):
            raise RuntimeError(f"the blocks that came over {transport} are wrong")

        actions: dict[str, Callable[[], object]] = {
            "in_order": functools.partial(pull, in_order),
            "shuffled": functools.partial(pull, shuffled),
        }
        if transport == "shm":
            # Which of the two is faster depends on the machine, and the faster one is the baseline.
            other = torch.ones_like(target)
            actions["numpy_copy"] = functools.partial(np.copyto, target.numpy(), other.numpy())
            actions["torch_copy"] = functools.partial(target.copy_, other)
        else:
            actions["raw_socket"] = functools.partial(_receive_raw, raw, target.numpy().data)
        rates = _rates(actions, target.numel(), repeats)
        pulls = {name: rates.pop(name) for name in ("in_order", "shuffled")}
        baseline = max(rates, key=rates.__getitem__)
        return {
            "transport": datadist.last_transport(_SOURCE_ID),
            "baseline": baseline,
            "baseline_gb_per_s": rates[baseline],
            **{f"{name}_gb_per_s": rate for name, rate in pulls.items()},
            **{f"{name}_ratio": rate / rates[baseline] for name, rate in pulls.items()},
            "extra_memory_bytes": max(growth, default=None),
        }


def _rates(actions: dict[str, Callable[[], object]], nbytes: int, repeats: int) -> dict[str, float]:
    """The actions take turns, so that a busy moment costs them all alike."""
    seconds: dict[str, list[float]] = {name: [] for name in actions}
    for _ in range(repeats):
        for name, action in actions.items():
            start = time.perf_counter()
            action()
            seconds[name].append(time.perf_counter() - start)
    return {name: nbytes / statistics.median(times) / 1e9 for name, times in seconds.items()}


def _receive_raw(raw: socket.socket, into: memoryview) -> None:
    raw.sendall(b"\0")
    while into:
        if not (count := raw.recv_into(into, 0, socket.MSG_WAITALL)):
            raise RuntimeError("the benchmark's source process has gone")
        into = into[count:]


@contextlib.contextmanager
def _peak_growth(processes: list[psutil.Process]) -> Iterator[list[int]]:
    """Samples of growth in PSS, which counts a page that both processes map only once."""
    if not hasattr(processes[0].memory_full_info(), "pss"):
        yield []
        return

    def total() -> int:
        return sum(process.memory_full_info().pss for process in processes)

    with growth_samples(total, total()) as samples:
        yield samples


def _serve_source(blocks: int, block_size: int) -> None:
    with (
        _cluster(
            LLMRole.PROMPT, _SOURCE_ID, LLMConfig(listen_ip_info=f"{_HOST}:0", cluster_token=local_token())
        ) as datadist,
        socket.create_server((_HOST, 0)) as server,
    ):
        desc = _describe(blocks, block_size)
        cache = datadist.cache_manager.allocate_blocks_cache(desc, BlocksCacheKey(_SOURCE_ID))
        for index, tensor in enumerate(cache.tensors):
            tensor.copy_(_mark(index, np.arange(blocks)))

        def send_raw() -> None:
            with server.accept()[0] as raw:
                while raw.recv(1):
                    raw.sendall(_bytes_of(cache).numpy().data)

        threading.Thread(target=send_raw, daemon=True).start()
        assert datadist.listen_address
        print(json.dumps([datadist.listen_address[1], server.getsockname()[1]]), flush=True)
        sys.stdin.read()


if __name__ == "__main__":
    _serve_source(*map(int, sys.argv[1:]))
