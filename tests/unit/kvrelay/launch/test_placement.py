"""How tensor-parallel sizes are set, refused and given devices, here and on Ray."""

import dataclasses
import subprocess
import sys

import pytest

from kvrelay.launch import placement
from kvrelay.launch.ray_cluster.deployment_spec import shortage
from kvrelay.launch.requirements import require
from kvrelay_common.parallel import ParallelLayout
from kvrelay_common.settings.cluster import read_settings
from kvrelay_proto.errors import StartupError
from tests.integration.cluster.test_scaling import launched, scale
from tests.support.commands import kvrelay
from tests.support.in_process import until
from tests.support.tiny_models import tiny_model
from tests.unit.kvrelay.launch.test_deployment_spec import WORKERS, drawn

UNEQUAL = {"prompt_tensor_parallel_size": 4, "decode_tensor_parallel_size": 2}


@pytest.fixture
def cards(monkeypatch):
    def have(count):
        monkeypatch.setattr(placement, "usable_gpus", lambda settings: count)

    monkeypatch.setattr(placement, "usable_cores", lambda: 16)
    monkeypatch.setattr(
        placement.cuda_driver, "device_memory", lambda index: (500 if index == 5 else 900, 1000)
    )
    return have


def numbers(devices):
    return [int(device.removeprefix("cuda:")) for device in devices]


def test_a_pools_own_size_comes_first():
    settings = read_settings(tensor_parallel_size="2", prompt_tensor_parallel_size=4)
    assert [settings.for_pool(role).tensor_parallel_size for role in ("prompt", "decode")] == [4, 2]
    assert [settings.roles_with_layout(ParallelLayout(size)) for size in (1, 2, 4)] == [
        (),
        ("decode",),
        ("prompt",),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"tensor_parallel_size": 0}, "--tensor-parallel-size is 0"),
        ({"decode_tensor_parallel_size": "two"}, "--decode-tensor-parallel-size is 'two'"),
        ({"pools": {"decode": {"tensor_parallel_size": 2}}}, "Set decode_tensor_parallel_size at the top"),
        (
            {"backend": "trtllm", "prompt_tensor_parallel_size": 2},
            "Leave --prompt-tensor-parallel-size 2 out",
        ),
    ],
)
def test_bad_settings(settings, message):
    with pytest.raises(StartupError, match=message):
        require(read_settings(**settings))


@pytest.mark.parametrize("command", [("serve", "--port", 0, "--grpc-port", 0), ("node", "--role", "decode")])
def test_a_size_that_does_not_divide_the_model_is_refused_before_its_weights_are_needed(tmp_path, command):
    for name in ("config.json", "tokenizer.json"):
        (tmp_path / name).write_bytes((tiny_model() / name).read_bytes())
    done = kvrelay(*command, tmp_path, "--device", "cpu", "--decode-tensor-parallel-size", 3)
    assert done.returncode == 1
    assert "--decode-tensor-parallel-size 3 cannot be used" in done.stderr and "[1, 2, 4]" in done.stderr


def test_the_check_loads_no_torch():
    program = "import sys, kvrelay.launch.node_process; sys.exit('torch' in sys.modules)"
    assert subprocess.call([sys.executable, "-c", program]) == 0


@pytest.mark.parametrize(
    ("gpus", "settings", "sizes"),
    [
        (0, UNEQUAL, (1, 1)),
        (2, {"tensor_parallel_size": 2}, (0, 1)),
        (8, {"tensor_parallel_size": 2}, (2, 2)),
        (8, {"tensor_parallel_size": 8}, (0, 1)),
        (6, UNEQUAL, (1, 1)),
        (8, UNEQUAL, (1, 2)),
        (8, {**UNEQUAL, "decode_nodes": 3}, (0, 3)),
    ],
)
def test_default_pool_sizes_count_cards(gpus, settings, sizes):
    assert placement.pool_sizes(read_settings(**settings), gpus) == sizes


def test_each_rank_gets_a_card_of_its_own(cards):
    cards(8)
    engines = [plan.engine for plan in placement.plan_nodes(read_settings(**UNEQUAL), "")]
    assert [(numbers(each.rank_devices), each.memory_budget_bytes, each.threads) for each in engines] == [
        ([0, 1, 2, 3], 900, 2),
        ([4, 5], 500, 2),
        ([6, 7], 900, 2),
    ]
    assert (engines[2].for_rank(1).device, engines[2].for_rank(1).tensor_parallel_size) == ("cuda:7", 2)


def test_a_new_node_needs_a_free_card_for_every_rank(cards):
    cards(6)
    settings, running = read_settings(**UNEQUAL), ["cuda:0", "cuda:1", "cuda:3"]
    assert placement.share_for_another(settings.for_pool("prompt"), running, [], 100) is None
    share = placement.share_for_another(settings.for_pool("decode"), running, [], 100)
    assert numbers(share.devices) == [2, 4]


def test_ranks_share_a_card_only_without_graphs(cards):
    cards(1)
    with pytest.raises(StartupError, match="needs 2 GPUs here, and this machine shows 1"):
        placement.plan_nodes(read_settings(tensor_parallel_size=2), "")
    (plan,) = placement.plan_nodes(read_settings(tensor_parallel_size=2, enforce_eager=True), "")
    assert (numbers(plan.engine.rank_devices), plan.engine.memory_budget_bytes) == ([0, 0], 450)


def test_ray_is_asked_for_all_of_a_nodes_cards_on_one_host():
    blueprint = drawn(**UNEQUAL, pools={"decode": {"resources": {"CPU": 3, "rack": 1}}})
    assert (blueprint.settings.prompt_nodes, blueprint.settings.decode_nodes) == (1, 2)
    assert blueprint.bundle("prompt") == {"CPU": 4, "GPU": 4}
    assert blueprint.bundle("decode") == {"CPU": 6, "GPU": 2, "rack": 1}
    assert "2 GPU on one host" in shortage({"GPU": 2}, WORKERS)  # each has one free
    with pytest.raises(StartupError, match="2 ranks needs a whole GPU"):
        drawn(**UNEQUAL, pools={"decode": {"resources": {"GPU": 0.5}}})
    with pytest.raises(StartupError, match=r"\[1, 2, 4\]"):
        drawn(model=str(tiny_model()), tensor_parallel_size=3)


async def test_scaling_moves_no_node_into_a_pool_of_another_size(lab):
    launcher = await launched(lab, "prompt", "decode")
    launcher.nodes["n0"] = dataclasses.replace(launcher.nodes["n0"], suits=("prompt",))
    await scale(lab, prompt=0, decode=2)
    await until(lambda: "remove n0" in launcher.events, "it has gone")
    assert sorted(launcher.events) == ["add decode", "remove n0"]
