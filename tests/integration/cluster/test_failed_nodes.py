"""A launcher's node that the coordinator refuses, and a node that is started by hand with no token."""

import asyncio
import os
import shutil
import signal
import time

from kvrelay.launch import restarts
from kvrelay.launch.local_nodes import LocalNodes
from kvrelay.launch.placement import host_settings, plan_nodes
from kvrelay_common.credentials import PeerAccess
from kvrelay_common.secret_store import recorded
from kvrelay_common.settings.cluster import read_settings
from node_runtime.server.registration import join_target
from tests.support.tiny_models import tiny_model


async def test_a_node_with_other_weights_is_failed_until_the_right_ones_are_back(lab, tmp_path, monkeypatch):
    monkeypatch.setattr(restarts, "_FIRST_RETRY_SECONDS", 0.1)
    folder = shutil.copytree(lab.folder, tmp_path / "model")
    await lab.start_coordinator()
    registry, address = lab.coordinator.registry, lab.coordinator.grpc_address
    settings = read_settings(device="cpu", prompt_nodes=0, kv_blocks=64, max_restarts=0, log_level="error")
    nodes = LocalNodes(folder, registry, settings, lambda who, what: None, address)

    def put_weights_of(source):
        shutil.copyfile(source / "model.safetensors", folder / "new")
        (folder / "new").replace(folder / "model.safetensors")

    async def states_until(condition):
        states, deadline = set(), time.monotonic() + 200
        while not condition(status := registry.statuses()[0]):
            assert time.monotonic() < deadline, status
            states.add(status.state)
            await asyncio.sleep(0.02)
        return states

    try:
        nodes.start(*plan_nodes(settings, address))
        await nodes.until_ready()
        put_weights_of(tiny_model(seed=1))
        os.kill(registry.statuses()[0].pid, signal.SIGKILL)
        await states_until(lambda node: node.state == "failed")
        assert await states_until(lambda node: "Put the cluster's weights back" in node.reason) == {"failed"}
        assert (await nodes.wanted())[0].failed

        put_weights_of(lab.folder)
        assert await states_until(lambda node: registry.clients) == {"failed"}
        await states_until(lambda node: node.state == "ready")
        assert len((await lab.greedy([5, 6], 3)).choices[0].token_ids) == 3
        assert not (await nodes.wanted())[0].failed
    finally:
        nodes.stop()


def test_a_node_presents_a_made_token_only_while_its_users_coordinator_listens():
    """Nothing here opens a socket."""
    host = host_settings(read_settings(), role="decode", trusts_join_addresses=False)
    address, credentials = join_target("127.0.0.1:1", host, PeerAccess(host.cluster_token))
    with recorded("127.0.0.1", 1, cluster_token=host.cluster_token):
        assert credentials.secret_at(address) == host.cluster_token
    assert host.cluster_token and credentials.secret_at(address) is None
