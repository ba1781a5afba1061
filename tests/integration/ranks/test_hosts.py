"""A node that spans hosts: on loopback with threads for ranks, and by hand in two network namespaces."""

import asyncio
import functools
import json
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

from kvrelay.cli.host_flags import check_host_flags
from kvrelay.tools.certificates import make_certificates
from kvrelay_common import tls
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto.errors import NodeFault, StartupError
from node_runtime.distributed import group
from node_runtime.distributed.hosts import OtherHosts, run_host
from node_runtime.distributed.node_ranks import start_node_ranks
from node_runtime.settings import EngineSettings, HostSettings
from tests.integration.access.namespaces import on, two_hosts
from tests.integration.ranks.hosts_scenario import REQUESTS
from tests.support.family_checks import SCORED, SETTINGS, SHORT, assert_right
from tests.support.in_process import random_prompt, until
from tests.support.layouts import checkpoint, settings_of
from tests.support.reference import greedy_tokens
from tests.support.tensor_parallel_nodes import serve_replica, workers_on_threads
from tests.support.tiny_models import tiny_model


class TwoHosts:
    """The first waits for the second, which `join` starts."""

    def __init__(self, lab, layout, **host):
        self.lab, self.ranks, self.drains, self._reports = lab, [], [], {}
        self.engine = EngineSettings(**SETTINGS, **settings_of(layout), nnodes=2, threads=1)
        self.host = HostSettings(
            role="decode", join=(lab.coordinator.grpc_address,), master_addr="127.0.0.1", **host
        )
        self.first = self._spawn(self._run_first())

    async def join(self, engine=None, **host):
        await until(lambda: self._reports, "the first host listens")
        host = self.host.replace(**{"node_rank": 1, "master_port": self._reports["master_port"], **host})
        return self._spawn(run_host(engine or self.engine, host, self._start, self.drains.append))

    async def until_ready(self):
        clients = self.lab.coordinator.registry.clients
        await until(lambda: clients and all(each.ready for each in clients.values()), "the node is ready")

    def _start(self, *settings):
        self.ranks.append(workers_on_threads(self.lab.folder, *settings))
        return self.ranks[-1]

    async def _run_first(self):
        start = functools.partial(workers_on_threads, self.lab.folder)
        async with (
            OtherHosts.gather(self.engine, self.host, self._reports.update) as others,
            start_node_ranks(self.engine, self.host, start, others) as ranks,
        ):
            await ranks.supervise(serve_replica(self.lab.folder, self.engine, self.host, ranks))

    def _spawn(self, work):
        task = asyncio.create_task(work)
        self.lab._stack.push_async_callback(asyncio.gather, task, return_exceptions=True)
        self.lab._stack.callback(task.cancel)
        return task


@pytest.fixture(autouse=True)
def brief_collectives(monkeypatch):
    monkeypatch.setattr(group, "_JOIN_TIMEOUT", timedelta(seconds=60))  # a stuck thread would outlive pytest


async def assert_serves(lab, count):
    prompts = [random_prompt(SHORT, index) for index in range(count)]
    results = await asyncio.gather(*(lab.greedy(prompt, 4, **SCORED) for prompt in prompts))
    for prompt, result in zip(prompts, results, strict=True):
        assert_right(lab.folder, prompt, result, 4)
    return {result.route.decode_node for result in results}


async def test_replicas_on_two_hosts_serve_and_either_host_can_drain_the_node(lab):
    lab.folder = checkpoint("qwen3-moe")
    await lab.start_coordinator(split="never")
    hosts = TwoHosts(lab, "d2 t2 experts")
    second = await hosts.join(role="prompt", join=())  # it takes these from the first
    await hosts.until_ready()
    assert await assert_serves(lab, 3) == {"decode-0", "decode-0.dp1"}
    hosts.drains[0]()
    await asyncio.gather(hosts.first, second)


async def test_only_a_host_with_the_secret_and_the_same_flags_joins_and_its_ranks_death_ends_both(lab):
    await lab.start_coordinator(split="never", cluster_token="secret")
    hosts = TwoHosts(lab, "p2 t2", cluster_token="secret")
    for wrong, words in (
        ({"cluster_token": "guess"}, "cluster token"),
        ({"engine": hosts.engine.replace(kv_blocks=99)}, "its --kv-blocks is 99, not 1024"),
        ({"node_rank": 2}, "--node-rank 2"),
    ):
        with pytest.raises(StartupError, match=f"refused this host.*{words}"):
            await (await hosts.join(**wrong))
    second = await hosts.join()
    await hosts.until_ready()
    await assert_serves(lab, 1)
    hosts.ranks[-1].kill()
    for task, words in ((hosts.first, "the host 127.0.0.1 failed: rank"), (second, "the node has failed")):
        with pytest.raises(NodeFault, match=words):
            await task
    assert all(each.why_ended.done() for each in hosts.ranks)


async def test_hosts_join_over_mutual_tls(tmp_path):
    make_certificates(tmp_path)
    engine, reports = EngineSettings(tensor_parallel_size=2, nnodes=2), {}
    host = HostSettings(role="decode", master_addr="127.0.0.1", cluster_token="secret", tls_dir=str(tmp_path))
    waiting = asyncio.create_task(OtherHosts.gather(engine, host, reports.update).__aenter__())
    await until(lambda: reports, "the first host listens")
    assert await asyncio.to_thread(tls.speaks_tls, f"127.0.0.1:{reports['master_port']}")
    second = host.replace(node_rank=1, master_port=reports["master_port"])
    with pytest.raises(StartupError, match="its --dtype is float16"):  # so it was heard
        await run_host(engine.replace(dtype="float16"), second, None, None)
    waiting.cancel()
    await asyncio.gather(waiting, return_exceptions=True)


@pytest.mark.parametrize(
    ("settings", "node_rank", "master_addr", "words"),
    [
        ({}, 1, "", "must be below --nnodes"),
        ({"nnodes": 2}, 0, "", "needs --master-addr"),
        ({"nnodes": 2}, 1, "192.0.2.1", "KVRELAY_CLUSTER_TOKEN"),
        ({"nnodes": 2, "cluster_token": "secret"}, 1, "192.0.2.1", "cannot reach --host 127.0.0.1"),
    ],
)
def test_wrong_flags_are_named(settings, node_rank, master_addr, words):
    with pytest.raises(StartupError, match=words):
        check_host_flags(read_settings(**settings), node_rank, master_addr)


def test_a_node_spans_two_network_namespaces_and_fails_when_they_are_cut_apart(tmp_path, monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # torch's threads spin when the cores are shared
    monkeypatch.delenv("GLOO_SOCKET_IFNAME", raising=False)  # which ranks in this process have set
    references = json.dumps([greedy_tokens(tiny_model(), *request) for request in REQUESTS])
    log = tmp_path / "log"
    with two_hosts() as hosts, log.open("w") as output:
        program = [sys.executable, "-m", "tests.integration.ranks.hosts_scenario", hosts.far, references]
        root = Path(__file__).parents[3]
        subprocess.run([*on(hosts.near), *program], cwd=root, stdout=output, stderr=output, timeout=240)
    assert "spanned\n" in log.read_text(), log.read_text()
