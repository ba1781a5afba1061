"""What is asked of Ray for hosts that this machine cannot stand in for."""

import pytest

from kvrelay.launch.ray_cluster.deployment_spec import Host, make_spec, shortage
from kvrelay_common.settings.cluster import ServeSettings
from kvrelay_proto.errors import StartupError

HEAD = Host("10.0.0.1", {"CPU": 4, "node:__internal_head__": 1}, {"CPU": 4})
WORKERS = [Host(f"10.0.0.{number}", {"CPU": 8, "GPU": 4}, {"CPU": 1, "GPU": 1}) for number in (2, 3)]


def drawn(hosts=(*WORKERS, HEAD), **settings):
    return make_spec(ServeSettings(**{"model": "/models/m", "host": "0.0.0.0", **settings}), hosts)


def test_the_clusters_gpus_are_divided_between_the_pools():
    blueprint = drawn(pools={"decode": {"resources": {"CPU": 0, "GPU": 0.5}}})
    settings = blueprint.settings
    assert (settings.device, settings.prompt_nodes, settings.decode_nodes) == ("cuda", 4, 4)
    assert [blueprint.bundle(role) for role in ("prompt", "decode")] == [{"CPU": 1, "GPU": 1}, {"GPU": 0.5}]
    assert drawn(device="npu").bundle("decode") == {"CPU": 1, "NPU": 1}
    assert drawn(device="cpu").bundle("decode") == {"CPU": 1}


def test_coordinators_are_tied_to_different_hosts_from_the_head_on():
    bundles = [list(drawn().bundle("coordinator", number)) for number in range(3)]
    assert bundles == [["node:__internal_head__"], ["node:10.0.0.2"], ["node:10.0.0.3"]]


def test_nodes_listen_where_other_hosts_reach_them_or_else_on_loopback():
    assert drawn().node_address("10.0.0.2") == "10.0.0.2"
    alone = drawn([HEAD], host="127.0.0.1")
    assert alone.node_address("10.0.0.1") == "127.0.0.1"
    for refused in (lambda: alone.node_address("10.0.0.2"), lambda: drawn(host="127.0.0.1")):
        with pytest.raises(StartupError, match=r"Use --host 0\.0\.0\.0"):
            refused()


def test_secrets_stay_out_of_its_text(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hunter2")
    assert "hunter" not in repr(drawn(cluster_token="hunter3"))


@pytest.mark.parametrize(
    ("bundle", "lacking"),
    [
        ({"CPU": 1, "GPU": 1}, ""),
        ({"CPU": 1, "NPU": 1}, "1 NPU (the cluster has 0, with 0 free)"),
        ({"CPU": 5}, "5 CPU on one host (the cluster has 20, with 6 free)"),
        ({"CPU": 4, "GPU": 1}, "4 CPU and 1 GPU on one host"),
        ({"node:10.0.0.9": 0.001}, "the host 10.0.0.9"),
    ],
)
def test_a_shortage_names_what_is_missing(bundle, lacking):
    assert shortage(bundle, [HEAD, *WORKERS]).removeprefix("waiting for Ray to supply ") == lacking


def test_a_node_that_spans_hosts_waits_for_room_on_each():
    hosts = [Host(name, {"GPU": 8}, {"GPU": free}) for name, free in (("a", 8), ("b", 7), ("c", 8))]
    assert not shortage({"GPU": 8}, hosts, 2)
    assert shortage({"GPU": 8}, hosts, 3).endswith("8 GPU on each of 3 hosts (there is room on 2)")
