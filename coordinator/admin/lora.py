"""Loading and unloading LoRA adapters: the Lora service, vLLM's two routes for it, and a listing."""

from __future__ import annotations

from typing import Annotated, Any

from fastapi import APIRouter
from fastapi.responses import PlainTextResponse
from pydantic import BaseModel, ConfigDict, Field

from coordinator.cluster.adapters import AdapterCatalog
from coordinator.cluster.scaling import Scaler
from coordinator.frontend.http.openapi import replies_with
from kvrelay_common.client_access import LOAD_LORA_PATH, UNLOAD_LORA_PATH
from kvrelay_common.message_dicts import to_plain
from kvrelay_proto.v1 import lora_pb2

# A length makes pydantic refuse lone surrogates, which protobuf cannot carry.
_Text = Annotated[str, Field(min_length=1, max_length=4096)]


class LoraService:
    def __init__(self, catalog: AdapterCatalog, scaler: Scaler) -> None:
        self._catalog = catalog
        self._scaler = scaler

    async def load_adapter(self, request: lora_pb2.LoadAdapterRequest) -> lora_pb2.Adapter:
        self._scaler.refuse_if_applying()
        return await self._catalog.load(request.lora_name, request.lora_path, request.load_inplace)

    async def unload_adapter(self, request: lora_pb2.UnloadAdapterRequest) -> lora_pb2.Adapter:
        self._scaler.refuse_if_applying()
        return await self._catalog.unload(request.lora_name)

    async def list_adapters(self, request: lora_pb2.ListAdaptersRequest) -> lora_pb2.ListAdaptersReply:
        return lora_pb2.ListAdaptersReply(adapters=self._catalog.statuses())


class LoadLoraBody(BaseModel):
    # As in vLLM, further keys are ignored. Its clients send some, such as lora_int_id.
    model_config = ConfigDict(strict=True)

    lora_name: _Text
    lora_path: _Text
    load_inplace: bool = False


class UnloadLoraBody(BaseModel):
    model_config = ConfigDict(strict=True)

    lora_name: _Text


def lora_routes(lora: LoraService) -> APIRouter:
    router = APIRouter()

    @router.post(LOAD_LORA_PATH, response_class=PlainTextResponse)
    async def load_lora_adapter(body: LoadLoraBody) -> str:
        """Serves a PEFT adapter under a name. It needs the admin key."""
        await lora.load_adapter(lora_pb2.LoadAdapterRequest(**body.model_dump()))
        return f"Success: LoRA adapter '{body.lora_name}' added successfully."

    @router.post(UNLOAD_LORA_PATH, response_class=PlainTextResponse)
    async def unload_lora_adapter(body: UnloadLoraBody) -> str:
        """Stops serving a name. It needs the admin key."""
        await lora.unload_adapter(lora_pb2.UnloadAdapterRequest(lora_name=body.lora_name))
        return f"Success: LoRA adapter '{body.lora_name}' removed successfully."

    @router.get("/admin/adapters", responses=replies_with(lora_pb2.ListAdaptersReply))
    async def list_adapters() -> dict[str, Any]:
        return to_plain(await lora.list_adapters(lora_pb2.ListAdaptersRequest()))

    @router.post("/admin/adapters", responses=replies_with(lora_pb2.Adapter))
    async def load_adapter(body: LoadLoraBody) -> dict[str, Any]:
        return to_plain(await lora.load_adapter(lora_pb2.LoadAdapterRequest(**body.model_dump())))

    @router.delete("/admin/adapters/{name:path}", responses=replies_with(lora_pb2.Adapter))
    async def unload_adapter(name: str) -> dict[str, Any]:
        return to_plain(await lora.unload_adapter(lora_pb2.UnloadAdapterRequest(lora_name=name)))

    return router
