"""Replaces keys, teams and limits while serving: the Access service, and the HTTP route that mirrors it."""

from __future__ import annotations

import json
from typing import Any

from fastapi import APIRouter

from coordinator.access import ACCESS, ACCESS_SETTINGS, Access
from coordinator.bad_input import bad_request, quoted
from coordinator.frontend.http.openapi import replies_with
from coordinator.snapshots import Snapshots
from kvrelay_common.message_dicts import to_plain
from kvrelay_common.settings.cluster import ClusterSettings, check_settings
from kvrelay_proto.errors import StartupError
from kvrelay_proto.v1 import access_pb2


class AccessService:
    def __init__(self, access: Access, snapshots: Snapshots) -> None:
        self._access = access
        self._snapshots = snapshots

    async def replace(self, settings: ClusterSettings) -> list[str]:
        """Takes all of the ACCESS_SETTINGS, or raises StartupError. Returns those that have changed.

        When it returns, every front end has them. Live requests run on, even if their keys have gone.
        """
        before = self._access.settings
        values = {name: getattr(settings, name) for name in ACCESS_SETTINGS}
        changed = [name for name, value in values.items() if value != getattr(before, name)]
        self._access.check(after := before.replace(**values))
        await self._snapshots.publish(ACCESS, after)
        return changed

    async def replace_access(self, call: access_pb2.ReplaceAccessRequest) -> access_pb2.ReplaceAccessReply:
        try:
            values = json.loads(call.settings_json)
        except (ValueError, RecursionError):
            values = None
        if not isinstance(values, dict):
            raise bad_request("settings_json must be a JSON object.", "settings_json")
        return await self.replace_some(values)

    async def replace_some(self, values: dict[str, Any]) -> access_pb2.ReplaceAccessReply:
        if unknown := [name for name in values if name not in ACCESS_SETTINGS]:
            known = ", ".join(ACCESS_SETTINGS)
            raise bad_request(f"{quoted(unknown[0])} cannot be replaced here. Give any of {known}.")
        if not isinstance(values.get("tenants"), dict | None):  # a name would be read as a file of this host
            raise bad_request("tenants must be the content of the file, as a JSON object.", "tenants")
        try:
            given = check_settings(ClusterSettings, values)
            settings = self._access.settings.replace(**{name: getattr(given, name) for name in values})
            if settings.guards_inference and not (self._access.operations or settings.admin_key):
                raise StartupError(
                    "the first team or API key closes operations too, and this cluster has no admin key. "
                    "Give admin_key in the same call, or use `kvrelay apply`, which makes one."
                )
            return access_pb2.ReplaceAccessReply(changed=await self.replace(settings))
        except StartupError as error:
            raise bad_request(str(error)) from None


def access_routes(service: AccessService) -> APIRouter:
    router = APIRouter()

    @router.patch("/admin/access", responses=replies_with(access_pb2.ReplaceAccessReply))
    async def replace_access(body: dict[str, Any]) -> dict[str, Any]:
        return to_plain(await service.replace_some(body))

    return router
