"""Runs on the near host of test_partition.py, as the coordinator, its near nodes and the client."""

import asyncio
import contextlib
import json
import os
import signal
import sys

from kvrelay_proto.errors import Reason
from kvrelay_proto.v1 import admin_pb2
from tests.integration.access.namespaces import FAR_ADDRESS, NEAR_ADDRESS, on, set_cable
from tests.support.clusters import greedy_request
from tests.support.commands import COMMAND, NO_DRAFTS
from tests.support.in_process import Lab, collect, random_prompt, refused, until

TOKEN = "the cluster's token"
TOKENS = 300
REQUESTS = [(random_prompt(70, 0), TOKENS), (random_prompt(70, 1), 8)]


async def cut_and_heal(lab, far_host, references):
    """The references come from the test, whose process has transformers' models loaded already."""
    near = {"host": NEAR_ADDRESS, "cluster_token": TOKEN}
    await lab.start_coordinator(cluster_token=TOKEN, host=NEAR_ADDRESS)
    members = lab.coordinator.registry.clients
    far = await asyncio.create_subprocess_exec(
        *on(far_host),
        *(*COMMAND, "node", lab.folder, "--role", "decode", "--node-id", "far", "--host", FAR_ADDRESS),
        *("--join", lab.coordinator.grpc_address, "--device", "cpu", "--kv-blocks", "64", "--threads", "1"),
        *NO_DRAFTS,
        env=os.environ | {"KVRELAY_CLUSTER_TOKEN": TOKEN},
    )
    source = await lab.node("prompt", **near)
    await until(lambda: "far" in members and members["far"].ready, "the far node joins")
    first_life = members["far"]
    assert list(first_life.links.values()) == ["tcp"]
    with refused(Reason.UNAUTHENTICATED, "admin key"):
        await lab.admin.GetStatus(admin_pb2.GetStatusRequest())

    async def cut_after_five_tokens():
        received, is_cut = 0, False
        async for reply in lab.inference.Generate(greedy_request(*REQUESTS[0])):
            yield reply
            received += len(reply.token_ids)
            if received >= 5 and not is_cut:
                # Held for a moment, so that it cannot finish the answer while `ip` starts.
                far.send_signal(signal.SIGSTOP)
                set_cable(far_host, "down")
                far.send_signal(signal.SIGCONT)
                is_cut = True
                spares.append(await lab.node("decode", node_id="near", **near))

    spares = []
    result = await collect(cut_after_five_tokens())
    assert result.choices[0].token_ids == references[0]
    assert result.usage.completion_tokens == TOKENS
    assert result.route.decode_node == "near"
    assert "sent nothing" in first_life.loss_reason and far.returncode is None

    set_cable(far_host, "up")
    await until(lambda: "far" in members and members["far"].ready, "the far node rejoins")
    second_life = members["far"]
    assert second_life.info.epoch != first_life.info.epoch and second_life.info.pid == first_life.info.pid
    await spares[0].idle()
    await spares[0].stop()
    await until(lambda: "near" not in members, "the near decode node has left")
    result = await lab.greedy(*REQUESTS[1])
    assert result.choices[0].token_ids == references[1]
    assert result.route.decode_node == "far" and result.route.prompt_node == source.info.id
    await until(
        lambda: not (second_life.load.blocks.in_use or second_life.load.running or second_life.load.waiting),
        "the far node is clean",
    )
    await source.idle()
    far.kill()
    await far.wait()


async def main():
    async with contextlib.AsyncExitStack() as stack:
        await cut_and_heal(Lab(stack), sys.argv[1], json.loads(sys.argv[2]))
    print("healed")


if __name__ == "__main__":
    asyncio.run(main())
