"""The collectives between a node's ranks, which are all on one host."""

from __future__ import annotations

import logging
import os
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
from torch import distributed

from kvrelay_proto.errors import StartupError
from node_runtime.distributed.workers import RanksDisconnected
from node_runtime.platforms.base import Device
from node_runtime.scheduler.output import SchedulerOutput
from node_runtime.settings import EngineSettings

log = logging.getLogger(__name__)

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
# A rank waits this long for a slower one to load. Dead and frozen ranks are detected by their heartbeats.
_JOIN_TIMEOUT = timedelta(hours=2)
# These replace the user's own values, which are meant for jobs across hosts.
_LOOPBACK_ONLY = {
    "gloo": {"GLOO_SOCKET_IFNAME": "lo"},
    "nccl": {"NCCL_SOCKET_IFNAME": "=lo", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"},
    "hccl": {"HCCL_SOCKET_IFNAME": "=lo", "HCCL_IF_IP": "127.0.0.1"},
}


class RankGroup:
    """Every rank must make the same calls in the same order, on the thread that launches its steps."""

    _device: Device
    _group: Any

    def __init__(self, settings: EngineSettings, rendezvous_file: int) -> None:
        """The ranks meet through an unnamed file, so that no port is opened and no file is left behind."""
        self.rank = settings.rank
        # Rank 0 sets it after loading. Until then, every rank builds the same warm-up steps itself.
        self.broadcast_plan: Callable[[SchedulerOutput], None] = lambda plan: None
        self._settings = settings
        # The copy is never closed, because torch's store may reopen it until the store is destroyed.
        self._rendezvous_path = f"/proc/self/fd/{os.dup(rendezvous_file)}"

    def join(self, device: Device) -> None:
        """Returns once all ranks have joined, and the collective library has allocated its memory."""
        backend, world_size = self._backend(device.torch_device.type), self._settings.tensor_parallel_size
        require_backend(backend)
        os.environ.update(_LOOPBACK_ONLY[backend])
        self._device, store = device, distributed.FileStore(self._rendezvous_path, world_size)
        store.set_timeout(_JOIN_TIMEOUT)
        try:
            if backend == "gloo":
                self._group = distributed.ProcessGroupGloo(store, self.rank, world_size, _JOIN_TIMEOUT)
            else:
                distributed.init_process_group(
                    backend, store=store, rank=self.rank, world_size=world_size, timeout=_JOIN_TIMEOUT
                )
                self._group = distributed.group.WORLD
        except RuntimeError as error:
            raise _disconnected(error) from None
        self.all_reduce_min(0)

    def all_reduce(self, tensor: torch.Tensor) -> torch.Tensor:
        """Sums in place. On an accelerator it only queues work, so a graph can capture it."""
        return self._reduce(tensor, distributed.ReduceOp.SUM)

    def all_reduce_min(self, number: int) -> int:
        """The smallest of the ranks' numbers. It also waits for the work that every rank has queued."""
        with self._device.step():
            own = torch.tensor([number], dtype=torch.int32, device=self._device.torch_device)
            return int(self._reduce(own, distributed.ReduceOp.MIN).item())

    def _reduce(self, tensor: torch.Tensor, operation: Any) -> torch.Tensor:
        try:
            distributed.all_reduce(tensor, operation, self._group)
        except RuntimeError as error:
            raise _disconnected(error) from None
        return tensor

    def _backend(self, kind: str) -> str:
        devices = self._settings.rank_devices
        if kind != "cuda" or len(set(devices)) == len(devices):
            return BACKENDS[kind]
        if not self.rank:  # NCCL refuses two ranks on one card
            log.warning(
                "ranks share a GPU, so their all-reduces pass through the host. This is for trials only"
            )
        return "gloo"


def require_backend(backend: str) -> None:
    if not distributed.is_available() or not distributed.is_backend_available(backend):
        raise StartupError(
            f"torch {torch.__version__} has no {backend.upper()}, which a node of several ranks needs. "
            "Install a build that has it, or leave --tensor-parallel-size out."
        )


def _disconnected(error: RuntimeError) -> RanksDisconnected:
    return RanksDisconnected(f"the ranks lost each other: {str(error).strip().partition(chr(10))[0]}")
