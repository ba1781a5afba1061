"""serve, coordinator, node, status and prefix, as an operator runs them."""

import json
import os
import select
import signal
import socket
import urllib.error
import urllib.request
from pathlib import Path

import psutil
import pytest

from kvrelay.api import admin_client
from kvrelay.launch import placement
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto.errors import Reason, StartupError
from tests.support.clusters import TINY_BLOCK_BYTES, wait_until
from tests.support.commands import Background, is_gone, kvrelay, kvrelay_here
from tests.support.in_process import refused
from tests.support.reference import greedy_tokens
from tests.support.tiny_models import tiny_model

FREE_PORTS = ("--port", 0, "--grpc-port", 0)
SMALL = ("--device", "cpu", "--kv-blocks", 64)


def health(url):
    try:
        return urllib.request.urlopen(f"{url}/health").status
    except urllib.error.HTTPError as error:
        return error.code


def shared_memory_names():
    return {path.name for path in Path("/dev/shm").glob("*kv*")}


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "killed"])
def test_serve_leaves_nothing_behind(ending):
    with Background("serve", tiny_model(), *FREE_PORTS, *SMALL, "--split", "Always") as serve:
        cluster = serve.cluster()
        assert health(cluster.url) == 200
        assert cluster.greedy([5, 6], 3).route.transport == "shm"
        children = psutil.Process(serve.process.pid).children(recursive=True)
        assert {child.pid for child in children} >= {
            cluster.status()["pid"],
            *(node["pid"] for node in cluster.nodes().values()),
        }
        assert not any("triton" in each.path for child in children for each in child.memory_maps())
        os.killpg(serve.process.pid, ending)
        assert serve.process.wait() == (0 if ending == signal.SIGINT else -ending)
        wait_until(lambda: all(map(is_gone, children)), "the nodes have exited")
        assert "Traceback" not in serve.process.stderr.read()
    assert not shared_memory_names()


def test_processes_started_one_by_one_make_a_cluster():
    model = tiny_model()
    with Background("coordinator", model, *FREE_PORTS, "--split", "always") as coordinator:
        cluster = coordinator.cluster()
        assert health(cluster.url) == 503
        joining = (model, *SMALL, "--join", cluster.grpc_address, "--threads", 1)
        with (
            Background("node", *joining, "--role", "prompt", "--advertise-host", "localhost") as prompt,
            Background(
                "node", *joining, "--role", "decode", "--cluster-id", 7, "--join", cluster.grpc_address
            ),
        ):
            wait_until(
                lambda: [n["state"] for n in cluster.nodes().values()] == ["ready"] * 2, "both join", 200
            )
            assert (cluster.nodes()["decode-0"]["cluster_id"], health(cluster.url)) == (7, 200)
            result = cluster.greedy([9, 8, 7], 6)
            assert list(result.choices[0].token_ids) == greedy_tokens(model, [9, 8, 7], 6)
            assert (result.route.kv_bytes, result.route.decode_prefill_tokens) == (TINY_BLOCK_BYTES, 0)
            prompt.process.terminate()
            assert prompt.process.wait() == 0
            wait_until(lambda: cluster.nodes()["prompt-0"]["state"] == "dead", "it has left")
            assert cluster.greedy([9, 8, 7], 6).route.reason == "no prompt node is ready"
        wait_until(lambda: health(cluster.url) == 503, "health notices")


def test_status_and_prefix(tiny_cluster, tmp_path):
    url, saved = ("--url", tiny_cluster.url), tmp_path / "prefix.txt"
    text = "You answer [bold]briefly[/bold].\nYou never guess, and you say when you do not know.\n"
    saved.write_bytes(text.replace("\n", "\r\n").encode("utf-16"))
    from_file = json.loads(kvrelay_here("prefix", "preload", "--file", saved, "--id", 40, "--json", *url))
    assert "41" in kvrelay_here("prefix", "preload", text, "--id", 41, *url)
    listed = json.loads(kvrelay("prefix", "list", "--json", KVRELAY_URL=tiny_cluster.url).stdout)["prefixes"]
    assert listed == [from_file, from_file | {"prefix_id": 41}]

    nodes = json.loads(kvrelay_here("status", "--json", *url))["nodes"]
    assert [(node["id"], node["role"], node["state"]) for node in nodes] == [
        ("prompt-0", "prompt", "ready"),
        ("decode-0", "decode", "ready"),
    ]
    for node in nodes:
        assert node["blocks"]["pinned"] * 16 == from_file["pinned_tokens"] > 0
        assert all(type(node[key]) is int for key in ("pid", "running", "waiting", "kv_bytes_sent"))
    assert "prompt-0 -> decode-0: shm" in kvrelay("status", *url).stdout

    for number in (40, 41):
        kvrelay_here("prefix", "release", number, *url)
    assert kvrelay("prefix", "release", 41, *url).returncode == 1
    assert [node["blocks"]["pinned"] for node in tiny_cluster.wait_idle().values()] == [0, 0]


def test_operations_go_to_the_first_coordinator_that_answers(tiny_cluster, monkeypatch):
    monkeypatch.setattr(admin_client, "_PROBE_SECONDS", 1)
    with socket.socket() as dead, socket.create_server(("127.0.0.1", 0)) as frozen:
        dead.bind(("127.0.0.1", 0))
        dead_url, frozen_url = (f"127.0.0.1:{each.getsockname()[1]}" for each in (dead, frozen))
        admin = admin_client.AdminClient(f"{dead_url}, {frozen_url},{tiny_cluster.url},")
        with refused(Reason.UNKNOWN_NODE):
            admin.call("POST", "/admin/nodes/decode-9/drain")
        with frozen.accept()[0] as asked:
            assert asked.recv(100).startswith(b"GET /health")
        assert admin.status()["serving"]
        assert not select.select([frozen], [], [], 0)[0]
        with refused(Reason.NOT_SERVING, "none of the 2 coordinators"):
            admin_client.AdminClient(f"{dead_url},{dead_url}").status()
    with refused(Reason.BAD_REQUEST, "--url"):
        admin_client.AdminClient(" ,")


def test_what_cannot_start_names_the_fix(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port, model = taken.getsockname()[1], tiny_model()
        for arguments, words in [
            (("serve", model, "--port", port, "--grpc-port", 0), "--port"),
            (("serve", model, "--port", 0, "--grpc-port", port), "--grpc-port"),
            (("serve", tmp_path / "nothing", *FREE_PORTS), "unknown model"),
            (("serve", tmp_path, *FREE_PORTS), "no config.json"),
            (("serve", "qwen3-8b", *FREE_PORTS), "--load-format dummy"),
            (("serve", model, "--block-size", 24), "16, 32, 64 or 128"),
            (("serve", model, *FREE_PORTS, "--prompt-nodes", 0, "--kv-blocks", 10**10), "memory is left for"),
            (("node", model, "--role", "both"), "prompt or decode"),
            (("node", model, "--role", "decode", "--join", "http://127.0.0.1:1"), "HOST:GRPC_PORT"),
        ]:
            failed = kvrelay(*arguments)
            assert failed.returncode == 1 and "Traceback" not in failed.stderr
            assert words in failed.stderr.splitlines()[-1]
    assert "kvrelay serve" in kvrelay("status", "--url", f"http://127.0.0.1:{port}").stderr
    assert "--split is 'often'" in kvrelay("serve", model, KVRELAY_SPLIT="often").stderr


def test_a_misspelt_setting_names_the_nearest():
    with pytest.raises(StartupError, match="'kv_blocks'"):
        read_settings(kv_block=3)


@pytest.mark.parametrize(
    ("gpus", "counts", "sizes"),
    [
        (0, {}, (1, 1)),
        (0, {"prompt_nodes": 0}, (0, 1)),
        (1, {}, (0, 1)),
        (1, {"prompt_nodes": 1}, (1, 1)),
        (5, {}, (2, 3)),
        (8, {"decode_nodes": 6}, (2, 6)),
    ],
)
def test_default_pool_sizes(gpus, counts, sizes):
    assert placement.pool_sizes(read_settings(**counts), gpus) == sizes


def test_nodes_divide_the_cores_and_a_cards_memory(monkeypatch):
    monkeypatch.setattr(placement, "usable_cores", lambda: 8)
    monkeypatch.setattr(placement, "usable_gpus", lambda settings: 2)
    monkeypatch.setattr(placement.cuda_driver, "device_memory", lambda index: ((1000, 600)[index], 1000))
    settings = read_settings(prompt_nodes=1, decode_nodes=2, gpu_memory_utilization=0.9)
    engines = [plan.engine for plan in placement.plan_nodes(settings, "127.0.0.1:1")]
    assert [(each.device, each.memory_budget_bytes, each.threads) for each in engines] == [
        ("cuda:0", 450, 3),
        ("cuda:1", 600, 3),
        ("cuda:0", 450, 2),
    ]
