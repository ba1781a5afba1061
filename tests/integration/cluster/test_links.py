"""Nodes keep to their ports, and a link is tried when its nodes join."""

import asyncio
import socket

import pytest

from coordinator.cluster import links as linking
from kvrelay_proto.errors import Reason, StartupError
from node_runtime.kv_transfer import transports
from tests.support.in_process import random_prompt, refused, until


async def test_status_shows_why_a_link_failed_and_then_its_transport(lab, monkeypatch):
    def links():
        return dict(lab.coordinator.registry.statuses()[1].links)

    monkeypatch.setattr(linking, "_RETRY_SECONDS", 0.05)
    with monkeypatch.context() as firewall:

        def refuse(*arguments):
            raise transports.TransportError("connection refused")

        firewall.setattr(transports, "connect", refuse)
        prompt, _ = await lab.pair(kv_transport="tcp")
        assert links()["prompt-0"].startswith(f"failed: cannot link to {prompt.address} (connection refused)")
        route = (await lab.greedy(random_prompt(40, 1), 4)).route
        assert (route.kv_bytes, route.decode_prefill_tokens) == (0, 40)

    await until(lambda: links() == {"prompt-0": "tcp"}, "the link is tried again")
    route = (await lab.greedy(random_prompt(40, 2), 4)).route
    assert route.kv_bytes and not route.decode_prefill_tokens


async def test_a_link_that_is_given_up_while_it_connects_is_closed(lab, monkeypatch):
    source, reader = await lab.node("prompt"), await lab.node("decode")
    real, closed = transports.connect, []

    def connect(*arguments):
        opened = real(*arguments)
        close = opened.close
        opened.close = lambda: closed.append(close())
        return opened

    monkeypatch.setattr(transports, "connect", connect)
    slow, driver = lab.gate(transports, "connect"), await lab.driver(reader)
    links, (session,) = reader.hosted.node.links, reader.engine.sessions
    linking_now = asyncio.create_task(links.link(session, source.address, source.info.epoch))
    await slow.reached()
    await driver.call("Unlink", owner=session.epoch, peer_epoch=source.info.epoch)
    with refused(Reason.NOT_LINKED):
        await linking_now
    slow.open()
    await until(lambda: closed, "the reader is closed")


async def test_a_node_says_so_if_its_range_has_no_free_port(lab):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        with pytest.raises(StartupError, match="--port-range"):
            await lab.node("decode", port_range=(port, port))
