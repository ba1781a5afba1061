"""One request's spans and log lines on a node, under the id that its client knows."""

from __future__ import annotations

import logging
import time

from kvrelay_common.tracing import DECODE_NODE, PROMPT_NODE, Span, start_span
from kvrelay_proto.errors import RelayError
from kvrelay_proto.v1 import node_pb2
from node_runtime.scheduler.sequence import Prefill

log = logging.getLogger(__name__)


class RequestTrace:
    __slots__ = ("_attempt", "_span", "label", "opened_at")

    def __init__(self, ticket: node_pb2.Ticket) -> None:
        self.label = ticket.label or str(ticket.request_id)
        self.opened_at = time.monotonic()
        self._attempt = ticket.attempt
        self._span = Span(ticket.traceparent)

    def begin(self, is_prompt: bool) -> None:
        """Starts the node's span, if the request is traced."""
        if parent := self._span.traceparent:
            service, name = (PROMPT_NODE, "run prompt") if is_prompt else (DECODE_NODE, "run decoder")
            self._span = start_span(service, name, parent)

    def note_prefill(self, prefill: Prefill) -> None:
        began = prefill.started_at or self.opened_at
        self._span.add_child(
            "compute KV",
            began,
            began + prefill.seconds,
            cached_tokens=prefill.cached_tokens,
            computed_tokens=prefill.computed_tokens,
        )

    def note_pull(self, began: float, pulled: node_pb2.PullKvReply) -> None:
        self._span.add_child(
            "pull KV",
            began,
            time.monotonic(),
            kv_bytes=pulled.kv_bytes,
            transport=pulled.transport,
            transfer_ms=pulled.transfer_ms,
        )

    def note_failed_pull(self, began: float, error: RelayError) -> None:
        self._span.add_child("pull KV", began, time.monotonic(), error.reason.name.lower())
        self._log(logging.INFO, "could not pull the KV of request %r: %s", error)

    def end(self, failure: RelayError | None) -> None:
        error = failure.reason.name.lower() if failure else ""
        self._span.end(error, request_id=self.label, attempt=self._attempt)
        if failure:
            self._log(logging.INFO, "gave up request %r: %s", failure)
        else:
            self._log(logging.DEBUG, "request %r left after %.3f s", time.monotonic() - self.opened_at)

    def _log(self, level: int, message: str, detail: object) -> None:
        fields = {"request_id": self.label, "trace_id": self._span.trace_id, "attempt": self._attempt}
        log.log(level, message, self.label, detail, extra=fields)
