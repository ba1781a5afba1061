"""Clusters on addresses other than loopback, which exist only inside the test's own namespaces."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from tests.integration.access.namespaces import NEAR_ADDRESS, on, two_hosts
from tests.integration.access.partition_scenario import REQUESTS
from tests.support.commands import COMMAND
from tests.support.reference import greedy_tokens
from tests.support.tiny_models import tiny_model


@pytest.fixture
def hosts():
    with two_hosts() as made:
        yield made


def test_a_stream_outlives_a_cut_link_and_the_node_comes_back_clean(hosts, tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # torch's threads spin when the cores are shared
    command = [
        *on(hosts.near),
        sys.executable,
        "-m",
        "tests.integration.access.partition_scenario",
        hosts.far,
        json.dumps([greedy_tokens(tiny_model(), *request) for request in REQUESTS]),
    ]
    log = tmp_path / "log"
    with log.open("w") as output:  # a pipe would stay open for as long as the far node lives
        subprocess.run(command, cwd=Path(__file__).parents[3], stdout=output, stderr=output, timeout=240)
    assert "healed\n" in log.read_text(), log.read_text()


@pytest.mark.parametrize("command", [["serve"], ["node", "--role", "decode"]])
def test_a_start_off_loopback_is_refused_without_a_token(hosts, command):
    arguments = [*on(hosts.near), *COMMAND, *command, tiny_model(), "--host", NEAR_ADDRESS]
    result = subprocess.run(arguments, capture_output=True, text=True, timeout=100)
    assert result.returncode == 1 and "--cluster-token" in result.stderr


@pytest.mark.parametrize(("host", "families"), [("0.0.0.0", "127.0.0.1"), ("::", "127.0.0.1 ::1")])
def test_http_grpc_and_kv_ports_listen_on_the_same_families(hosts, host, families):
    program = f"""
import asyncio, contextlib, socket
from kvrelay_common.rpc import RpcServer, listen
from node_runtime.kv_transfer.transports import connection

def answers(ip, port):
    with contextlib.suppress(ConnectionRefusedError), socket.create_connection((ip, port)):
        return True

async def main():
    http, kv = listen({host!r}, 0, "--port"), connection.listen(({host!r}, 0))
    rpc = RpcServer({host!r}, 0, "--grpc-port")
    await rpc.start()
    for port in (http.getsockname()[1], rpc.port, kv.getsockname()[1]):
        print(*(ip for ip in ("127.0.0.1", "::1") if answers(ip, port)))
    await rpc.stop()

asyncio.run(main())
"""
    result = subprocess.run([*on(hosts.near), sys.executable, "-c", program], capture_output=True, text=True)
    assert result.stdout.splitlines() == [families] * 3, result.stderr
