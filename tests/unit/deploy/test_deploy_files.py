"""The files under deploy/ load, and agree with the product and with each other."""

import json
import shlex
import subprocess
from pathlib import Path

import jsonschema
import pytest
import typer
import yaml

from kvrelay.cli.main import app
from kvrelay.launch import node_process
from kvrelay.launch.cluster_file import json_schema, read_cluster_file
from kvrelay.launch.placement import engine_settings
from kvrelay.launch.preflight import check_layout
from kvrelay.launch.ray_cluster.deployment_spec import ACCELERATORS, DeploymentSpec
from kvrelay.tools.doctor.model_sizes import rank_sizes
from kvrelay_common.settings.cluster import ServeSettings
from node_runtime.models.registry import resolve_architecture

DEPLOY = Path(__file__).parents[3] / "deploy"
CLUSTER_FILES = [*sorted(DEPLOY.glob("clusters/*.yaml")), DEPLOY / "kuberay/cluster.yaml"]


def load(name):
    return yaml.safe_load((DEPLOY / name).read_text())


def settings_in(name):
    return ServeSettings(**read_cluster_file(DEPLOY / name))


def flags_of(words):
    """Parses a command line as `kvrelay` would, without running it."""
    return typer.main.get_command(app).commands[words[0]].make_context(words[0], words[1:]).params


def test_the_schema_is_fresh():
    stored = json.loads((DEPLOY / "cluster.schema.json").read_text())
    assert stored == json.loads(json_schema()), "run: kvrelay config schema > deploy/cluster.schema.json"
    jsonschema.Draft202012Validator.check_schema(stored)
    for wrong in ({"kv_block": 1}, {"split": "often"}, {"version": 2}, {"pools": {"decode": {"port": 1}}}):
        assert not jsonschema.Draft202012Validator(stored).is_valid(wrong)


@pytest.mark.parametrize("path", CLUSTER_FILES, ids=lambda path: f"{path.parent.name}/{path.name}")
def test_every_cluster_file_loads_and_fits_the_schema(path):
    jsonschema.validate(load(path), json.loads(json_schema()))
    assert {"model", "prompt_nodes", "decode_nodes"} <= settings_in(path).model_fields_set


QWEN3_235B = {
    "model_type": "qwen3_moe",
    "hidden_size": 4096,
    "num_hidden_layers": 94,
    "num_attention_heads": 64,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "moe_intermediate_size": 1536,
    "max_position_embeddings": 40960,
}
# The family's defaults are this model's sizes.
DEEPSEEK_V3 = {
    "model_type": "deepseek_v3",
    "max_position_embeddings": 163840,
    "quantization_config": {
        "quant_method": "fp8",
        "weight_block_size": [128, 128],
        "activation_scheme": "dynamic",
    },
}


@pytest.mark.parametrize(
    ("name", "config", "card_gib"),
    [("deepseek-v3-h200", DEEPSEEK_V3, 139), ("qwen3-235b-ascend", QWEN3_235B, 60)],
)
def test_a_large_mixture_fills_four_hosts_and_leaves_each_card_room_for_kv(tmp_path, name, config, card_gib):
    (tmp_path / "config.json").write_text(json.dumps(config))
    settings, hosts = settings_in(f"clusters/{name}.yaml"), 0
    spec = DeploymentSpec(settings.model_dump(exclude_unset=True), {}, settings.model, ("head",))
    for role, nodes in (("prompt", settings.prompt_nodes), ("decode", settings.decode_nodes)):
        pool = settings.for_pool(role)
        check_layout(tmp_path, pool.layout)
        assert spec.bundle(role) == {"CPU": 32, ACCELERATORS[settings.device]: 8}
        hosts += nodes * pool.nnodes
        engine = engine_settings(pool, *[settings.device] * 8)
        architecture = resolve_architecture(tmp_path, engine)
        for rank in range(0, pool.layout.replica_ranks, pool.layout.tensor):  # one of each stage
            sizes = rank_sizes(architecture, engine.replace(rank=rank), "bfloat16")
            kv_bytes = 4 * sizes.cache.sizes.blocks_for(settings.max_model_len) * sizes.cache.block_bytes
            assert 20 * 2**30 < sizes.weight_bytes < 0.8 * card_gib * 2**30 - kv_bytes
    assert hosts == 4


def test_kuberay_pods_are_probed_outlast_a_drain_and_have_room_for_nodes():
    job, settings = load("kuberay/rayjob.yaml")["spec"], settings_in("kuberay/cluster.yaml")
    cluster = job["rayClusterSpec"]
    head, worker = (each["template"] for each in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]))
    for pod in (head["spec"], worker["spec"]):
        assert pod["terminationGracePeriodSeconds"] > settings.drain_seconds
        assert pod["enableServiceLinks"] is False
        (container,) = pod["containers"]
        for probe in ("readinessProbe", "livenessProbe"):
            subprocess.run(["sh", "-n", *container[probe]["exec"]["command"][1:]], check=True)

    (ray_head,), (ray_worker,) = head["spec"]["containers"], worker["spec"]["containers"]
    mounted = f"{ray_head['volumeMounts'][0]['mountPath']}/cluster.yaml"
    for command in (shlex.split(job["entrypoint"]), ray_head["lifecycle"]["preStop"]["exec"]["command"]):
        assert str(flags_of(command[1:])["config"]) == mounted
    hook = ray_worker["lifecycle"]["preStop"]["exec"]["command"]
    subprocess.run(["sh", "-n", *hook[1:]], check=True)
    assert node_process.__name__.replace(".", "[.]") in hook[-1]

    limits = ray_worker["resources"]["limits"]
    for pool in (settings.pools.prompt, settings.pools.decode):
        assert pool.resources["CPU"] * limits["nvidia.com/gpu"] <= int(limits["cpu"])
    service = load("kuberay/service.yaml")["spec"]
    assert service["selector"].items() <= head["metadata"]["labels"].items()
    assert [each["port"] for each in service["ports"]] == [settings.port, settings.grpc_port]
    assert f"=={cluster['rayVersion']}" in (DEPLOY / "Dockerfile").read_text()


def test_compose_mounts_files_that_exist_and_outlasts_a_drain():
    services = load("compose/compose.yaml")["services"]
    mounts = {
        target: source
        for service in services.values()
        for source, target, *_ in (volume.split(":") for volume in service["volumes"])
        if source.startswith(".")
    }
    assert [source for source in mounts.values() if not (DEPLOY / "compose" / source).is_file()] == []
    kvrelay = services["kvrelay"]
    settings = settings_in(f"compose/{mounts[str(flags_of(kvrelay['command'])['config'])]}")
    assert int(kvrelay["stop_grace_period"].removesuffix("s")) > settings.drain_seconds
    assert [int(each.split(":")[-1]) for each in kvrelay["ports"]] == [settings.port, settings.grpc_port]
    (job,) = load("compose/prometheus.yml")["scrape_configs"]
    assert job["static_configs"] == [{"targets": [f"kvrelay:{settings.port}"]}]


def test_the_image_is_given_every_package():
    allowed = {
        line[1:] for line in (DEPLOY / "Dockerfile.dockerignore").read_text().split() if line[0] == "!"
    }
    packages = {path.parent.name for path in DEPLOY.parent.glob("*/__init__.py")} - {"tests"}
    assert allowed == {*packages, "proto", "pyproject.toml", "README.md"}
