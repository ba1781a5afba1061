"""Two API server processes, with TLS and keys, before a coordinator and a node on the test's own loop.

They take seconds to start, so one test takes them through their life.
"""

import asyncio
import contextlib
import json
import ssl

import aiohttp
import grpc
import psutil
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2
from grpc_reflection.v1alpha.reflection_pb2_grpc import ServerReflectionStub

from coordinator import limits
from coordinator.api_servers import supervisor
from coordinator.frontend.tally import Held
from coordinator.server import Coordinator
from kvrelay.launch import api_server_process
from kvrelay.tools.bench.lora import write_random_adapter
from kvrelay.tools.certificates import make_certificates
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import Reason
from kvrelay_proto.v1 import admin_pb2, admin_pb2_grpc, inference_pb2, inference_pb2_grpc
from node_runtime.models.lora_targets import fused_support
from node_runtime.settings import EngineSettings
from tests.support.admin_calls import Scrape
from tests.support.clusters import greedy_request
from tests.support.in_process import random_prompt, refused, until

PROMPT = random_prompt(20, 0)
BODY = {"prompt": PROMPT, "max_tokens": 12, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.mark.parametrize(
    ("cores", "given", "count"), [(2, None, 1), (16, None, 5), (192, None, 8), (2, 3, 3)]
)
def test_their_number_follows_the_cores(monkeypatch, cores, given, count):
    monkeypatch.setattr(api_server_process, "usable_cores", lambda: cores)
    launcher = api_server_process.api_server_launcher(ClusterSettings(api_server_count=given))
    assert (launcher.count if launcher else 1) == count and bool(launcher) == (count > 1)


class Rig:
    def __init__(self, lab, stack, ca):
        self.lab, self.coordinator, self._stack, self._ca = lab, lab.coordinator, stack, ca
        self.statuses = self.coordinator.monitor.api_servers
        self.live = self.coordinator._live.by_number

    def process(self, index):
        return psutil.Process(self.statuses[index].pid)

    async def call(self, server, path, body=None, method=None, key="user", **headers):
        """Over a new connection, which the other server is kept from accepting. Returns at the headers."""
        connector = aiohttp.TCPConnector(ssl=ssl.create_default_context(cafile=self._ca))
        session = await self._stack.enter_async_context(aiohttp.ClientSession(connector=connector))
        others = [self.process(1 - server)] if self.statuses[1 - server].pid else []
        for other in others:
            other.suspend()
            await until(lambda other=other: other.status() == psutil.STATUS_STOPPED, "it has stopped")
        await (await session.get(self.coordinator.url + "/health")).read()
        for other in others:
            other.resume()
        headers["authorization"] = f"Bearer {key}"
        method = method or ("POST" if body else "GET")
        return await session.request(method, self.coordinator.url + path, json=body, headers=headers)

    async def complete(self, server, key="user", **members):
        return await self.call(server, "/v1/completions", BODY | members, key=key)

    def channel(self):
        credentials = grpc.ssl_channel_credentials(self._ca.read_bytes())
        return grpc.aio.secure_channel(
            self.coordinator.grpc_address, credentials, [("grpc.enable_http_proxy", 0)]
        )

    def hold_steps(self, node):
        return self.lab.gate(node.runner, "launch")


async def events(response):
    return [json.loads(each[5:]) for each in (await response.read()).split(b"\n\n")[:-2]]


async def tokens(response):
    if response.content_type == "application/json":
        return (await response.json())["choices"][0]["token_ids"]
    return [each for event in await events(response) for each in event["choices"][0]["token_ids"]]


async def test_the_life_of_api_servers(lab, tmp_path):
    make_certificates(tmp_path, ["127.0.0.1"])
    secrets = {"api_key": "user", "admin_key": "admin", "cluster_token": "token", "tls_dir": str(tmp_path)}
    settings = ClusterSettings(model="tiny", port=0, grpc_port=0, api_server_count=2, seed=1, **secrets)
    settings = settings.replace(enable_lora=True, allowed_lora_dirs=(str(tmp_path),))
    lab.coordinator = Coordinator(
        lab.folder, settings, None, api_server_process.api_server_launcher(settings)
    )
    kill_one_before_the_ports_open(lab.coordinator)
    async with contextlib.AsyncExitStack() as stack:
        await stack.enter_async_context(lab.coordinator.serve())
        rig = Rig(lab, stack, tmp_path / "ca.pem")
        await until(lambda: all(each.pid for each in rig.statuses), "it is back")
        node = await lab.node("decode", cluster_token="token", tls_dir=str(tmp_path), enable_lora=True)
        expected = await tokens(await rig.complete(0))
        await both_serve_everything(rig, expected)
        await both_see_one_state(rig, node)
        await both_count_against_one_limit(rig)
        adapted = await load_adapter(rig, tmp_path / "adapter")
        assert await tokens(await rig.complete(0, model="mine")) == adapted != expected
        await a_death_loses_only_its_own(rig, node, expected)
        assert await tokens(await rig.complete(0, model="mine")) == adapted  # a new server has it too
        await rig.call(0, "/admin/adapters/mine", method="DELETE", key="admin")
        assert (await rig.complete(1, model="mine")).status == 404

        gate = rig.hold_steps(node)
        streams = [await rig.complete(server, stream=True) for server in (0, 1)]
        processes = [rig.process(0), rig.process(1)]
        draining = asyncio.create_task(lab.coordinator.finish_streams())
        assert (await rig.complete(1)).status == 503 and not draining.done()
        gate.open()
        assert [await tokens(each) for each in streams] == [expected] * 2
        await draining
    assert not any(each.is_running() for each in processes)


def kill_one_before_the_ports_open(coordinator):
    """A successor's servers wait for as long as its nodes take to load."""
    open_ports = coordinator.open_ports

    async def open_without_one():
        server = coordinator._ports.api_servers._servers[0]
        server.process.kill()
        await asyncio.shield(server.link.closed)
        await open_ports()

    coordinator.open_ports = open_without_one


async def both_serve_everything(rig, expected):
    for server in (0, 1):
        assert await tokens(await rig.complete(server, stream=True)) == expected
        assert (await rig.complete(server, key="wrong")).status == 401
        assert (await rig.complete(server, stream=True, n=100, max_tokens=10**6)).status == 400
        assert (await rig.call(server, "/admin/status")).status == 401
        models = await rig.call(server, "/v1/models", **{"x-request-id": "mine"})
        assert models.headers.getall("x-request-id") == ["mine"]
        tokenized = await (await rig.call(server, "/tokenize", {"prompt": "a"})).json()
        assert tokenized["max_model_len"] == (await models.json())["data"][0]["max_model_len"] > 0
    async with rig.channel() as channel:
        user, admin = ([("authorization", f"Bearer {key}")] for key in ("user", "admin"))
        generate = inference_pb2_grpc.InferenceStub(channel).GenerateUnary
        assert (await generate(greedy_request(PROMPT, 12), metadata=user)).choices[0].token_ids == expected
        get_status = admin_pb2_grpc.AdminStub(channel).GetStatus
        assert (await get_status(admin_pb2.GetStatusRequest(), metadata=admin)).serving
        with refused(Reason.UNAUTHENTICATED, "admin key"):
            await get_status(admin_pb2.GetStatusRequest(), metadata=user)
        with refused(Reason.UNAUTHENTICATED, "API key"):
            await generate(greedy_request(PROMPT, 12))
        health = await health_pb2_grpc.HealthStub(channel).Check(health_pb2.HealthCheckRequest())
        assert health.status == health.SERVING
        asked = [reflection_pb2.ServerReflectionRequest(list_services="")]
        (listed,) = [each async for each in ServerReflectionStub(channel).ServerReflectionInfo(asked)]
        assert "kvrelay.v1.Inference" in {each.name for each in listed.list_services_response.service}


async def both_see_one_state(rig, node):
    sampled = [await tokens(await rig.complete(server, temperature=2)) for server in (0, 1)]
    assert sampled[0] != sampled[1]  # --seed gives one sequence of seeds, not one to each server

    await rig.call(0, "/admin/prefixes", {"prefix_id": 7, "token_ids": random_prompt(32, 1)}, key="admin")
    usage = (await (await rig.complete(1, prefix_id=7)).json())["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] == 32
    await rig.call(0, "/admin/prefixes/7", method="DELETE", key="admin")
    assert (await rig.complete(1, prefix_id=7)).status == 404

    await rig.call(0, "/admin/access", {"api_key": ["user", "new"]}, "PATCH", key="admin")
    assert (await rig.complete(1, key="new")).status == 200

    gate = rig.hold_steps(node)
    streams = [await rig.complete(server, stream=True, request_id=f"at-{server}") for server in (0, 1)]
    assert (await rig.complete(1, request_id="at-0")).status == 409
    listed = await (await rig.call(0, "/admin/requests", key="admin")).json()
    assert [each["request_id"] for each in listed["live"]] == ["at-0", "at-1"]
    async with rig.channel() as channel:
        cancel = inference_pb2_grpc.InferenceStub(channel).Cancel
        for key, may in ("new", False), ("user", True):
            call = cancel(
                inference_pb2.CancelRequest(request_id="at-0"), metadata=[("authorization", f"Bearer {key}")]
            )
            assert (await call).cancelled == may
    await rig.call(0, "/admin/requests?request_id=at-1", method="DELETE", key="admin")
    for stream in streams:
        assert (await events(stream))[-1]["error"]["reason"] == "REQUEST_CANCELLED"
    gate.open()
    assert (await rig.complete(1, request_id="at-0")).status == 200


async def load_adapter(rig, folder):
    """Through one server. Returns its answer from the other."""
    write_random_adapter(folder, fused_support(rig.lab.folder, EngineSettings()), 4, 0, gain=0.5)
    body = {"lora_name": "mine", "lora_path": str(folder)}
    assert (await rig.call(0, "/v1/load_lora_adapter", body)).status == 401
    assert (await rig.call(0, "/v1/load_lora_adapter", body, key="admin")).status == 200
    return await tokens(await rig.complete(1, model="mine"))


async def both_count_against_one_limit(rig):
    tallies = rig.coordinator._ports.api_servers._tallies
    await until(lambda: not rig.live and not tallies.total(Held.BODY_BYTES), "nothing is held")
    tallies.write(0, Held.BODY_BYTES, limits.MAX_HELD_BODY_BYTES)
    assert (await rig.complete(1, user="x" * limits.SMALL_BODY_BYTES)).status == 429
    tallies.clear(0)


async def a_death_loses_only_its_own(rig, node, expected):
    member = rig.coordinator.registry.clients["decode-0"]
    # The node's Join call passes through one of the two, so both die in turn. The second freezes first.
    for dying in (0, 1):
        gate = rig.hold_steps(node)
        lost, kept = [await rig.complete(server, stream=True) for server in (dying, 1 - dying)]
        process = rig.process(dying)
        process.suspend() if dying else process.kill()
        server = rig.coordinator._ports.api_servers._servers[dying]
        if dying:
            await until(lambda server=server: server.silent_seconds > 0, "a ping is unanswered")
            server.silent_seconds = supervisor.SILENCE_SECONDS
        await until(lambda: len(rig.live) == len(rig.coordinator.dispatcher.live) == 1, "it is lost")
        with pytest.raises(aiohttp.ClientError):
            await lost.read()
        gate.open()
        assert await tokens(kept) == expected
        await node.idle()
        await until(lambda: all(each.pid for each in rig.statuses), "it is back")
        assert await tokens(await rig.complete(dying, key="new")) == expected
    assert rig.coordinator.registry.clients["decode-0"] is member
    await until(lambda: not rig.live, "every request is closed")
    assert not rig.coordinator.monitor.timelines.live
    assert not rig.coordinator._ports.api_servers._tallies.total(Held.REPLY_BYTES)
    scraped = Scrape(await (await rig.call(0, "/metrics", key="admin")).text())
    assert scraped("requests_total", outcome="internal_error") == 2
    assert scraped("api_server_restarts_total") == 3
    assert scraped("api_server_up") == 2 and scraped("api_server_cpu_seconds_total", server="api-1") > 0
