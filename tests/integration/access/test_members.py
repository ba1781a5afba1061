"""Who may join, call a node and read its KV."""

import socket

import grpc
import pytest

from kvrelay.tools.node_driver import attach_to
from kvrelay_common.client_access import ClientAccess
from kvrelay_common.credentials import Credentials, PeerAccess, trust_in
from kvrelay_common.rpc import open_channel
from kvrelay_common.tls import MEMBER_NAME, Identity
from kvrelay_proto.errors import Reason, StartupError
from kvrelay_proto.v1 import (
    admin_pb2,
    inference_pb2_grpc,
    node_pb2,
    node_pb2_grpc,
    profiling_pb2,
    profiling_pb2_grpc,
    requests_pb2,
)
from node_runtime.server.election_store import ELECTION_SERVICE
from tests.support.clusters import greedy_request
from tests.support.in_process import random_prompt, refused
from tests.support.reference import greedy_tokens

TOKEN = "the cluster's token"


def client_channel(lab, ca_file):
    return open_channel(
        lab.coordinator.grpc_address, ClientAccess(ca_file=ca_file).credentials(bool(ca_file))
    )


async def stops_with(lab, words, **settings):
    node = await lab.node("decode", ready=False, **settings)
    with pytest.raises(StartupError, match=words) as caught:
        await node.hosted.run()
    assert TOKEN not in str(caught.value) and not lab.coordinator.registry.clients


@pytest.mark.parametrize(("secured", "transport"), [(False, "shm"), (False, "tcp"), (True, "tcp")])
async def test_members_hand_kv_over_and_are_profiled(lab, certs, tmp_path, secured, transport):
    shared = {"cluster_token": TOKEN, "tls_dir": str(certs) if secured else None}
    await lab.start_coordinator(**shared)
    source = await lab.node("prompt", kv_transport=transport, **shared)
    reader = await lab.node("decode", kv_transport=transport, **shared)
    prompt = random_prompt(100, 0)
    async with client_channel(lab, secured and certs / "ca.pem") as channel:
        result = await inference_pb2_grpc.InferenceStub(channel).GenerateUnary(greedy_request(prompt, 8))
        with refused(Reason.BAD_REQUEST, "profiler-dir"):  # the nodes' own answer, so they were reached
            await profiling_pb2_grpc.ProfilingStub(channel).StartProfile(profiling_pb2.StartProfileRequest())
    assert result.choices[0].token_ids == greedy_tokens(lab.folder, prompt, 8)
    assert reader.load.kv_bytes_received and reader.reader_of(source).name == transport


async def test_every_call_of_a_node_needs_the_token(lab, monkeypatch):
    node = await lab.node("prompt", cluster_token=TOKEN)
    services = [node_pb2.DESCRIPTOR.services_by_name[name] for name in ("Node", "KvExport")]
    services.append(profiling_pb2.DESCRIPTOR.services_by_name["NodeProfiling"])
    services.append(requests_pb2.DESCRIPTOR.services_by_name["NodeHolders"])
    services.append(ELECTION_SERVICE)
    for offered in (None, "wrong"):
        async with open_channel(node.address, Credentials(offered)) as channel:
            for service in services:
                for method in service.methods:
                    with refused(Reason.UNAUTHENTICATED, "--cluster-token"):
                        await channel.unary_stream(f"/{service.full_name}/{method.name}")(b"").read()
    with refused(Reason.UNAUTHENTICATED):
        await lab.driver(node)
    monkeypatch.setenv("KVRELAY_CLUSTER_TOKEN", TOKEN)
    assert (await lab.driver(node)).info.epoch == node.info.epoch


async def test_a_node_with_a_wrong_or_missing_token_stops(lab):
    await lab.start_coordinator(cluster_token=TOKEN)
    await stops_with(lab, "cluster token is missing")
    await stops_with(lab, "cluster token is wrong", cluster_token="another")
    await lab.start_coordinator()
    await stops_with(lab, "the coordinator has none", cluster_token=TOKEN)


async def test_a_stranger_that_joins_is_never_dialled(lab):
    node = await lab.node("decode")
    await lab.start_coordinator(cluster_token=TOKEN)
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        claim = node_pb2.NodeInfo()
        claim.CopyFrom(node.info)
        claim.port = stranger.getsockname()[1]
        with refused(Reason.UNAUTHENTICATED):
            await node_pb2_grpc.MembershipStub(lab.channel).Join(claim).read()
        stranger.setblocking(False)
        with pytest.raises(BlockingIOError):
            stranger.accept()


async def test_a_node_without_the_clusters_certificates_stops(lab, certs, other_certs):
    await lab.start_coordinator(tls_dir=str(certs))
    await stops_with(lab, "speaks TLS.*--tls-dir")
    await stops_with(lab, "TLS with .* failed.*--tls-dir", tls_dir=str(other_certs))
    await stops_with(lab, "did not show the cluster's certificate", ssl_ca_certs=str(certs / "ca.pem"))
    await lab.start_coordinator()
    await stops_with(lab, "TLS with .* failed", tls_dir=str(certs))


async def test_a_client_cannot_pass_for_a_member(lab, certs, other_certs):
    await lab.start_coordinator(tls_dir=str(certs))
    node = await lab.node("decode", tls_dir=str(certs))
    (member,) = lab.coordinator.registry.clients.values()
    claim = node_pb2.NodeInfo()
    claim.CopyFrom(node.info)
    claim.epoch ^= 2
    async with client_channel(lab, certs / "ca.pem") as channel:
        with refused(Reason.LINK_FAILED, "another node answers"):
            await node_pb2_grpc.MembershipStub(channel).Join(claim).read()
    assert member.ready

    ca = (certs / "ca.pem").read_bytes()
    for offered in (
        None,
        trust_in(certs / "ca.pem"),
        grpc.ssl_channel_credentials(ca, *Identity.in_folder(other_certs, "member").pem()),
    ):
        async with open_channel(node.address, Credentials(tls=offered, server_name=MEMBER_NAME)) as channel:
            with refused(Reason.NOT_SERVING):
                await node_pb2_grpc.NodeStub(channel).Describe(node_pb2.DescribeRequest())
    async with attach_to(node.address, peers=PeerAccess(tls_dir=certs)) as driver:
        assert driver.info.epoch == node.info.epoch


@pytest.mark.parametrize("mutual", [False, True])
async def test_clients_may_be_shown_a_certificate_of_another_ca(lab, certs, other_certs, mutual):
    public, ca_file = Identity.in_folder(other_certs, "server"), str(other_certs / "ca.pem")
    tls_dir = str(certs) if mutual else None
    await lab.start_coordinator(
        tls_dir=tls_dir, ssl_certfile=str(public.certificate), ssl_keyfile=str(public.key)
    )
    await lab.node("decode", tls_dir=tls_dir, ssl_ca_certs=ca_file)
    await lab.node("decode", tls_dir=tls_dir, ssl_certfile=str(public.certificate))  # as `serve` starts one
    async with client_channel(lab, ca_file) as channel:
        result = await inference_pb2_grpc.InferenceStub(channel).GenerateUnary(greedy_request([5, 6], 3))
    assert len(result.choices[0].token_ids) == 3


async def test_members_with_either_token_work_together_while_both_are_accepted(lab):
    old = {"cluster_token": TOKEN, "extra_cluster_tokens": "the next token"}
    new = {"cluster_token": "the next token", "extra_cluster_tokens": TOKEN}
    await lab.start_coordinator(admin_key="new key", extra_admin_keys="old key", **new)
    await lab.node("prompt", **new)
    await lab.node("decode", **old)
    assert (await lab.greedy(random_prompt(40, "rotation"), 2)).route.kv_bytes
    request = admin_pb2.GetStatusRequest()
    for key in ("old key", "new key"):
        assert (await lab.admin.GetStatus(request, metadata=[("authorization", f"Bearer {key}")])).serving
    with refused(Reason.UNAUTHENTICATED):
        await lab.admin.GetStatus(request, metadata=[("authorization", f"Bearer {TOKEN}")])
