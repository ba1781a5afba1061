"""The prompt role's part of the Node service, for every backend."""

from __future__ import annotations

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import common_pb2, node_pb2
from node_runtime.server.node import Node, Role
from prompt_node.policy import PromptPolicy


class PromptService:
    def __init__(self, node: Node) -> None:
        self._node = node
        self._backend = node.backend

    async def run_prompt(self, call: node_pb2.RunPromptRequest) -> node_pb2.RunPromptReply:
        self._node.require_role(common_pb2.ROLE_PROMPT)
        self._backend.prefill(call)
        return node_pb2.RunPromptReply()

    async def find_prompt(self, call: node_pb2.FindPromptRequest) -> node_pb2.LentPrompt:
        engine = self._backend.manual_engine()
        session = engine.manual_sessions.get(call.cluster_id)
        request = session and session.requests.get(call.request_id)
        if not request or not request.lease or request.lease.ended:
            raise RelayError(
                Reason.KV_NOT_FOUND,
                f"cluster {call.cluster_id} holds no KV for request {call.request_id}: "
                "it was never run, or has been pulled or completed.",
            )
        ticket = node_pb2.Ticket(
            owner=request.session.epoch,
            node_epoch=engine.epoch,
            request_id=request.id,
            attempt=request.attempt,
        )
        return node_pb2.LentPrompt(ticket=ticket, prompt=request.lent_prompt)

    # These two are served in either role, because a decode node need not pull a prefix that it has.

    async def preload_prefix(self, prefix: node_pb2.Prefix) -> node_pb2.PreloadPrefixReply:
        return node_pb2.PreloadPrefixReply(pinned_blocks=await self._backend.preload_prefix(prefix))

    async def release_prefix(self, call: node_pb2.ReleasePrefixRequest) -> node_pb2.ReleasePrefixReply:
        self._backend.release_prefix(call.owner, call.prefix_id)
        return node_pb2.ReleasePrefixReply()


PROMPT_ROLE = Role(common_pb2.ROLE_PROMPT, PromptPolicy(), PromptService)
