"""Operating the cluster: the Admin service, and the HTTP routes that mirror it."""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections import Counter
from typing import Annotated, Any

from fastapi import APIRouter, Path
from fastapi.responses import JSONResponse
from pydantic import BaseModel, ConfigDict, Field

from coordinator import limits
from coordinator.autoscaler.autoscaler import Autoscaler
from coordinator.bad_input import bad_request, quoted
from coordinator.cluster.prefixes import PrefixCatalog
from coordinator.cluster.registry import NodeRegistry, describe_departed, describe_with_load
from coordinator.cluster.scaling import Scaler
from coordinator.frontend.http.openapi import replies_with
from coordinator.frontend.request_processor import RequestProcessor
from coordinator.observability.monitor import Monitor
from coordinator.observability.team_usage import describe_teams
from coordinator.team_limits import TeamLimits
from coordinator.teams import team_salt
from kvrelay_common.auth import DEFAULT_TEAM
from kvrelay_common.message_dicts import to_plain
from kvrelay_proto import RELEASE
from kvrelay_proto.v1 import admin_pb2, node_pb2

# A node that is slower than this is described by its last heartbeat.
_FRESH_LOAD_SECONDS = 0.5


class AdminService:
    def __init__(
        self,
        registry: NodeRegistry,
        prefixes: PrefixCatalog,
        scaler: Scaler,
        processor: RequestProcessor,
        monitor: Monitor,
        team_limits: TeamLimits,
        split: str,
        grpc_address: str,
        autoscaler: Autoscaler | None = None,
    ) -> None:
        self.registry = registry
        self.grpc_address = grpc_address
        self._prefixes = prefixes
        self._scaler = scaler
        self._processor = processor
        self._monitor = monitor
        self._limits = team_limits
        self._split = split
        self._autoscaler = autoscaler

    async def get_status(self, request: admin_pb2.GetStatusRequest) -> admin_pb2.ClusterStatus:
        refreshes = (each.refresh_load(_FRESH_LOAD_SECONDS) for each in self.registry.clients.values())
        wanted, _ = await asyncio.gather(
            self._scaler.last_known(_FRESH_LOAD_SECONDS), asyncio.gather(*refreshes)
        )
        nodes, managed = self.registry.statuses(), {node.id for node in wanted}
        for node in nodes:
            node.managed = node.id in managed
        counts = Counter(node.role for node in wanted if not node.failed)
        status = admin_pb2.ClusterStatus(
            model=self._processor.model_name,
            serving=self.registry.serving,
            split=self._split,
            requests=self.registry.live_requests,
            nodes=nodes,
            grpc_address=self.grpc_address,
            scalable=self._scaler.has_launcher,
            changeable=self._scaler.changes is not None,
            pid=os.getpid(),
            wanted_prompt_nodes=counts["prompt"],
            wanted_decode_nodes=counts["decode"],
            version=RELEASE,
            teams=describe_teams(self._limits, self._monitor.timelines.usage),
            autoscaler=self._autoscaler.status() if self._autoscaler else None,
        )
        status.MergeFrom(self._monitor.status())
        return status

    async def drain_node(self, request: admin_pb2.DrainNodeRequest) -> admin_pb2.NodeStatus:
        client = self.registry.client(request.node_id)
        async with self._by_hand("drain"):
            await self._scaler.drain(client)
        return describe_departed(client)

    async def scale(self, request: admin_pb2.ScaleRequest) -> admin_pb2.ClusterStatus:
        async with self._by_hand("scale"):
            await self._scaler.scale({field.name: count for field, count in request.ListFields()})
        return await self.get_status(admin_pb2.GetStatusRequest())

    async def set_node_role(self, request: admin_pb2.SetNodeRoleRequest) -> admin_pb2.NodeStatus:
        async with self._by_hand("role"):
            client = await self._scaler.set_role(request.node_id, request.role.strip().lower())
        status = describe_with_load(client)
        status.note = await self._scaler.note_on_layout(client)
        return status

    async def replace_node(self, request: admin_pb2.ReplaceNodeRequest) -> admin_pb2.NodeStatus:
        async with self._by_hand("rollout"):
            return describe_with_load(await self._scaler.replace(request.node_id))

    async def preload_prefix(self, request: admin_pb2.PreloadPrefixRequest) -> admin_pb2.PrefixInfo:
        self._scaler.refuse_if_applying()
        team = request.team or DEFAULT_TEAM
        if team not in (names := list(self._limits.teams.by_name) or [DEFAULT_TEAM]):
            raise bad_request(
                f"a prefix belongs to one team, and there is none called {quoted(team)}. "
                f"Give --team one of: {', '.join(names[:16])}.",
                "team",
            )
        salt = team_salt(team, request.cache_salt)
        token_ids = await self._processor.prompt_ids(request.text, request.token_ids, salt)
        prefix_id = request.prefix_id if request.HasField("prefix_id") else None
        return await self._prefixes.preload(prefix_id, token_ids, salt)

    async def release_prefix(self, request: node_pb2.ReleasePrefixRequest) -> node_pb2.ReleasePrefixReply:
        self._scaler.refuse_if_applying()
        await self._prefixes.release(request.prefix_id)
        return node_pb2.ReleasePrefixReply()

    async def list_prefixes(self, request: admin_pb2.ListPrefixesRequest) -> admin_pb2.ListPrefixesReply:
        return admin_pb2.ListPrefixesReply(prefixes=self._prefixes.describe_all())

    def _by_hand(self, command: str) -> contextlib.AbstractAsyncContextManager[None]:
        self._scaler.refuse_if_applying()
        return self._autoscaler.paused_for(command) if self._autoscaler else contextlib.nullcontext()


class PreloadBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    prefix_id: Annotated[int, Field(ge=0, lt=2**64)] | None = None
    # A length makes pydantic refuse lone surrogates, which protobuf cannot carry.
    text: Annotated[str, Field(max_length=limits.MAX_BODY_BYTES)] = ""
    token_ids: list[Annotated[int, Field(ge=0, lt=2**32)]] = []
    cache_salt: Annotated[str, Field(max_length=limits.MAX_CACHE_SALT_CHARS)] = ""
    team: Annotated[str, Field(max_length=64)] = ""


class ScaleBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    prompt: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    decode: Annotated[int, Field(ge=0, lt=2**32)] | None = None


class RoleBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)

    role: Annotated[str, Field(max_length=64)]


class Health(BaseModel):
    serving: bool
    grpc_port: int


def admin_routes(admin: AdminService) -> APIRouter:
    router = APIRouter()

    @router.get("/health", response_model=Health, responses={503: {"model": Health}})
    async def health() -> JSONResponse:
        serving = admin.registry.serving
        # The port lets a gRPC client start from the HTTP address.
        body = {"serving": serving, "grpc_port": int(admin.grpc_address.rpartition(":")[2])}
        return JSONResponse(body, 200 if serving else 503)

    @router.get("/admin/status", responses=replies_with(admin_pb2.ClusterStatus))
    async def status() -> dict[str, Any]:
        return to_plain(await admin.get_status(admin_pb2.GetStatusRequest()))

    @router.post("/admin/nodes/{node_id:path}/drain", responses=replies_with(admin_pb2.NodeStatus))
    async def drain_node(node_id: str) -> dict[str, Any]:
        return to_plain(await admin.drain_node(admin_pb2.DrainNodeRequest(node_id=node_id)))

    @router.post("/admin/nodes/{node_id:path}/role", responses=replies_with(admin_pb2.NodeStatus))
    async def set_node_role(node_id: str, body: RoleBody) -> dict[str, Any]:
        return to_plain(
            await admin.set_node_role(admin_pb2.SetNodeRoleRequest(node_id=node_id, role=body.role))
        )

    @router.post("/admin/nodes/{node_id:path}/replace", responses=replies_with(admin_pb2.NodeStatus))
    async def replace_node(node_id: str) -> dict[str, Any]:
        return to_plain(await admin.replace_node(admin_pb2.ReplaceNodeRequest(node_id=node_id)))

    @router.post("/admin/scale", responses=replies_with(admin_pb2.ClusterStatus))
    async def scale(body: ScaleBody) -> dict[str, Any]:
        return to_plain(await admin.scale(admin_pb2.ScaleRequest(**body.model_dump())))

    @router.get("/admin/prefixes", responses=replies_with(admin_pb2.ListPrefixesReply))
    async def list_prefixes() -> dict[str, Any]:
        return to_plain(await admin.list_prefixes(admin_pb2.ListPrefixesRequest()))

    @router.post("/admin/prefixes", responses=replies_with(admin_pb2.PrefixInfo))
    async def preload_prefix(body: PreloadBody) -> dict[str, Any]:
        return to_plain(await admin.preload_prefix(admin_pb2.PreloadPrefixRequest(**body.model_dump())))

    @router.delete("/admin/prefixes/{prefix_id}", responses=replies_with(node_pb2.ReleasePrefixReply))
    async def release_prefix(prefix_id: Annotated[int, Path(ge=0, lt=2**64)]) -> dict[str, Any]:
        return to_plain(await admin.release_prefix(node_pb2.ReleasePrefixRequest(prefix_id=prefix_id)))

    return router
