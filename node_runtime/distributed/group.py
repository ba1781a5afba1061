"""The collectives between a node's ranks."""

from __future__ import annotations

import contextlib
import logging
import os
import socket
from collections.abc import Callable, Hashable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import psutil
import torch
from torch import Tensor, distributed

from kvrelay_common.parallel import RankPlace
from kvrelay_proto.errors import StartupError
from node_runtime.distributed.channels import Rendezvous
from node_runtime.distributed.workers import RanksDisconnected
from node_runtime.models.forward_batch import StepSize
from node_runtime.platforms.base import Device
from node_runtime.scheduler.output import SchedulerOutput
from node_runtime.settings import EngineSettings

log = logging.getLogger(__name__)

BACKENDS = {"cpu": "gloo", "cuda": "nccl", "npu": "hccl"}
# A rank waits this long for a slower one to load. Dead and frozen ranks are detected by their heartbeats.
_JOIN_TIMEOUT = timedelta(hours=2)
# On one host these replace the user's own values, which are meant for jobs across hosts.
_LOOPBACK_ONLY = {
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "=lo",
    "NCCL_IB_DISABLE": "1",
    "NCCL_RAS_ENABLE": "0",
    "HCCL_SOCKET_IFNAME": "=lo",
    "HCCL_IF_IP": "127.0.0.1",
}

# torch 2.13 renamed these two, and warns of the old names.
_ALL_GATHER, _REDUCE_SCATTER = (
    ("all_gather_single", "reduce_scatter_single")
    if hasattr(distributed, "all_gather_single")
    else ("all_gather_into_tensor", "reduce_scatter_tensor")
)


class RankGroup:
    """Ranks must make the same calls in the same order, on the threads that launch their steps.

    Calls that take a tensor only queue work on an accelerator, so a graph can capture them. Numbers are
    exchanged between the hosts over Gloo, which never waits for a device.
    """

    def __init__(self, settings: EngineSettings, rendezvous: Rendezvous) -> None:
        self.rank, self.layout = settings.rank, settings.layout
        self.place = self.layout.place(self.rank)
        self.is_worker = bool(self.rank % self.layout.replica_ranks)
        self.divides_layers = self.layout.tensor > 1
        self.exchanges_tokens = False  # whether the replicas share experts, and so step together
        # While a step is being launched in lockstep: the largest that any replica has.
        self.largest_step: StepSize | None = None
        # A replica's first rank sets it after loading. Until then, every rank builds the same steps itself.
        self.broadcast_plan: Callable[[SchedulerOutput], None] = lambda plan: None
        self._settings = settings
        # The copy is never closed, because torch's store may use it until the store is destroyed.
        if rendezvous.descriptor is not None:
            rendezvous = rendezvous._replace(descriptor=os.dup(rendezvous.descriptor))
        self._rendezvous = rendezvous
        self._groups: dict[tuple[str, tuple[int, ...]], Any] = {}

    def join(self, device: Device, has_experts: bool) -> None:
        """Returns once all ranks have joined, and the collective library has allocated its memory."""
        layout, backend = self.layout, self._backend(device.torch_device.type)
        self.exchanges_tokens |= has_experts and layout.data > 1
        for each in {"gloo", backend}:
            require_backend(each)
        _choose_interface(self._rendezvous.host)
        with _naming_lost_ranks():
            self._store = self._open_store()
            if backend != "gloo":
                distributed.init_process_group(
                    backend, store=self._store, rank=self.rank, world_size=layout.ranks, timeout=_JOIN_TIMEOUT
                )
            self._all_hosts = self._group("gloo", lambda place: ())
            self._replica_hosts = self._group("gloo", lambda place: (place.stage, place.tensor_rank))
            self._tensor_ranks = self._group(backend, lambda place: (place.replica, place.stage))
            self._replicas = self._group(backend, lambda place: (place.stage, place.tensor_rank))
            links = [None, *(self._stage_link(backend, stage) for stage in range(1, layout.pipeline)), None]
            self._previous_stage, self._next_stage = links[self.place.stage : self.place.stage + 2]
        with device.step():  # a communicator connects, and takes its buffers, when it is first used
            self._flag = torch.zeros(1, dtype=torch.int32, device=device.torch_device)
            self.follow_other_ranks()
            if self.exchanges_tokens:
                self.reduce_scatter(self.all_to_all(self.all_gather(self._flag)), self._flag)
            device.fence()()

    # Among a stage's tensor-parallel ranks

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Sums in place."""
        with _naming_lost_ranks():
            distributed.all_reduce(tensor, group=self._tensor_ranks)
        return tensor

    # Between a replica's stages. Each pair has a group of its own, in which a broadcast is a send.
    # Unlike a send, Gloo can do that from a GPU too.

    def receive_from_previous_stage(self, tensor: Tensor) -> None:
        self._pass_on(tensor, self._previous_stage)

    def send_to_next_stage(self, tensor: Tensor) -> None:
        self._pass_on(tensor, self._next_stage)

    def pass_back(self, tensor: Tensor) -> None:
        """Gives every stage the last one's tensor."""
        self._pass_on(tensor, self._next_stage, source=0)
        self._pass_on(tensor, self._previous_stage, source=0)

    def follow_other_ranks(self) -> None:
        """What the replica's first rank queues next runs after all that its workers have queued."""
        self.receive_from_previous_stage(self._flag)
        if self.divides_layers:
            self.all_reduce(self._flag)
        self.send_to_next_stage(self._flag)

    # Among the ranks that have this one's place in each replica

    def all_to_all(
        self, sent: Tensor, sent_rows: list[int] | None = None, received_rows: list[int] | None = None
    ) -> Tensor:
        """Sends each replica a run of the rows, and returns theirs in order. Runs are equal by default."""
        received = sent.new_empty(len(sent) if received_rows is None else sum(received_rows), *sent.shape[1:])
        with _naming_lost_ranks():
            distributed.all_to_all_single(received, sent, received_rows, sent_rows, self._replicas)
        return received

    def all_gather(self, own: Tensor) -> Tensor:
        """Every replica's rows, in order. All must have as many."""
        gathered = own.new_empty(self.layout.data * len(own), *own.shape[1:])
        with _naming_lost_ranks():
            getattr(distributed, _ALL_GATHER)(gathered, own, group=self._replicas)
        return gathered

    def reduce_scatter(self, terms: Tensor, own: Tensor) -> None:
        """Fills `own` with the replicas' sum of this one's equal run of the rows."""
        with _naming_lost_ranks():
            getattr(distributed, _REDUCE_SCATTER)(own, terms, group=self._replicas)

    def most_in_replicas(self, *numbers: int) -> list[int]:
        return _reduced(numbers, distributed.ReduceOp.MAX, self._replica_hosts)

    @contextlib.contextmanager
    def in_lockstep(self, own: StepSize) -> Iterator[StepSize]:
        """Waits until every replica has a step to launch, and gives the largest."""
        self.largest_step = StepSize(*self.most_in_replicas(*own))
        try:
            yield self.largest_step
        finally:
            self.largest_step = None

    # Among all ranks

    def least_in_node(self, *numbers: int) -> list[int]:
        return _reduced(numbers, distributed.ReduceOp.MIN, self._all_hosts)

    def _pass_on(self, tensor: Tensor, link: Any, source: int = 1) -> None:
        """Of a link's two ranks, the earlier stage's is number 1."""
        if link is not None:
            with _naming_lost_ranks():
                distributed.broadcast(tensor, group=link, group_src=source)

    def _open_store(self) -> Any:
        """On one host the ranks meet through an unnamed file, so that it needs no port and leaves no file."""
        rendezvous, ranks = self._rendezvous, self.layout.ranks
        if rendezvous.host:
            return distributed.TCPStore(
                rendezvous.host,
                rendezvous.port,
                is_master=not self.rank,
                timeout=_JOIN_TIMEOUT,
                master_listen_fd=rendezvous.descriptor,  # its own socket would listen on every address
            )
        store = distributed.FileStore(f"/proc/self/fd/{rendezvous.descriptor}", ranks)
        store.set_timeout(_JOIN_TIMEOUT)
        return store

    def _stage_link(self, backend: str, stage: int) -> Any:
        """Joins each rank of `stage` with its counterpart in the stage before."""
        return self._group(
            backend,
            lambda place: (place.replica, place.tensor_rank) if stage - place.stage in (0, 1) else None,
        )

    def _group(self, backend: str, key: Callable[[RankPlace], Hashable]) -> Any:
        """Makes a group of each set of ranks that have one key other than None, and returns this rank's."""
        sets: dict[Hashable, tuple[int, ...]] = {}
        for rank in range(self.layout.ranks):
            if (shared := key(self.layout.place(rank))) is not None:
                sets[shared] = (*sets.get(shared, ()), rank)
        for members in sets.values():
            if (backend, members) in self._groups:
                continue
            if backend != "gloo":  # every rank must make every group, in the same order
                self._groups[backend, members] = distributed.new_group(list(members), _JOIN_TIMEOUT)
            elif self.rank in members:
                store = distributed.PrefixStore(f"gloo {members}", self._store)
                self._groups[backend, members] = _gloo_group(store, members.index(self.rank), len(members))
        return self._groups.get((backend, sets.get(key(self.place), ())))

    def _backend(self, kind: str) -> str:
        if kind != "cuda" or not self._settings.shares_devices:
            return BACKENDS[kind]
        if not self.rank:  # NCCL refuses two ranks on one card
            log.warning(
                "ranks share a GPU, so their collectives pass through the host. This is for trials only"
            )
        return "gloo"


def require_backend(backend: str) -> None:
    if not distributed.is_available() or not distributed.is_backend_available(backend):
        raise StartupError(
            f"torch {torch.__version__} has no {backend.upper()}, which a node of several ranks needs. "
            "Install a build that has it, or leave the parallel sizes out."
        )


def _gloo_group(store: Any, rank: int, size: int) -> Any:
    """torch's public calls make groups only within a default one, of which a process can have just one."""
    group, kind = distributed.ProcessGroup(store, rank, size), distributed.ProcessGroup.BackendType.GLOO
    backend = distributed.ProcessGroupGloo(store, rank, size, _JOIN_TIMEOUT)
    group._set_default_backend(kind)
    for device in ("cpu", "cuda"):
        group._register_backend(torch.device(device), kind, backend)
    return group


def _reduced(numbers: Sequence[int], operation: Any, group: Any) -> list[int]:
    own = torch.tensor(numbers, dtype=torch.int64)
    with _naming_lost_ranks():
        distributed.all_reduce(own, operation, group)
    return own.tolist()


def _choose_interface(first_host: str) -> None:
    """Across hosts, the libraries listen where this one reaches the first, unless the user has chosen."""
    if not first_host:
        os.environ.update(_LOOPBACK_ONLY)
        return
    family, kind, _, _, place = socket.getaddrinfo(first_host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as route:
        route.connect(place)  # this sends nothing
        address = route.getsockname()[0]
    name = next(
        name
        for name, addresses in psutil.net_if_addrs().items()
        if any(each.address.partition("%")[0] == address for each in addresses)
    )
    chosen = {
        "GLOO_SOCKET_IFNAME": name,
        "NCCL_SOCKET_IFNAME": f"={name}",
        "NCCL_RAS_ENABLE": "0",
        "HCCL_SOCKET_IFNAME": f"={name}",
        "HCCL_IF_IP": address,
    }
    for variable, value in chosen.items():
        os.environ.setdefault(variable, value)


@contextlib.contextmanager
def _naming_lost_ranks() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        cause = str(error).strip().partition("\n")[0]
        raise RanksDisconnected(f"the ranks lost each other: {cause}") from None
