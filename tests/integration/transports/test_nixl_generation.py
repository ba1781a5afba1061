"""Requests whose KV goes through the real NIXL."""

import os
import signal
import threading

from kvrelay_proto.layout import block_bytes
from node_runtime.kv_transfer.transports import TransportError
from tests.support.commands import Background
from tests.support.in_process import random_prompt, until
from tests.support.reference import assert_greedy, greedy_tokens
from tests.support.ucx import choose_path


async def test_a_split_generation_gives_the_reference_tokens(lab, ucx_path):
    prompt_node, decode = await lab.pair(kv_transport="nixl")
    prompt = random_prompt(100, ucx_path)
    result = await lab.greedy(prompt, 12)
    assert_greedy(lab.folder, prompt, result.choices[0].token_ids, 12)
    route, expected_bytes = result.route, 7 * block_bytes(decode.runner.layout)
    assert (route.transport, route.attempts, route.decode_prefill_tokens) == ("nixl", 1, 0)
    assert route.kv_bytes == decode.load.kv_bytes_received == expected_bytes
    await prompt_node.idle()
    await decode.idle()


async def test_blocks_stay_in_use_until_a_read_from_a_frozen_node_has_stopped(lab, monkeypatch):
    choose_path("emulated", monkeypatch)
    await lab.start_coordinator()
    flags = "--role prompt --device cpu --kv-transport nixl --kv-blocks 64 --threads 1 --join"
    with Background("node", lab.folder, *flags.split(), lab.coordinator.grpc_address) as prompt_node:
        decode = await lab.node("decode", kv_transport="nixl")
        members = lab.coordinator.registry.clients
        await until(lambda: sum(member.ready for member in members.values()) == 2, "both have joined")
        clean = await lab.greedy(random_prompt(40, "clean"), 4)
        assert (clean.route.transport, clean.route.decode_prefill_tokens) == ("nixl", 0)

        (entry,) = decode.hosted.node.links._entries.values()
        reader, in_use_at_the_end = entry.opened.result().reader.readers[0], []
        read = reader.read_spans

        def read_from_a_frozen_node(*arguments):
            prompt_node.process.send_signal(signal.SIGSTOP)
            os.waitpid(prompt_node.process.pid, os.WUNTRACED)
            began.set()
            try:
                read(*arguments)
            except TransportError:
                in_use_at_the_end.append(decode.load.blocks.in_use)
                raise

        began, reader.read_spans = threading.Event(), read_from_a_frozen_node
        call = lab.greedy(random_prompt(100, "cancelled"), 50)
        await until(began.is_set, "the read begins")
        call.cancel()
        await until(lambda: not decode.requests, "the decode node has dropped the request")
        prompt_node.process.kill()
        await decode.idle()
        assert in_use_at_the_end == [7]

    prompt = random_prompt(100, "afterwards")
    assert list((await lab.greedy(prompt, 8)).choices[0].token_ids) == greedy_tokens(lab.folder, prompt, 8)
