"""The HTTP routes behind `kvrelay apply`. The launcher makes the change, since it outlives coordinators."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Request
from pydantic import BaseModel, ConfigDict, Field

from coordinator.access import Access
from coordinator.cluster.scaling import Scaler
from kvrelay_proto.errors import Reason, RelayError


class ApplyBody(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, hide_input_in_errors=True)

    settings: Annotated[
        dict[str, Any],
        Field(description="A cluster file's keys. Templates, teams and generation configs come as content."),
    ]
    dry_run: bool = False
    allow_pause: Annotated[bool, Field(description="With no device to spare, requests may wait.")] = False
    base: Annotated[
        int | None, Field(description="From a dry run. It is refused after any other change.")
    ] = None


class SettingDifference(BaseModel):
    setting: str
    change: Annotated[str, Field(description="It never holds a secret.")]
    effect: str


class ChangeProgress(BaseModel):
    revision: int
    state: Literal["running", "undoing", "applied", "failed"]
    steps: list[str]
    error: str


class ApplyReply(BaseModel):
    base: int
    differences: list[SettingDifference]
    notes: list[str]
    change: Annotated[ChangeProgress | None, Field(description="Unset if nothing has begun.")] = None


def changes_routes(access: Access, scaler: Scaler) -> APIRouter:
    async def admit(request: Request) -> None:
        """Settings name files to read and write, so other users of the machine may not change them."""
        if not access.operations and access.peers.auth:
            access.peers.auth.admit(request.headers.get("authorization", "").encode("latin-1"))

    async def ask(action: str, *arguments: object) -> dict[str, Any]:
        if not scaler.changes:
            raise RelayError(
                Reason.CANNOT_SCALE,
                "only a cluster that `kvrelay serve` runs can be changed so. Restart this coordinator and "
                "its nodes one at a time, with the new settings.",
            )
        return await scaler.changes.change(action, *arguments)

    router = APIRouter()

    @router.post("/admin/apply", response_model=ApplyReply, dependencies=[Depends(admit)])
    async def apply(body: ApplyBody) -> dict[str, Any]:
        """Begins to bring the deployment to these settings, and returns the difference."""
        scaler.refuse_if_busy()
        return await ask("apply", body.settings, body.dry_run, body.allow_pause, body.base)

    @router.get("/admin/apply", response_model=ChangeProgress)
    async def get_change() -> dict[str, Any]:
        """Gives the latest change."""
        return await ask("progress")

    @router.delete("/admin/apply", response_model=ChangeProgress, dependencies=[Depends(admit)])
    async def cancel_change() -> dict[str, Any]:
        """Has the change that is being made go back."""
        return await ask("cancel")

    @router.post("/admin/coordinators/replace", response_model=ChangeProgress)
    async def replace_coordinators() -> dict[str, Any]:
        """Begins to replace every coordinator with a new process."""
        scaler.refuse_if_busy()
        return await ask("rollout")

    return router
