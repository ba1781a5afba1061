"""What only NIXL has, with the real library. The reads themselves are in test_reads.py."""

import contextlib
import os
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch

from kvrelay.tools.certificates import make_certificates
from kvrelay_common.credentials import PeerAccess
from kvrelay_proto.errors import StartupError
from node_runtime.kv_transfer.transports import (
    Exporter,
    TransportError,
    TransportTimeout,
    allocate_region,
    connect,
    nixl_agent,
)
from node_runtime.kv_transfer.transports.nixl import NixlEndpoint
from node_runtime.kv_transfer.transports.nixl_agent import Agent
from tests.integration.transports.exporting_process import (
    HOST,
    NBYTES,
    ExportingProcess,
    altered,
    contents,
    frozen,
)
from tests.support.clusters import wait_until
from tests.support.ucx import choose_path, needs_nixl

CPU = torch.device("cpu")
PAGE = 1 << 20
PAGES = np.arange(NBYTES // PAGE)


@pytest.fixture
def local():
    return allocate_region(NBYTES, CPU)


@pytest.fixture
def emulated(monkeypatch):
    choose_path("emulated", monkeypatch)


def spy_on(monkeypatch, name):
    """The arguments of each call to a method of Agent, which still runs."""
    calls, method = [], getattr(Agent, name)
    monkeypatch.setattr(Agent, name, lambda self, *given: (calls.append(given), method(self, *given))[1])
    return calls


def listening():
    return {each.laddr for each in psutil.Process().net_connections("tcp") if each.status == "LISTEN"}


def test_a_pool_is_registered_once_and_a_read_is_one_request_with_neighbours_coalesced(
    cpu_exporter, local, emulated, monkeypatch
):
    registrations = spy_on(monkeypatch, "__init__")
    with cpu_exporter.reader(local, "nixl") as first, cpu_exporter.reader(local, "nixl", "parts") as second:
        requests = spy_on(monkeypatch, "prepare_read")
        first.read(np.array([4, 5, 6, 0, 9, 10]), np.arange(6), PAGE)
        second.read(PAGES, PAGES, PAGE)
        first.close()
        second.read(PAGES, PAGES, PAGE)
    assert [(spans.lengths // PAGE).tolist() for *_, spans in requests] == [[3, 1, 2], [4, 4, 4], [4, 4, 4]]
    assert len(registrations) == 1 and np.array_equal(local.bytes.numpy(), contents())


def test_nothing_is_written_after_a_read_from_a_frozen_exporter_has_failed(cpu_exporter, local, emulated):
    def has_answered_or_died():
        """Another agent's read is served after the old requests. UCX may abort on those instead."""
        with contextlib.suppress(TransportError), sleeper.reader(allocate_region(PAGE, CPU), "nixl") as late:
            late.read(PAGES[:1], PAGES[:1], PAGE)
            return late.name == "nixl"
        return sleeper.process.poll() is not None

    def read_first_half_until_told():
        while not enough.is_set():
            healthy.read(first_half, first_half, PAGE)

    first_half, second_half = np.split(PAGES, 2)
    enough = threading.Event()
    with (
        ExportingProcess(also="nixl") as sleeper,
        sleeper.reader(local, "nixl") as stuck,
        cpu_exporter.reader(local, "nixl") as healthy,
        ThreadPoolExecutor(1) as worker,
    ):
        assert stuck.name == healthy.name == "nixl"
        stuck._timeout = 0.3  # not for connecting, which a busy machine may take longer over
        neighbour = worker.submit(read_first_half_until_told)
        try:
            with frozen(sleeper):
                for _ in range(2):  # the second fails at its handshake
                    with pytest.raises(TransportTimeout, match=r"silent for 0\.3 s"):
                        stuck.read(second_half, second_half, PAGE)
            wait_until(has_answered_or_died, "the exporter has woken")
        finally:
            enough.set()
        neighbour.result()
        healthy.read(first_half, first_half, PAGE)
        assert np.array_equal(local.bytes[: NBYTES // 2].numpy(), contents()[: NBYTES // 2])
        assert not local.bytes[NBYTES // 2 :].any()


def test_a_direct_read_needs_no_answer_and_a_dead_exporter_fails_only_its_own_reads(
    cpu_exporter, local, monkeypatch
):
    choose_path("direct", monkeypatch)
    with (
        ExportingProcess(also="nixl") as doomed,
        doomed.reader(local, "nixl") as orphan,
        cpu_exporter.reader(local, "nixl") as healthy,
    ):
        with frozen(doomed):
            orphan.read(PAGES, PAGES, PAGE)
        assert np.array_equal(local.bytes.numpy(), contents())
        doomed.kill()
        for message in ("NIXL could not", "cannot reach"):
            with pytest.raises(TransportError, match=message):
                orphan.read(PAGES[::-1], PAGES, PAGE)
        local.bytes.zero_()
        healthy.read(PAGES, PAGES, PAGE)
        assert healthy.name == "nixl" and np.array_equal(local.bytes.numpy(), contents())


def test_a_wrong_endpoint_reads_nothing(cpu_exporter, local, emulated, caplog):
    real = cpu_exporter.endpoints["whole"]

    def connect_with(**changes):
        endpoints = real | {"nixl": altered(real["nixl"], NixlEndpoint, **changes)}
        return contextlib.closing(connect(endpoints, HOST, local, "nixl", 30))

    for changes, message in [
        ({"secret": bytes(32)}, "wrong secret"),
        ({"metadata": b"not an agent's"}, "could not connect"),
        ({"addresses": []}, "describes no memory"),
        ({"addresses": [4096]}, "could not prepare"),
    ]:
        with connect_with(**changes) as reader:
            assert reader.name == "tcp" and message in caplog.text
    with connect_with(part_bytes=2 * NBYTES) as reader:
        with pytest.raises(TransportError, match="could not prepare"):
            reader.read(np.array([0, len(PAGES)]), np.array([0, 1]), PAGE)
        assert not local.bytes.any()
        reader.read(PAGES, PAGES, PAGE)
    assert np.array_equal(local.bytes.numpy(), contents())


def test_without_a_direct_path_the_link_falls_back_and_says_why(
    cpu_exporter, local, emulated, monkeypatch, caplog
):
    monkeypatch.setenv("UCX_PROTO_EMULATION_ENABLE", "n")  # as it is unless UCX_TLS is set
    with cpu_exporter.reader(local, "nixl") as reader:
        assert reader.name == "tcp" and "no direct path" in caplog.text
    monkeypatch.delenv("UCX_TLS")
    assert nixl_agent._ucx_settings("lo")["UCX_PROTO_EMULATION_ENABLE"] == "n"


def test_it_listens_only_on_the_hosts_interface_and_ports_and_leaves_nothing(ucx_path, monkeypatch):
    monkeypatch.setattr(nixl_agent, "_ucx_settings", on_loopback_only(nixl_agent._ucx_settings))
    monkeypatch.delenv("UCX_NET_DEVICES")
    monkeypatch.setenv("UCX_TCP_PORT_RANGE", "")  # so that the exporter's own is undone
    monkeypatch.delenv("UCX_TCP_PORT_RANGE")
    region, ports, before = allocate_region(4096, CPU), range(23100, 23200), listening()
    descriptors = psutil.Process().num_fds()
    with (
        contextlib.closing(Exporter(region, HOST, "nixl", ports=ports)) as exporter,
        contextlib.closing(connect(exporter.endpoints, HOST, region, "nixl", 30)) as reader,
    ):
        opened = listening() - before
        assert reader.name == "nixl" and len(opened) == 3
        assert all(ip == HOST and port in ports for ip, port in opened)
    assert listening() <= before and psutil.Process().num_fds() <= descriptors
    assert "UCX_NET_DEVICES" not in os.environ


def on_loopback_only(ucx_settings):
    def checked(net_devices):
        assert net_devices == "lo"
        return ucx_settings(net_devices)

    return checked


def test_off_loopback_ucx_gets_that_interface_and_the_active_rdma_ports(tmp_path, monkeypatch):
    for port, state in {"mlx5_0/ports/1": "4: ACTIVE", "mlx5_1/ports/1": "1: DOWN"}.items():
        (tmp_path / port).mkdir(parents=True)
        (tmp_path / port / "state").write_text(state + "\n")
    interfaces = {"eth0": "192.0.2.1", "eth1": "192.0.2.7"}
    addresses = {
        name: [SimpleNamespace(family=socket.AF_INET, address=ip)] for name, ip in interfaces.items()
    }
    monkeypatch.setattr(nixl_agent, "_RDMA_DEVICES", tmp_path)
    monkeypatch.setattr(psutil, "net_if_addrs", lambda: addresses)
    chosen = [nixl_agent.devices_for(host) for host in ("127.0.0.2", "192.0.2.7", "0.0.0.0")]
    assert chosen == ["lo", "eth1,mlx5_0:1", "all"]
    with pytest.raises(TransportError, match="no network interface"):
        nixl_agent.devices_for("192.0.2.9")


@needs_nixl
def test_it_is_never_chosen_unasked_or_under_tls(cpu_exporter, local, tmp_path, caplog):
    with contextlib.closing(Exporter(local, HOST)) as exporter:
        assert "nixl" not in exporter.endpoints
    offered = {name: cpu_exporter.endpoints["whole"][name] for name in ("nixl", "tcp")}
    with contextlib.closing(connect(offered, HOST, local, "auto", 30)) as reader:
        assert reader.name == "tcp"
    make_certificates(tmp_path, [], 1, False)
    tls = PeerAccess(None, str(tmp_path)).tls
    with pytest.raises(StartupError, match="has no TLS"):
        Exporter(local, HOST, "nixl", tls)
    with (
        contextlib.closing(Exporter(local, HOST, "tcp", tls)) as secured,
        contextlib.closing(connect(offered | secured.endpoints, HOST, local, "nixl", 30, tls)) as reader,
    ):
        assert reader.name == "tcp" and "has no TLS" in caplog.text


def test_without_the_library_the_exporter_names_the_install_command(local, monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "nixl", None)
    monkeypatch.setattr(nixl_agent, "_bindings", nixl_agent._bindings.__wrapped__)
    with contextlib.closing(Exporter(local, HOST, "nixl")) as exporter:
        assert list(exporter.endpoints) == ["tcp"] and 'pip install ".[nixl]"' in caplog.text
