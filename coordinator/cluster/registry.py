"""The cluster's nodes: those that have joined, those that are starting, and those lately lost."""

from __future__ import annotations

import asyncio
import itertools
import time
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from coordinator.bad_input import quoted
from coordinator.cluster.node_client import NodeClient
from kvrelay_common.parallel import ParallelLayout, node_id_of, replica_id
from kvrelay_proto import PROTOCOL_VERSION, layout
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import admin_pb2, common_pb2, node_pb2

ROLE_NAMES = {common_pb2.ROLE_PROMPT: "prompt", common_pb2.ROLE_DECODE: "decode"}
_DEAD_LISTED_SECONDS = 600
# How long a first decode node may take to join before prompt nodes serve without it.
FIRST_DECODE_NODE_SECONDS = 5.0
# Longer than a live node takes to notice that its coordinator is back.
REJOIN_SECONDS = 2.0
_LOAD_FIELDS = set(admin_pb2.NodeStatus.DESCRIPTOR.fields_by_name) - {"role", "waiting"}


@dataclass(frozen=True, slots=True)
class Fingerprints:
    """The fingerprints of the coordinator's own copy of the model."""

    config: str
    tokenizer: str


class Footprint(NamedTuple):
    """What a launcher must allow for when it places another node beside this one."""

    cluster_id: int
    held_bytes: int
    weights_and_pool_bytes: int


class NodeRegistry:
    def __init__(self, fingerprints: Fingerprints, itl_slo_ms: float = 0.0) -> None:
        self.clients: dict[str, NodeClient] = {}
        # Set by the launcher or the first node. It outlives the nodes, so the model never changes.
        self.weights_digest = ""
        self.on_weights_digest: Callable[[str], object] = lambda digest: None
        # It holds while there is a node or a live request.
        self.layout: node_pb2.KvLayout | None = None
        self.backend = ""  # in force with the layout
        self.unsupported: tuple[str, ...] = ()  # by that backend
        self.live_requests = 0
        self.closing = False
        self.last_token_limit = 0  # of the decode node that came or left last
        self._rejoin_seconds_left = 0.0
        self._prompt_nodes_may_decode = False
        self._seconds_without_decode_node = 0.0
        self._fingerprints = fingerprints
        self._itl_slo_ms = itl_slo_ms
        self._absent: dict[str, admin_pb2.NodeStatus] = {}
        self._died_at: dict[str, float] = {}
        self._dead_epochs: deque[int] = deque(maxlen=4096)  # epochs
        self._ready: dict[common_pb2.Role, list[NodeClient]] = {}  # kept until the next change
        self._changed: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    def ready(self, role: common_pb2.Role) -> Sequence[NodeClient]:
        """It is the same object until the pool changes."""
        if role not in self._ready:
            self._ready[role] = [each for each in self.clients.values() if each.ready and each.role == role]
        return self._ready[role]

    def client(self, node_id: str) -> NodeClient:
        if node_id not in self.clients:
            if absent := self._absent.get(node_id):
                state = "has failed" if absent.state == "failed" else f"is {absent.state}"
                message = f"{quoted(node_id)} {state}. Choose a ready node, or use `kvrelay scale`."
                raise RelayError(Reason.UNKNOWN_NODE, message)
            raise RelayError(
                Reason.UNKNOWN_NODE,
                f"no live node is called {quoted(node_id)}. `kvrelay status` lists the nodes.",
            )
        return self.clients[node_id]

    def replicas_of(self, client: NodeClient) -> list[NodeClient]:
        """Those of its node's data-parallel replicas that have joined, itself included, in order."""
        others = [each for each in self._same_node(client.info) if each is not client]
        return sorted([client, *others], key=lambda each: each.replica)

    def live_nodes(self) -> dict[str, bool]:
        """The ids of the nodes that are known to run, and whether each is ready.

        A node's first replica speaks for it, since the others outlive its freezing. But it may be the first
        to have drained.
        """
        speakers = (each for each in self.clients.values() if not each.replica or each.draining.is_set())
        return {each.node_id: each.ready for each in speakers}

    def footprints(self) -> dict[str, Footprint]:
        return {
            name: Footprint(
                each.info.cluster_id,
                each.load.memory.held,
                each.load.memory.weights + each.load.memory.kv_pool,
            )
            for name, each in self.clients.items()
        }

    def decoders(self) -> Sequence[NodeClient]:
        """The ready decode nodes. While there is none, the prompt nodes take over."""
        decode_nodes = self.ready(common_pb2.ROLE_DECODE)
        if decode_nodes or not self._prompt_nodes_may_decode:
            return decode_nodes
        return self.ready(common_pb2.ROLE_PROMPT)

    @property
    def can_decode(self) -> bool:
        return bool(self.decoders())

    @property
    def serving(self) -> bool:
        """Whether a new request can be served now."""
        return self.can_decode and not self.closing

    async def changed(self, timeout: float | None = None) -> None:
        """Waits until a node becomes ready, changes its role, drains or leaves, or the time has passed."""
        await asyncio.wait([self._changed], timeout=timeout)

    def close(self) -> None:
        self.closing = True
        self._announce()

    def expect_rejoins(self) -> None:
        """Lets live nodes rejoin before new ones, so that a restart cannot change the weights."""
        self._rejoin_seconds_left = REJOIN_SECONDS

    def expect(self, node_id: str, role: str, host: str, pid: int, reason: str = "") -> None:
        """Lists a node that a launcher has started and that has yet to join."""
        self._list_absent(
            admin_pb2.NodeStatus(id=node_id, role=role, state="starting", reason=reason, host=host, pid=pid)
        )

    def note_exit(self, node_id: str, reason: str, state: str = "dead") -> None:
        """Records the launcher's reason for an exit, which says more than a broken connection does."""
        if client := self.clients.get(node_id):
            self.remove(client, reason)
        if status := self._absent.get(node_id):
            status.state, status.reason = state, reason
            self._list_absent(status)

    def unlist(self, node_id: str) -> None:
        """Removes a node from the status after it has left as it was asked to."""
        for name, status in list(self._absent.items()):
            if node_id_of(name, status.replica) == node_id:
                del self._absent[name]
                self._died_at.pop(name, None)

    def declare_dead(self, client: NodeClient, reason: str) -> None:
        """Declares a node dead. If it lives after all, it must come back under a new epoch."""
        self._dead_epochs.append(client.info.epoch)
        self.remove(client, reason)

    def add(self, info: node_pb2.NodeInfo, owner: int) -> NodeClient:
        """Raises if the node cannot work with the others."""
        if info.epoch in self._dead_epochs:
            raise RelayError(Reason.STALE_EPOCH, "it was declared dead, and must take a new epoch.")
        if self._rejoin_seconds_left > 0 and not (self.weights_digest or info.has_served):
            raise RelayError(Reason.NOT_SERVING, "the nodes that served before a restart may rejoin first.")
        if not self.clients and not self.live_requests:
            self.layout = None
        digest = info.layout.model_fingerprint
        difference = self._mismatch(info)
        # The configurations agree, so only a drafter can make the number of caches differ.
        if not difference and self.layout and self.layout.layers != info.layout.layers:
            raise RelayError(
                Reason.INCOMPATIBLE,
                "it has another drafter than the cluster's nodes. Whether an MTP head is used by default "
                "depends on the device and the layout. Give every node the same --speculative-config, "
                'such as \'{"method": "ngram"}\'.',
            )
        if not difference and self.weights_digest not in ("", digest):
            raise RelayError(
                Reason.INCOMPATIBLE,
                f"it has other weights than this cluster serves (model_fingerprint is {digest}, "
                f"not {self.weights_digest}). Put the cluster's weights back, or serve the new ones "
                "with `kvrelay apply`.",
            )
        if self.layout and not difference:
            difference = layout.mismatch(self.layout, info.layout)
        if difference:
            raise RelayError(
                Reason.INCOMPATIBLE,
                f"its {difference}. Start it with the same model and flags as the rest of the cluster.",
            )
        if not info.id:
            joined = self._same_node(info)
            node_id = joined[0].node_id if joined else self._free_id(ROLE_NAMES[info.role])
            info.id = replica_id(node_id, info.parallel.replica)
        for other in list(self.clients.values()):
            if other.info.epoch == info.epoch or (other.info.host, other.info.port) == (info.host, info.port):
                self.remove(other, "it joined again")
            elif other.id == info.id:
                raise RelayError(Reason.DUPLICATE_NODE, f"{info.id} is taken. Change --node-id.")
            elif _same_cluster_id(info, other.info):
                raise RelayError(
                    Reason.DUPLICATE_NODE,
                    f"{other.id} has cluster_id {info.cluster_id}. Change --cluster-id.",
                )
        if not self.layout:
            self.layout, self.backend = info.layout, info.backend
            self.unsupported = tuple(info.unsupported)
        if not self.weights_digest:
            self.weights_digest = digest
            self.on_weights_digest(digest)
        self._absent.pop(info.id, None)
        client = self.clients[info.id] = NodeClient(info, owner, self._itl_slo_ms)
        client.on_ready_change = self._ready.clear
        return client

    def update(self, client: NodeClient) -> None:
        """Call when a node has its links and prefixes, and when it changes its role or starts to drain."""
        self._set_can_serve(client, not (client.lost.is_set() or client.draining.is_set()))
        self._prompt_nodes_may_decode |= client.role == common_pb2.ROLE_DECODE
        self._note_limit(client)
        self._announce()

    def suspend(self, client: NodeClient) -> None:
        self._set_can_serve(client, False)
        self._announce()

    def remove(self, client: NodeClient, reason: str) -> None:
        client.lose(reason)
        if self.clients.get(client.id) is client:
            del self.clients[client.id]
            self._note_limit(client)
            self._list_absent(describe_departed(client))
            self._announce()
            if not client.drained:  # the others cannot step without it
                for other in self._same_node(client.info):
                    self.remove(other, f"its replica {client.id} was lost")

    def statuses(self) -> list[admin_pb2.NodeStatus]:
        statuses = [*self._absent.values(), *map(describe_with_load, self.clients.values())]
        return sorted(statuses, key=lambda node: (node.role != "prompt", len(node.id), node.id))

    def tick(self, elapsed: float) -> None:
        self._rejoin_seconds_left -= elapsed
        self._forget_the_long_dead()
        if not self._prompt_nodes_may_decode and self.ready(common_pb2.ROLE_PROMPT):
            if not any(each.role == "decode" and each.state == "starting" for each in self.statuses()):
                self._seconds_without_decode_node += elapsed
            if self._seconds_without_decode_node > FIRST_DECODE_NODE_SECONDS:
                self._prompt_nodes_may_decode = True
                self._announce()

    def _same_node(self, info: node_pb2.NodeInfo) -> list[NodeClient]:
        if info.parallel.data <= 1:
            return []
        return [
            each for each in self.clients.values() if each.info.parallel.node_key == info.parallel.node_key
        ]

    def _set_can_serve(self, client: NodeClient, can_serve: bool) -> None:
        client.can_serve, replicas = can_serve, self.replicas_of(client)
        ready = sum(each.can_serve and not each.lost.is_set() for each in replicas) == client.layout.data
        for each in replicas:
            each.ready = ready

    def _forget_the_long_dead(self) -> None:
        for node_id, died_at in list(self._died_at.items()):
            if time.monotonic() - died_at > _DEAD_LISTED_SECONDS:
                del self._died_at[node_id]
                self._absent.pop(node_id, None)

    def _note_limit(self, client: NodeClient) -> None:
        if client.info.role == common_pb2.ROLE_DECODE and client.attached.is_set():
            self.last_token_limit = client.view.token_limit

    def _list_absent(self, status: admin_pb2.NodeStatus) -> None:
        status.blocks.SetInParent()
        self._absent[status.id] = status
        self._died_at.pop(status.id, None)
        if status.state == "dead":
            self._died_at[status.id] = time.monotonic()

    def _announce(self) -> None:
        self._ready.clear()
        self._changed.set_result(None)
        self._changed = asyncio.get_running_loop().create_future()

    def _mismatch(self, info: node_pb2.NodeInfo) -> str | None:
        if info.role not in ROLE_NAMES:
            return f"role is {info.role}, not prompt or decode"
        for name, ours, theirs in (
            ("protocol_version", PROTOCOL_VERSION, info.protocol_version),
            ("model config (config_fingerprint)", self._fingerprints.config, info.config_fingerprint),
            ("tokenizer (tokenizer_fingerprint)", self._fingerprints.tokenizer, info.tokenizer_fingerprint),
        ):
            if ours != theirs:
                return f"{name} is {theirs}, not {ours}"
        if self.layout and info.backend != self.backend:
            return f"backend is {info.backend}, not {self.backend}"
        return None

    def _free_id(self, role: str) -> str:
        taken = {
            *(each.node_id for each in self.clients.values()),
            *(each.id for each in self._absent.values() if each.state != "dead"),
        }
        return next(name for index in itertools.count() if (name := f"{role}-{index}") not in taken)


def _same_cluster_id(one: node_pb2.NodeInfo, other: node_pb2.NodeInfo) -> bool:
    return one.HasField("cluster_id") and other.HasField("cluster_id") and one.cluster_id == other.cluster_id


def _describe(client: NodeClient) -> admin_pb2.NodeStatus:
    info = client.info
    return admin_pb2.NodeStatus(
        id=client.id,
        role=ROLE_NAMES[info.role],
        state="draining" if client.draining.is_set() else "ready" if client.ready else "starting",
        host=info.host,
        port=info.port,
        pid=info.pid,
        cluster_id=info.cluster_id if info.HasField("cluster_id") else None,
        device=info.device,
        ranks=info.ranks,
        layout="" if client.layout == ParallelLayout() else str(client.layout),
        replica=client.replica,
        hardware=info.hardware,
        version=info.version,
        backend=info.backend,
        unsupported=info.unsupported,
    )


def describe_departed(client: NodeClient) -> admin_pb2.NodeStatus:
    status = _describe(client)
    status.state, status.reason = "dead", client.loss_reason
    return status


def describe_with_load(client: NodeClient) -> admin_pb2.NodeStatus:
    status = _describe(client)
    # Links from before a change of role stay open, and are not shown.
    links = {
        source.id: transport
        for source, transport in client.links.items()
        if client.role == common_pb2.ROLE_DECODE and (source.role != client.role or source.draining.is_set())
    }
    load = {field.name: value for field, value in client.load.ListFields() if field.name in _LOAD_FIELDS}
    status.MergeFrom(admin_pb2.NodeStatus(links=links, waiting=client.waiting, **load))
    for source, meter in client.measured_links():
        speed = status.link_speeds[source.id]
        speed.bytes_per_second = meter.cost.bytes_per_second
        speed.latency_seconds = meter.cost.latency_seconds
        speed.pulls = meter.pulls
    status.blocks.SetInParent()
    return status
