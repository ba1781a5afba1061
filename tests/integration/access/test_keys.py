"""Who may call a coordinator, over HTTP and gRPC."""

import asyncio
import http.client
import json

import pytest
from google.protobuf import message_factory
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from coordinator.access import Access
from kvrelay_common.auth import require_token_off_loopback
from kvrelay_common.settings.cluster import ClusterSettings, read_settings
from kvrelay_proto.errors import Reason, RelayError, StartupError
from kvrelay_proto.v1 import admin_pb2, inference_pb2, profiling_pb2, requests_pb2
from tests.support.clusters import greedy_request
from tests.support.in_process import collect, refused

INFERENCE_ROUTES = [
    *(("POST", path) for path in ("/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize")),
    *(("POST", path) for path in ("/v1/responses", "/v1/messages", "/v1/messages/count_tokens")),
    *(("GET", path) for path in ("/v1/models", "/version", "/openapi.json")),
]
OPERATION_ROUTES = [
    *(("GET", path) for path in ("/admin/status", "/admin/prefixes", "/added/later")),
    *(
        ("POST", path)
        for path in ("/admin/nodes/x/drain", "/admin/prefixes", "/start_profile", "/stop_profile")
    ),
    ("DELETE", "/admin/prefixes/1"),
]


def bearer(key):
    return {"authorization": f"Bearer {key}"} if key else {}


async def fetch(lab, method, path, headers):
    def call():
        connection = http.client.HTTPConnection(lab.coordinator.url.removeprefix("http://"))
        connection.request(method, path, "{}" if method == "POST" else None, headers)
        reply = connection.getresponse()
        reply.body = json.load(reply)
        connection.close()
        return reply

    return await asyncio.to_thread(call)


@pytest.mark.parametrize(
    ("keys", "for_inference", "for_operations"),
    [
        ({"api_key": "api", "admin_key": "admin", "cluster_token": "token"}, "api", "admin"),
        ({"api_key": "api", "cluster_token": "token"}, "api", "token"),
        ({"api_key": "api"}, "api", "nothing"),
        ({"admin_key": "admin"}, None, "admin"),
        ({"cluster_token": "token"}, None, None),
    ],
)
async def test_each_http_route_opens_to_its_own_key_alone(lab, keys, for_inference, for_operations):
    await lab.start_coordinator(**keys)
    for offered in (None, "ap", "api", "admin", "token", "é"):
        for routes, needed in ((INFERENCE_ROUTES, for_inference), (OPERATION_ROUTES, for_operations)):
            for method, path in routes:
                reply = await fetch(lab, method, path, bearer(offered))
                assert (reply.status == 401) == (needed not in (None, offered)), (path, offered)
                if reply.status == 401:
                    assert reply.headers["www-authenticate"] == "Bearer" and reply.headers["x-request-id"]
                    assert ("wrong" if offered else "missing") in reply.body["error"]["message"]
    assert (await fetch(lab, "GET", "/health", {})).body["serving"] is False


async def test_each_grpc_call_opens_to_its_own_key_alone(lab):
    await lab.start_coordinator(api_key="api", admin_key="admin")
    await lab.node("decode")
    for file, name, other_key in (
        (inference_pb2, "Inference", "admin"),
        (admin_pb2, "Admin", "api"),
        (profiling_pb2, "Profiling", "api"),
        (requests_pb2, "Requests", "api"),
    ):
        for method in file.DESCRIPTOR.services_by_name[name].methods:
            request = message_factory.GetMessageClass(method.input_type)().SerializeToString()
            for offered in (None, "wrong", other_key):
                call = lab.channel.unary_stream(f"/kvrelay.v1.{name}/{method.name}")
                with refused(Reason.UNAUTHENTICATED, "Bearer"):
                    await call(request, metadata=tuple(bearer(offered).items())).read()
    with refused(Reason.UNAUTHENTICATED, "admin key"):
        await lab.channel.unary_unary("/kvrelay.v1.AddedLater/Call")(b"")

    stream = lab.inference.Generate(greedy_request([5, 6], 3), metadata=tuple(bearer("api").items()))
    assert len((await collect(stream)).choices[0].token_ids) == 3
    status = await lab.admin.GetStatus(admin_pb2.GetStatusRequest(), metadata=tuple(bearer("admin").items()))
    assert status.serving

    health = await health_pb2_grpc.HealthStub(lab.channel).Check(health_pb2.HealthCheckRequest())
    assert health.status == health.SERVING
    reflection = reflection_pb2_grpc.ServerReflectionStub(lab.channel).ServerReflectionInfo
    listing = await reflection(iter([reflection_pb2.ServerReflectionRequest(list_services="")])).read()
    assert "kvrelay.v1.Inference" in [each.name for each in listing.list_services_response.service]


async def test_another_sites_page_cannot_use_a_keyless_cluster(lab):
    await lab.start_coordinator()
    port = lab.coordinator.url.rpartition(":")[2]
    for headers in (
        {"origin": "https://site.example"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:1"},
        {"sec-fetch-site": "cross-site"},
        {"sec-fetch-site": "same-site"},
        {"host": f"site.example:{port}", "origin": f"http://site.example:{port}"},
        {"host": "127.0.0.1.site.example"},
    ):
        for method, path in (*INFERENCE_ROUTES, *OPERATION_ROUTES):
            assert (await fetch(lab, method, path, headers)).status == 403, (headers, path)
    link = {"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}
    assert (await fetch(lab, "POST", "/stop_profile", link)).status == 403
    for headers in (
        {"origin": lab.coordinator.url, "sec-fetch-site": "same-origin"},
        {"host": "localhost:9", "origin": "http://localhost:9"},
        {"host": f"[::1]:{port}"},
        link,
    ):
        assert (await fetch(lab, "GET", "/admin/status", headers)).status == 200, headers


async def test_a_key_lets_a_proxy_use_any_name(lab):
    await lab.start_coordinator(api_key="api")
    headers = {"host": "llm.example", "origin": "https://chat.example", **bearer("api")}
    assert (await fetch(lab, "GET", "/v1/models", headers)).status == 200


def test_only_loopback_goes_without_a_token_and_operations_elsewhere_are_never_open():
    """Nothing here opens a socket."""
    assert read_settings().host == "127.0.0.1"
    for host in ("127.0.0.1", "127.3.2.1", "localhost"):
        require_token_off_loopback(host, None)
    for host in ("0.0.0.0", "::", "0", "192.0.2.1"):
        with pytest.raises(StartupError, match="KVRELAY_CLUSTER_TOKEN or --cluster-token"):
            Access(ClusterSettings(host=host, api_key="api"))
        lock = Access(ClusterSettings(host=host, cluster_token="token")).auth_of_service("kvrelay.v1.Admin")
        assert lock.admit(b"bearer token")
        with pytest.raises(RelayError, match="missing"):
            lock.admit(None)


@pytest.mark.parametrize("name", ["cluster_token", "api_key", "admin_key"])
def test_settings_never_repeat_a_secret(name):
    for secret in ("hunter2\x01", "hunter2é", b"hunter2", ["hunter2", ""], [], "hunter2" * 200, "", " "):
        with pytest.raises(StartupError, match=name.replace("_", "-")) as caught:
            read_settings(**{name: secret})
        assert "hunter2" not in str(caught.value)
    settings = read_settings(**{name: "hunter2\n"})
    assert getattr(settings, name) == "hunter2" and "hunter2" not in f"{settings} {settings!r}"
