"""Deployments on a real Ray cluster of three nodes. The tests share one, and leave it as they found it."""

import contextlib
import importlib.util
import itertools
import os
import re
import shutil
import signal
import socket
import subprocess
import threading
import time

import grpc
import psutil
import pytest
from tokenizers import Tokenizer
from typer.testing import CliRunner

from kvrelay.cli.main import app
from kvrelay_common.settings.tenants import key_hash
from kvrelay_proto.errors import RelayError
from tests.integration.ray.loopback_ray import LoopbackRay
from tests.support.clusters import ClusterHandle, greedy_request, wait_until
from tests.support.commands import COMMAND, is_gone
from tests.support.reference import greedy_tokens
from tests.support.small_hub import GATED_MODEL, MODEL, TOKEN, SmallHub
from tests.support.steady_load import SteadyLoad
from tests.support.tiny_mixtures import tiny_mixture
from tests.support.tiny_models import tiny_model

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="Ray is not installed")

CLUSTER_TOKEN = "secret-of-the-cluster"
WORKER = {"CPU": 2, "decoding": 1}
PORTS = range(21000, 21100)
PROMPT = list(range(3, 70))
SERVING = r"at (http://\S+), and over gRPC at (\S+)\.\n"
CLUSTER_FILE = f"""
version: 1
model: {MODEL}
device: cpu
port: 0
grpc_port: 0
port_range: {PORTS[0]}-{PORTS[-1]}
coordinators: 2
split: always
prompt_nodes: 1
decode_nodes: 2
kv_blocks: 256
speculative_config: {{method: none}}  # or a stream could end before it is interrupted
pools:
  prompt:
    resources: {{prefill: 1}}
    kv_blocks: 200
  decode:
    resources: {{decoding: 1}}
"""
# Any queue for a prompt node misses this target. The first command by hand pauses the autoscaler for good.
AUTOSCALING = """--autoscale --ttft-slo-ms 1 --max-prompt-nodes 2 --min-decode-nodes 2 --max-decode-nodes 2
--autoscale-after-seconds 1 --autoscale-idle-seconds 3 --autoscale-pause-seconds 3600"""


class Site:
    """Ray, a hub and a cluster file, and the commands that an operator types there."""

    def __init__(self, ray, hub):
        self.ray, self.hub = ray, hub
        self.file = ray.home / "cluster.yaml"
        self.file.write_text(CLUSTER_FILE)
        self.cache = ray.home / "models"
        # Ray's own processes have none of these.
        self.environment = ray.environment | {
            "HF_ENDPOINT": hub.url,
            "HF_HOME": str(self.cache),
            "HF_TOKEN": TOKEN,
            "KVRELAY_CLUSTER_TOKEN": CLUSTER_TOKEN,
        }
        self.flags = ("--config", self.file, "--ray-address", ray.address)

    def start(self, *arguments, **variables):
        return subprocess.Popen(
            [*COMMAND, *map(str, arguments)],
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            env=self.environment | variables,
        )

    def run(self, *arguments, status=0, **variables):
        process = self.start(*arguments, **variables)
        output = process.communicate()[0]
        assert process.returncode == status and "Traceback" not in output, output
        return output

    def holdings(self, deployment):
        return {name for name in self.ray.call("groups") if name.startswith(f"kvrelay/{deployment}/")}

    def children(self, module):
        found = []
        for process in self.ray.processes():
            with contextlib.suppress(psutil.Error):
                found += [process] * process.cmdline()[-1:].count(f"kvrelay.launch.{module}")
        return found


@pytest.fixture(scope="module")
def site():
    """`prefill` and `decoding` are custom resources. The GPUs exist only in Ray's books."""
    hosts = [{"CPU": 2, "GPU": 2, "prefill": 2}, WORKER, WORKER]
    with LoopbackRay(hosts, CUDA_VISIBLE_DEVICES="5,7") as ray, SmallHub(tiny_model()) as hub:
        yield Site(ray, hub)


@pytest.fixture(scope="module")
def coordinators(site):
    site.output = site.run("serve", *site.flags, "--detach", *AUTOSCALING.split())
    addresses = re.findall(SERVING, site.output)
    assert len(addresses) == 2, site.output
    return [ClusterHandle(*each) for each in addresses]


def until_ready(coordinators, prompt, decode):
    """Returns the nodes, once every coordinator shows these and no others."""
    roles = [("decode", "ready")] * decode + [("prompt", "ready")] * prompt

    def agreed():
        time.sleep(0.2)  # the nodes need the cores
        with contextlib.suppress(RelayError):
            views = [each.nodes() for each in coordinators]
            if all(sorted((n["role"], n["state"]) for n in view.values()) == roles for view in views):
                return views[0]
        return None

    return wait_until(agreed, f"{prompt} + {decode} nodes are ready", 120)


def operate(coordinator, *arguments):
    words = [*map(str, arguments), "--url", coordinator.url]
    return CliRunner().invoke(app, words, catch_exceptions=False).stdout


def answer(coordinator):
    wait = coordinator.inference.GenerateUnary(greedy_request(PROMPT, 8), wait_for_ready=True, timeout=100)
    return list(wait.choices[0].token_ids)


@contextlib.contextmanager
def steady_requests(coordinator):
    expected, outcomes, done = answer(coordinator), [], threading.Event()

    def ask():
        while not done.wait(0.25):
            try:
                outcomes.append(answer(coordinator))
            except grpc.RpcError as error:
                outcomes.append(error)

    thread = threading.Thread(target=ask)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
    assert outcomes and all(each == expected for each in outcomes)


def test_a_detached_deployment_is_placed_as_its_file_says_and_hands_kv_over(site, coordinators):
    for offset, coordinator in enumerate(coordinators):
        route = coordinator.greedy([offset + 100, *PROMPT], 4).route
        assert route.prompt_node == "prompt-0" and route.kv_bytes and not route.decode_prefill_tokens
    nodes = coordinators[0].wait_idle()
    assert {name: node["blocks"]["total"] for name, node in nodes.items()} == {
        "prompt-0": 200,
        "decode-0": 256,
        "decode-1": 256,
    }
    assert nodes["decode-1"]["links"] == {"prompt-0": "shm"}
    groups = site.ray.call("groups")
    assert groups["kvrelay/kvrelay/prompt-0"] == {"state": "CREATED", "bundle": {"CPU": 1, "prefill": 1}}
    assert groups["kvrelay/kvrelay/decode-1"] == {"state": "CREATED", "bundle": {"CPU": 1, "decoding": 1}}
    for node in nodes.values():
        sockets = psutil.Process(node["pid"]).net_connections()
        listening = {each.laddr.port for each in sockets if each.status == psutil.CONN_LISTEN}
        assert len(listening) == 2 and listening <= set(PORTS)
    for process in site.children("node_process") + site.children("coordinator_process"):
        assert not any("_raylet" in each.path for each in process.memory_maps())


def test_all_nodes_get_one_commit_from_one_download_and_no_secret_is_shown(site, coordinators):
    (commit,) = site.hub.commits
    fetched = [path for method, path in site.hub.requests if method == "GET" and "safetensors" in path]
    assert fetched == [f"/{MODEL}/resolve/{commit}/model.safetensors"]
    assert list(site.cache.glob(f"hub/*/snapshots/{commit}/model.safetensors"))

    shown = [site.output, str(coordinators[0].status())]
    logs = [path for path in site.ray.home.glob("ray/session_latest/logs/**/*") if path.is_file()]
    shown += [path.read_text(errors="replace") for path in logs]
    for process in site.ray.processes():
        with contextlib.suppress(psutil.Error):
            shown += [str(process.cmdline()), str(process.environ())]
    assert any("is ready at" in text for text in shown)
    assert not any(secret in text for text in shown for secret in (TOKEN, CLUSTER_TOKEN))


def test_one_autoscaler_adds_a_node_and_its_successor_drains_it(site, coordinators):
    def changes(coordinator):
        decisions = reversed(coordinator.status()["autoscaler"]["decisions"])
        return [(each["action"], each["coordinator"]) for each in decisions if each["action"] != "hold"]

    def named():
        """At the start the younger one may show as acting, until it has read the other's first note."""
        summaries = " ".join(each.status()["autoscaler"]["summary"] for each in coordinators)
        return [each for each in coordinators if f"{each.grpc_address} decides" in summaries]

    (senior,) = wait_until(named, "one gives way to the other")
    place = coordinators.index(senior)
    junior, salts = coordinators[1 - place], itertools.count()
    wait_until(
        lambda: [each.status()["autoscaler"]["state"] for each in (senior, junior)] == ["acting", "standby"],
        "only that one acts",
    )

    def overloaded():
        """Only the one that stands by has traffic."""
        junior.together([greedy_request([7] * 1000, 1, cache_salt=str(next(salts))) for _ in range(24)])
        return changes(junior)

    assert wait_until(overloaded, "it adds a node") == [("add", senior.grpc_address)]
    wait_until(lambda: "kvrelay/kvrelay/prompt-1" in site.holdings("kvrelay"), "Ray has the node")
    psutil.Process(site.ray.call("actors")[f"coordinator-{place}"]).children()[0].kill()
    with steady_requests(junior):
        wait_until(lambda: time.sleep(0.2) or len(changes(junior)) > 1, "it drains the node", 120)
        assert set(until_ready(coordinators, 1, 2)) == {"prompt-0", "decode-0", "decode-1"}
    wait_until(lambda: changes(senior) == changes(junior), "the restarted one has caught up")
    assert changes(senior) == [("add", senior.grpc_address), ("drain", junior.grpc_address)]


def test_a_stream_outlives_its_ray_node_and_the_replacement_waits_for_resources(site, coordinators):
    first = coordinators[0]
    request, victim = greedy_request([200, *PROMPT], 600), first.nodes()["decode-0"]
    operate(first, "role", "decode-1", "prompt")  # so that the stream runs on the victim
    stream = first.inference.Generate(request)
    replies = [next(stream) for _ in range(5)]
    os.kill(victim["pid"], signal.SIGSTOP)  # so that it cannot finish while its host is being found
    assert site.ray.call("remove_host_of", victim["pid"])
    operate(first, "role", "decode-1", "decode")
    replies += stream
    # A prompt node takes the stream over, unless decode-1 has its role back by then.
    assert replies[-1].route.attempts == 2 and replies[-1].route.decode_node in ("prompt-0", "decode-1")
    tokens = [token for reply in replies for token in reply.token_ids]
    assert tokens == list(first.inference.GenerateUnary(request).choices[0].token_ids)

    missing = "waiting for Ray to supply 1 decoding (the cluster has 1, with 0 free)"

    def all_say_so():
        # The Ray nodes share an address, so the second coordinator may have been on the lost one.
        with contextlib.suppress(RelayError, KeyError):
            return all(each.nodes()[victim["id"]]["reason"] == missing for each in coordinators)

    wait_until(all_say_so, "it says what it lacks", 120)
    assert site.ray.call("groups")[f"kvrelay/kvrelay/{victim['id']}"]["state"] == "RESCHEDULING"
    site.ray.call("add_host", WORKER)
    assert until_ready(coordinators, 1, 2)[victim["id"]]["pid"] != victim["pid"]


def test_addresses_and_wanted_nodes_outlive_a_coordinator_its_actor_and_the_supervisor(site, coordinators):
    first, second = coordinators
    expected, before = answer(first), until_ready(coordinators, 1, 2)
    operate(first, "role", "decode-1", "prompt")
    actors = site.ray.call("actors")
    (first_child,) = psutil.Process(actors["coordinator-0"]).children()
    (second_child,) = psutil.Process(actors["coordinator-1"]).children()
    for pid in (actors["supervisor"], first_child.pid, actors["coordinator-1"]):
        os.kill(pid, signal.SIGKILL)
    wait_until(lambda: is_gone(first_child) and is_gone(second_child), "both coordinators have gone")

    after = until_ready(coordinators, 2, 1)
    assert [node["pid"] for node in after.values() if node["pid"] != before[node["id"]]["pid"]] == []
    assert [answer(each) for each in coordinators] == [expected, expected]
    wait_until(lambda: second.status()["wanted_prompt_nodes"] == 2, "the role is remembered")
    wait_until(lambda: second.status()["autoscaler"]["state"] == "paused", "so is the autoscaler's pause")
    operate(second, "role", "decode-1", "decode")
    until_ready(coordinators, 1, 2)


def waiting_for_room(coordinator):
    names = [name for name, node in coordinator.nodes().items() if "1 decoding" in node.get("reason", "")]
    return names if len(names) == 1 else None


def test_drain_scale_and_rollout_fail_no_request(site, coordinators):
    first, second = coordinators
    with steady_requests(second):
        operate(first, "drain", "decode-1")
        wait_until(lambda: "kvrelay/kvrelay/decode-1" not in site.holdings("kvrelay"), "it frees its place")
        assert "replaced by decode-2" in operate(second, "rollout", "decode-0")

        operate(first, "scale", "--decode", 3, "--no-wait")
        # There is room for one of the two, and Ray may place either.
        (waiting,) = wait_until(lambda: waiting_for_room(second), "one waits")
        assert site.ray.call("groups")[f"kvrelay/kvrelay/{waiting}"]["state"] == "PENDING"
        operate(second, "scale", "--decode", 2)
    assert set(until_ready(coordinators, 1, 2)) == {"prompt-0", "decode-2", "decode-3", "decode-4"} - {
        waiting
    }
    assert len(site.holdings("kvrelay")) == 5 and len(site.children("node_process")) == 3


def test_a_new_model_is_applied_with_no_spare_place_though_the_supervisor_restarts(site, coordinators):
    """Both places for decode nodes are taken, so an old node must make room."""
    first, second = coordinators
    model, before = tiny_model(seed=1), site.children("node_process") + site.children("coordinator_process")
    old, new = (
        Tokenizer.from_file(str(model / "tokenizer.json")).decode(greedy_tokens(each, PROMPT, 8))
        for each in (tiny_model(), model)
    )
    changed = site.ray.home / "changed.yaml"
    text = CLUSTER_FILE.replace(MODEL, str(model)).replace("prompt_nodes: 1", "prompt_nodes: 0")
    changed.write_text(f"{text}autoscale: false\n")  # or it might add a prompt node afterwards
    flags = ("apply", "--config", changed, "--url", second.url)
    with SteadyLoad(first, PROMPT, 8) as load, site.start(*flags) as command:
        shown = "".join(itertools.takewhile(lambda line: "Starting decode-" not in line, command.stdout))
        os.kill(site.ray.call("actors")["supervisor"], signal.SIGKILL)
        shown += command.stdout.read()
        assert command.wait() == 0 and "Draining an old" in shown, shown
        assert load.next_texts() == {new}
    for texts in load.texts.values():
        assert texts == sorted(texts, key=[old, new].index) and old in texts
    assert all(map(is_gone, before)) and answer(second) == greedy_tokens(model, PROMPT, 8)
    assert len(until_ready(coordinators, 0, 2)) + 2 == len(site.holdings("kvrelay"))
    assert "Nothing to change." in site.run(*flags)


def test_down_lets_streams_finish_and_leaves_nothing(site, coordinators):
    """It ends the shared deployment, so it is the last that uses it."""
    assert "already has a deployment" in site.run("serve", *site.flags, status=1)
    processes = site.children("node_process") + site.children("coordinator_process")
    stream = coordinators[0].inference.Generate(greedy_request([201, *PROMPT], 1900))
    replies = [next(stream)]
    assert "Removed kvrelay" in site.run("down", *site.flags)
    replies += stream
    assert sum(len(reply.token_ids) for reply in replies) == 1900
    assert len(processes) >= 4 and all(map(is_gone, processes))
    wait_until(lambda: not site.ray.call("actors") and not site.ray.call("groups"), "Ray holds nothing")
    assert "no deployment called 'kvrelay'" in site.run("down", *site.flags, status=1)


def test_a_gated_or_missing_model_stops_the_start_and_names_the_host(site):
    flags = (*site.flags, "--deployment", "refused", "--coordinators", 1, "--prompt-nodes", 0)
    error = site.run("serve", GATED_MODEL, *flags, "--decode-nodes", 1, status=1).splitlines()[-1]
    assert f"decode-0 did not start: on {socket.gethostname()} (127.0.0.1)" in error and "is gated" in error
    assert (
        sum(path.startswith(f"/{GATED_MODEL}") and "safetensors" in path for _, path in site.hub.requests)
        == 1
    )
    assert not site.holdings("refused")

    asked = len(site.hub.requests)
    error = site.run("serve", "tests/other", *flags, status=1, HF_HUB_OFFLINE="1").splitlines()[-1]
    assert f"on {socket.gethostname()}: unknown model" in error and len(site.hub.requests) == asked


def test_a_start_that_lacks_resources_stays_pending_and_goes_with_its_command(site):
    flags = ("--deployment", "pending", "--coordinators", 1, "--prompt-nodes", 0, "--decode-nodes", 1)
    pools = "{decode: {resources: {cpu: 3, fast_disk: 1}}}"
    with site.start("serve", tiny_model(), *site.flags, *flags, "--pools", pools) as command:
        try:
            line = next(line for line in command.stdout if "waiting for Ray" in line)
            assert "3 CPU on one host" in line and "1 fast_disk (the cluster has 0, with 0 free)" in line
            assert site.ray.call("groups")["kvrelay/pending/decode-0"]["state"] == "PENDING"
        finally:
            command.kill()
    wait_until(lambda: not site.holdings("pending"), "its requests are withdrawn")
    wait_until(lambda: not site.children("coordinator_process"), "its coordinator has gone")


def test_made_secrets_teams_and_the_weights_digest_outlive_the_coordinator_and_every_node(site, tmp_path):
    folder = shutil.copytree(tiny_model(), tmp_path / "model")
    flags = ("--deployment", "weights", "--coordinators", 1, "--prompt-nodes", 0, "--decode-nodes", 1)
    (teams := tmp_path / "teams.yaml").write_text(f"teams: {{search: {{keys: ['{key_hash('s')}']}}}}")
    flags += ("--api-server-count", 2, "--tenants", teams)
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(site.environment, "KVRELAY_CLUSTER_TOKEN")
        output = site.run(
            "serve", folder, *site.flags, *flags, "--max-restarts", 0, "--api-key", "k", "--detach"
        )
    cluster = ClusterHandle(*re.findall(SERVING, output)[0])

    def node():
        time.sleep(0.2)
        with contextlib.suppress(RelayError, KeyError):
            return cluster.nodes()["decode-0"]
        return {"reason": ""}

    try:
        pid = node()["pid"]
        teams.unlink()  # the next coordinator must not need it
        cluster.inference.GenerateUnary(greedy_request(PROMPT, 2), metadata=[("authorization", "Bearer s")])
        shutil.copyfile(tiny_model(seed=1) / "model.safetensors", folder / "new")
        (folder / "new").replace(folder / "model.safetensors")
        (coordinator,) = site.children("coordinator_process")
        coordinator.kill()
        os.kill(pid, signal.SIGTERM)  # which restarts it, and is no crash
        wait_until(lambda: "Put the cluster's weights back" in node()["reason"], "the node is refused", 120)
        assert node()["state"] == "failed"
        assert [team["name"] for team in cluster.status()["teams"]] == ["default", "search"]
    finally:
        cluster.channel.close()
        site.run("down", *site.flags, "--deployment", "weights", "--now")


def test_a_node_spans_two_ray_hosts_and_restarts_whole_when_a_far_rank_dies(site):
    flags = ("--deployment", "wide", "--coordinators", 1, "--prompt-nodes", 0, "--decode-nodes", 1)
    layout = ("--data-parallel-size", 2, "--nnodes", 2, "--pools", "{decode: {resources: {decoding: 0}}}")
    output = site.run("serve", tiny_mixture(), *site.flags, *flags, *layout, "--split", "never", "--detach")
    cluster = ClusterHandle(*re.findall(SERVING, output)[0])
    try:
        expected = greedy_tokens(tiny_mixture(), PROMPT, 8)
        first, far = (psutil.Process(cluster.nodes()[name]["pid"]) for name in ("decode-0", "decode-0.dp1"))
        raylets = [next(each for each in rank.parents() if each.name() == "raylet") for rank in (first, far)]
        assert raylets[0] != raylets[1] and answer(cluster) == expected
        far.kill()
        wait_until(lambda: is_gone(first), "the first host's rank has gone too")
        assert "rank 1: it was killed" in wait_until(
            lambda: cluster.nodes()["decode-0"]["reason"].partition("failed: ")[2], "the cause is shown"
        )
        until_ready([cluster], prompt=0, decode=2)
        assert answer(cluster) == expected
    finally:
        cluster.channel.close()
        site.run("down", *site.flags, "--deployment", "wide", "--now")
    wait_until(lambda: not site.holdings("wide") and not site.children("node_process"), "nothing is left")


def test_two_gpu_actors_of_a_host_take_different_cards_and_see_both(site):
    seen = sorted(site.ray.call("devices_of_gpu_actors", 2))
    assert seen == [["cuda:0", "5,7"], ["cuda:1", "5,7"]]
