"""Three processes send their spans to a collector in the test, and write JSON logs."""

import http.server
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from kvrelay_common import tracing
from kvrelay_proto.errors import StartupError
from tests.support.admin_calls import fetch
from tests.support.clusters import TINY_BLOCK_BYTES, ClusterHandle, greedy_request, wait_until
from tests.support.commands import Background
from tests.support.tiny_models import tiny_model

otlp = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2", reason="needs `otel`")
otlp_grpc = pytest.importorskip("opentelemetry.proto.collector.trace.v1.trace_service_pb2_grpc")

OVER_HTTP, OVER_GRPC, UNSAMPLED, CALLER = "a1" * 16, "b2" * 16, "c3" * 16, "d4" * 8


class Collector:
    def __init__(self):
        self.spans = []

    def Export(self, request, context=None):
        for batch in request.resource_spans:
            service = next(
                each.value.string_value for each in batch.resource.attributes if each.key == "service.name"
            )
            self.spans += [
                SimpleNamespace(service=service, trace=span.trace_id.hex(), name=span.name, message=span)
                for scope in batch.scope_spans
                for span in scope.spans
            ]
        return otlp.ExportTraceServiceResponse()


def test_a_request_has_one_trace_and_one_id_in_all_three_processes(monkeypatch):
    collector, server = Collector(), grpc.server(ThreadPoolExecutor(1))
    otlp_grpc.add_TraceServiceServicer_to_server(collector, server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "50")
    with Background(
        *("serve", tiny_model(), "--device", "cpu", "--port", 0, "--grpc-port", 0, "--kv-blocks", 64),
        *("--split", "always", "--otlp-traces-endpoint", f"127.0.0.1:{port}"),
        *("--log-format", "json", "--log-level", "debug"),
    ) as serve:
        cluster = ClusterHandle(*serve.read_until(r"at (http://\S+), and over gRPC at (\S+?:\d+)").groups())
        for name, parent in (
            ("unsampled", f"00-{UNSAMPLED}-{CALLER}-00"),
            ("garbled", "00-<script>"),
            ("by-http", f"00-{OVER_HTTP}-{CALLER}-01"),
        ):
            body = {"prompt": "the xylophone merger", "max_tokens": 4, "ignore_eos": True}
            headers = {"traceparent": parent, "x-request-id": name}
            assert fetch(f"{cluster.url}/v1/completions", body, **headers)[0] == 200
        cluster.inference.GenerateUnary(
            greedy_request([5, 6, 7], 4, request_id="by\ngrpc"),
            metadata=[("traceparent", f"00-{OVER_GRPC}-{CALLER}-01")],
        )
        wait_until(
            lambda: len({(span.trace, span.name) for span in collector.spans}) >= 3 * 10,
            "each trace has every kind of span",
        )
        cluster.channel.close()
        serve.process.send_signal(signal.SIGINT)
        log = serve.log + serve.process.stderr.read()
    server.stop(None)

    traces = {span.trace for span in collector.spans}
    assert len(traces) == 3 and {OVER_HTTP, OVER_GRPC} < traces and UNSAMPLED not in traces
    for trace in (OVER_HTTP, OVER_GRPC):
        spans = [span for span in collector.spans if span.trace == trace]
        names = {span.message.span_id.hex(): span.name for span in spans} | {CALLER: "caller"}
        assert {(span.service, names[span.message.parent_span_id.hex()], span.name) for span in spans} == {
            (tracing.COORDINATOR, "caller", "request"),
            *(
                (tracing.COORDINATOR, "request", each)
                for each in ("prepare", "queue", "prefill", "transfer", "decode")
            ),
            (tracing.PROMPT_NODE, "request", "run prompt"),
            (tracing.PROMPT_NODE, "run prompt", "compute KV"),
            (tracing.DECODE_NODE, "request", "run decoder"),
            (tracing.DECODE_NODE, "run decoder", "pull KV"),
        }
    assert "xylophone" not in log + str(collector.spans)

    records = [json.loads(line) for line in log.splitlines()]
    for request_id, trace in (("by-http", OVER_HTTP), ("by\ngrpc", OVER_GRPC)):
        own = {each["process"]: each for each in records if each.get("request_id") == request_id}
        assert set(own) == {"coordinator", "prompt-0", "decode-0"}
        assert {each["trace_id"] for each in own.values()} == {trace}
        ended = own["coordinator"]
        assert (ended["outcome"], ended["generated_tokens"], ended["level"]) == ("finished", 4, "info")
        assert ended["kv_bytes"] == TINY_BLOCK_BYTES
        assert 0 < ended["prefill_ms"] < ended["ttft_ms"] < ended["duration_ms"]


def test_a_failed_start_is_a_json_record_too(tmp_path):
    with Background(
        "coordinator", tmp_path, "--port", 0, "--grpc-port", 0, "--log-format", "json"
    ) as failing:
        records = [json.loads(line) for line in failing.process.stderr]
        assert failing.process.wait() == 1
    assert records[-1]["level"] == "error" and str(tmp_path) in records[-1]["message"]


def test_an_address_with_a_path_gets_http_and_the_last_spans_on_the_way_out():
    collector = Collector()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            collector.Export(otlp.ExportTraceServiceRequest.FromString(body))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.handle_request, daemon=True).start()
        with tracing.exporting_traces("one", f"http://127.0.0.1:{server.server_port}/v1/traces"):
            tracing.start_span(tracing.COORDINATOR, "request", "").end("not_serving")
        (span,) = wait_until(lambda: collector.spans, "the span arrives")
    assert span.message.status.message == "not_serving"


@pytest.mark.parametrize("endpoint", ["ftp://127.0.0.1", "127.0.0.1:port", "http://", " "])
def test_a_bad_address_stops_the_start(endpoint):
    with pytest.raises(StartupError, match="HOST:4317"), tracing.exporting_traces("", endpoint):
        pass
