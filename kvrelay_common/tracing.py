"""OpenTelemetry spans. Without a collector they cost nothing, and the `otel` extra is not imported."""

from __future__ import annotations

import contextlib
import contextvars
import os
import re
import socket
import threading
import time
import urllib.parse
from collections.abc import Iterator
from typing import Any

from kvrelay_proto import RELEASE
from kvrelay_proto.errors import StartupError

COORDINATOR, PROMPT_NODE, DECODE_NODE = "kvrelay-coordinator", "kvrelay-prompt-node", "kvrelay-decode-node"

# The `traceparent` header or metadata of the call that is being served, unchecked.
caller_traceparent: contextvars.ContextVar[str] = contextvars.ContextVar("caller_traceparent", default="")

_TRACEPARENT = re.compile(r"00-(?!0{32})[0-9a-f]{32}-(?!0{16})[0-9a-f]{16}-[0-9a-f]{2}")
_OTLP_HTTP_PORT = 4318
# A collector that is down must not hold up an exit.
_FLUSH_SECONDS = 2.0

_tracers: dict[str, Any] = {}  # by service, while traces are exported

Attribute = str | int | float | bool


class Span:
    """Times are those of `time.monotonic`. Attributes get the prefix `kvrelay.`."""

    __slots__ = ("_span", "_tracer", "traceparent")

    def __init__(self, traceparent: str = "", tracer: Any = None, span: Any = None) -> None:
        self.traceparent = traceparent  # for its children in other processes
        self._tracer = tracer
        self._span = span

    @property
    def trace_id(self) -> str:
        return self.traceparent[3:35]

    def add_child(
        self, name: str, started_at: float, ended_at: float, error: str = "", **attributes: Attribute
    ) -> None:
        """Records a part of it that is over."""
        if self._span is not None:
            from opentelemetry.trace import set_span_in_context

            child = self._tracer.start_span(
                name, set_span_in_context(self._span), start_time=_nanoseconds(started_at)
            )
            _end(child, ended_at, error, attributes)

    def end(self, error: str = "", **attributes: Attribute) -> None:
        if self._span is not None:
            _end(self._span, time.monotonic(), error, attributes)
            self._span = None


def start_span(service: str, name: str, parent: str) -> Span:
    """A malformed `parent` starts a new trace. A process that exports nothing passes it on as it is."""
    parent = parent if _TRACEPARENT.fullmatch(parent) else ""
    tracer = _tracers.get(service)
    if tracer is None:
        return Span(parent)
    from opentelemetry.trace import SpanKind
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    propagator, carrier = TraceContextTextMapPropagator(), {"traceparent": parent}
    span = tracer.start_span(
        name, propagator.extract(carrier), SpanKind.SERVER, start_time=_nanoseconds(time.monotonic())
    )
    own = span.get_span_context()
    traceparent = f"00-{own.trace_id:032x}-{own.span_id:016x}-{own.trace_flags:02x}" if own.is_valid else ""
    return Span(traceparent, tracer, span if span.is_recording() else None)


def remote_span(service: str, traceparent: str) -> Span:
    """Stands for a span that `start_span` began elsewhere, so that children can be added to it."""
    tracer = _tracers.get(service)
    if tracer is None:
        return Span(traceparent)
    from opentelemetry.trace import get_current_span
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    span = get_current_span(TraceContextTextMapPropagator().extract({"traceparent": traceparent}))
    return Span(traceparent, tracer, span if span.get_span_context().trace_flags.sampled else None)


@contextlib.contextmanager
def exporting_traces(instance: str, endpoint: str | None) -> Iterator[None]:
    """Sends this process's spans to `endpoint`, if there is one, and the last of them on the way out."""
    if not endpoint or _tracers:
        yield
        return
    try:
        from opentelemetry.sdk.resources import Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor

        processor = BatchSpanProcessor(_exporter(endpoint))
    except ImportError:
        raise StartupError(
            "--otlp-traces-endpoint needs the extra `otel`. "
            "Run `pip install '.[otel]'` in kvrelay's folder, on every machine."
        ) from None
    process: dict[str, Attribute] = {
        "service.instance.id": instance or f"{socket.gethostname()}:{os.getpid()}",
        "service.version": RELEASE,
        "host.name": socket.gethostname(),
        "process.pid": os.getpid(),
    }
    # A node can change its role, so the service is chosen span by span.
    for service in (COORDINATOR, PROMPT_NODE, DECODE_NODE):
        resource = Resource.create({"service.name": service, **process})
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        provider.add_span_processor(processor)
        _tracers[service] = provider.get_tracer("kvrelay", RELEASE)
    try:
        yield
    finally:
        _tracers.clear()
        flushing = threading.Thread(target=processor.shutdown, name="kvrelay-traces", daemon=True)
        flushing.start()
        flushing.join(_FLUSH_SECONDS)


def _exporter(endpoint: str) -> Any:
    url = _collector_url(endpoint)
    protocol = (
        os.environ.get("OTEL_EXPORTER_OTLP_TRACES_PROTOCOL")
        or os.environ.get("OTEL_EXPORTER_OTLP_PROTOCOL")
        or ("http/protobuf" if url.path or url.port == _OTLP_HTTP_PORT else "grpc")
    )
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter(url.netloc, insecure=url.scheme == "http")
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter(url._replace(path=url.path or "/v1/traces").geturl())
    raise StartupError(
        f"the OTLP protocol is {protocol!r}. Set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL to grpc or http/protobuf."
    )


def _collector_url(endpoint: str) -> urllib.parse.SplitResult:
    schemes = {"http": "http", "https": "https", "grpc": "http", "grpcs": "https"}
    with contextlib.suppress(ValueError):
        url = urllib.parse.urlsplit(endpoint.strip() if "://" in endpoint else f"http://{endpoint.strip()}")
        if url.scheme in schemes and url.hostname and url.port != 0:
            return url._replace(scheme=schemes[url.scheme], path=url.path.rstrip("/"))
    # Not quoted, since a URL may hold a password.
    raise StartupError(
        "--otlp-traces-endpoint is not a collector's address. "
        "Give HOST:4317 for gRPC, or http://HOST:4318/v1/traces for HTTP."
    )


def _end(span: Any, ended_at: float, error: str, attributes: dict[str, Attribute]) -> None:
    span.set_attributes({f"kvrelay.{name}": value for name, value in attributes.items() if value != ""})
    if error:
        from opentelemetry.trace import StatusCode

        span.set_status(StatusCode.ERROR, error)
    span.end(_nanoseconds(ended_at))


def _nanoseconds(moment: float) -> int:
    return time.time_ns() - int((time.monotonic() - moment) * 1e9)
