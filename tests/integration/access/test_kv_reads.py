"""Who may read a pool's bytes."""

import contextlib
import dataclasses
import os
import socket
import stat
import sys
import threading

import numpy as np
import pytest
import torch

from kvrelay_common.tls import MutualTls
from node_runtime.kv_transfer.transports import (
    Exporter,
    TransportError,
    TransportTimeout,
    allocate_region,
    connect,
    frames,
)
from node_runtime.kv_transfer.transports.connection import TlsConnection
from node_runtime.kv_transfer.transports.tcp import TcpEndpoint
from node_runtime.memory.shared_memory import find_shared

HOST, CPU = "127.0.0.1", torch.device("cpu")
PAGES, PAGE_BYTES = 300, 40_000


@contextlib.contextmanager
def exported(tls=None):
    region = allocate_region(PAGES * PAGE_BYTES, CPU)
    region.parts[0].random_()
    with contextlib.closing(Exporter(region, HOST, tls=tls)) as exporter:
        yield region, exporter.endpoints


def changed(endpoints, **fields):
    return {"tcp": frames.encode(dataclasses.replace(frames.decode(endpoints["tcp"], TcpEndpoint), **fields))}


def test_tcp_reads_need_both_the_certificate_and_the_secret(certs, other_certs):
    ours, local = MutualTls(certs), allocate_region(PAGES * PAGE_BYTES, CPU)
    trusting_stranger = MutualTls(other_certs)
    trusting_stranger.dialling.load_verify_locations(certs / "ca.pem")
    with exported(ours) as (region, endpoints):
        for tls in (None, MutualTls(other_certs), trusting_stranger):
            with pytest.raises(TransportError):
                connect(endpoints, HOST, local, "tcp", 30, tls)
        with pytest.raises(TransportError, match="wrong secret"):
            connect(changed(endpoints, secret=bytes(32)), HOST, local, "tcp", 30, ours)
        with contextlib.closing(connect(endpoints, HOST, local, "tcp", 30, ours)) as reader:
            for seed in range(2):
                order = np.random.default_rng(seed).permutation(PAGES)
                reader.read(order, np.arange(PAGES), PAGE_BYTES)
                assert torch.equal(local.parts[0].view(PAGES, -1), region.parts[0].view(PAGES, -1)[order])
    with exported() as (_, plain), pytest.raises(TransportError):
        connect(plain, HOST, local, "tcp", 30, ours)


def test_a_silent_tls_peer_times_out_and_a_wait_can_be_interrupted(certs):
    tls = MutualTls(certs)
    with exported(tls) as (region, endpoints), socket.create_server((HOST, 0)) as silent:
        with pytest.raises(TransportTimeout):
            connect(changed(endpoints, port=silent.getsockname()[1]), HOST, region, "tcp", 0.1, tls)
        with contextlib.closing(
            TlsConnection(socket.create_connection(silent.getsockname()), 3600, tls.accepting)
        ) as connection:
            threading.Timer(0.05, connection.interrupt).start()
            assert not connection.await_more()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux names a socket's peer")
def test_shared_memory_is_private_to_its_owner(monkeypatch):
    with exported() as (region, endpoints):
        file = os.fstat(find_shared(region.parts[0]).descriptor)
        assert (stat.S_IMODE(file.st_mode), file.st_nlink) == (0o600, 0)
        with contextlib.closing(connect(endpoints, HOST, region)) as reader:
            assert reader.name == "shm"
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)  # the exporter is now another user's
        with contextlib.closing(connect(endpoints, HOST, region)) as reader:
            assert reader.name == "tcp"
