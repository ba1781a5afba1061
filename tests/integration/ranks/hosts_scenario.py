"""Runs on the near host of test_hosts.py, as the coordinator, a node of one rank and the client."""

import asyncio
import contextlib
import json
import os
import subprocess
import sys

import psutil

from kvrelay_proto.v1 import admin_pb2
from tests.integration.access.namespaces import FAR_ADDRESS, NEAR_ADDRESS, on, set_cable
from tests.support.commands import COMMAND, is_gone
from tests.support.in_process import Lab, random_prompt, until

TOKEN = "the cluster's token"
REQUESTS = [(random_prompt(70, seed), 6) for seed in range(3)]


async def span_two_hosts(lab, far_host, references):
    near = {"host": NEAR_ADDRESS, "cluster_token": TOKEN}
    await lab.start_coordinator(admin_key="admin", **near)
    members, admin = lab.coordinator.registry.clients, [("authorization", "Bearer admin")]
    flags = f"""--role decode --node-id wide --join {lab.coordinator.grpc_address} --device cpu --kv-blocks 64
        --threads 1 --pipeline-parallel-size 2 --nnodes 2 --master-addr {NEAR_ADDRESS}"""
    hosts = [
        subprocess.Popen(
            [
                *where,
                *COMMAND,
                "node",
                lab.folder,
                *flags.split(),
                "--node-rank",
                str(rank),
                "--host",
                address,
            ],
            env=os.environ | {"KVRELAY_CLUSTER_TOKEN": TOKEN},
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank, (where, address) in enumerate((([], NEAR_ADDRESS), (on(far_host), FAR_ADDRESS)))
    ]

    def is_ready():
        for host in hosts:
            assert host.poll() is None, host.stderr.read()
        return "wide" in members and members["wide"].ready

    async def serves(request, prompt_node, decode_node):
        result = await lab.greedy(*REQUESTS[request])
        assert result.choices[0].token_ids == references[request]
        assert (result.route.prompt_node, result.route.decode_node) == (prompt_node, decode_node)
        return result.route

    await lab.node("prompt", node_id="small", **near)
    await until(is_ready, "the node joins")
    ranks = members["wide"].info.ranks
    assert [rank.host for rank in ranks] == ["", FAR_ADDRESS]
    processes = [psutil.Process(rank.pid) for rank in ranks]
    listeners = [each.laddr.ip for each in processes[0].net_connections() if each.status == "LISTEN"]
    assert {each.removeprefix("::ffff:") for each in listeners} == {NEAR_ADDRESS}

    # The far rank pulls its layers across the cable, and then has them pulled.
    for request, (source, decode) in enumerate((("small", "wide"), ("wide", "small"))):
        for node, role in ((decode, "decode"), (source, "prompt")):
            await lab.admin.SetNodeRole(admin_pb2.SetNodeRoleRequest(node_id=node, role=role), metadata=admin)
        route = await serves(request, source, decode)
        assert (route.attempts, route.decode_prefill_tokens) == (1, 0) and "tcp" in route.transport

    set_cable(far_host, "down")
    await serves(2, "", "small")
    await until(lambda: hosts[0].poll() is not None, "the first host gives the node up")
    assert "rank 1 was silent" in hosts[0].stderr.read()
    set_cable(far_host, "up")
    await until(lambda: hosts[1].poll() is not None, "the far host ends too")
    assert "the node has failed" in hosts[1].stderr.read()
    assert [each.returncode for each in hosts] == [1, 1] and all(map(is_gone, processes))


async def main():
    async with contextlib.AsyncExitStack() as stack:
        await span_two_hosts(Lab(stack), sys.argv[1], json.loads(sys.argv[2]))
    print("spanned")


if __name__ == "__main__":
    asyncio.run(main())
