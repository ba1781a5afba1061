"""Divides this machine's devices, cores and memory among a cluster's nodes."""

from __future__ import annotations

import importlib.util
import itertools
import math
import runpy
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvrelay_common.parallel import ParallelLayout
from kvrelay_common.secret_store import local_token
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_common.settings.sections import (
    DEFAULT_BLOCK_SIZE,
    EngineSection,
    NodeSection,
    ServerSection,
    layout_values,
)
from kvrelay_proto.errors import StartupError
from node_runtime.hardware import cuda_driver, npu_probe
from node_runtime.hardware.host_limits import available_host_memory, usable_cores
from node_runtime.settings import EngineSettings, HostSettings


@dataclass(frozen=True, slots=True)
class NodePlan:
    engine: EngineSettings
    host: HostSettings


@dataclass(frozen=True, slots=True)
class Share:
    """What one node gets of this machine. Memory and threads are for each of its ranks."""

    devices: tuple[str, ...]
    memory_bytes: int
    threads: int


def usable_gpus(settings: ClusterSettings) -> int:
    """GPUs, or NPUs if those were asked for. 0 means that the nodes run on the CPU."""
    if settings.device == "npu":
        return _usable_npus(settings)
    if npu_probe.torch_loads_torch_npu() and (report := npu_probe.probe_npus()).breaks_torch:
        raise StartupError(
            f"torch cannot be imported, because {report.problem} To do without an NPU, "
            "run `pip uninstall torch-npu` or set TORCH_DEVICE_BACKEND_AUTOLOAD=0."
        )
    if settings.device == "cpu":
        return 0
    gpus = cuda_driver.device_count() if _torch_has_cuda() else 0
    if settings.device == "cuda" and not gpus:
        cause = "no NVIDIA GPU is visible" if _torch_has_cuda() else "this build of torch has no CUDA"
        raise StartupError(f"--device cuda cannot run: {cause}. Use --device cpu.")
    return gpus


def device_name(settings: ClusterSettings, index: int = 0) -> str:
    """The device of the node at `index`. Nodes take the cards in turn."""
    if not (gpus := usable_gpus(settings)):
        return "cpu"
    return f"{'npu' if settings.device == 'npu' else 'cuda'}:{index % gpus}"


def node_devices(settings: ClusterSettings, first: int = 0) -> tuple[str, ...]:
    """One for each of this host's ranks of a node with a pool's `settings`, from the card at `first` on."""
    settings.layout.check_hosts()
    size, gpus = settings.layout.host_ranks, usable_gpus(settings)
    if 0 < gpus < size and not _may_share_cards(settings):
        kind = "NPU" if settings.device == "npu" else "GPU"
        trial = " To try it out on shared cards, slowly, add --enforce-eager." if kind == "GPU" else ""
        raise StartupError(
            f"a node of {settings.layout.ranks} ranks ({settings.layout}) needs {size} {kind}s here, and "
            f"this machine shows {gpus}. Lower the parallel sizes, or add hosts with --nnodes.{trial}"
        )
    return tuple(device_name(settings, first + rank) for rank in range(size))


def device_memory(device: str) -> tuple[int, int]:
    """A card's free and total bytes. An NPU counts as empty, and its node finds out what is free."""
    if device.startswith("npu"):
        total = npu_probe.probe_npus().memory_bytes
        return total, total
    return cuda_driver.device_memory(int(device.removeprefix("cuda:")))


def pool_sizes(settings: ClusterSettings, gpus: int) -> tuple[int, int]:
    """Prompt and decode nodes. One GPU gets no prompt node by default, because sharing it is slower."""
    prompt, decode = settings.prompt_nodes, settings.decode_nodes
    prompt_size, decode_size = (settings.layout_of(role).ranks for role in ("prompt", "decode"))
    if prompt is None:
        fitting = max(0, gpus - (decode or 1) * decode_size) // prompt_size
        prompt = 1 if not gpus else fitting if decode else min(fitting, max(1, gpus // 2 // prompt_size))
    return prompt, decode or max(1, (gpus - prompt * prompt_size) // decode_size)


def engine_settings(settings: ClusterSettings, device: str, *others: str) -> EngineSettings:
    """For a node with the layout of `settings` and a rank on each device. One device makes it one rank."""
    values = settings.values_of(EngineSection)
    values["download_dir"] = settings.download_dir
    if not others and settings.layout.host_ranks > 1:
        values |= layout_values(ParallelLayout())
    devices = (device, *others) if others else ()
    return EngineSettings(
        **values, device=device, devices=devices, block_size=block_size_on(device, settings)
    )


def block_size_on(device: str, settings: ClusterSettings) -> int:
    return settings.block_size or (npu_probe.BLOCK_SIZE if device.startswith("npu") else DEFAULT_BLOCK_SIZE)


def host_settings(settings: ClusterSettings, **own: Any) -> HostSettings:
    """`own` is what differs between nodes. The cluster's host and port are its coordinator's."""
    values = settings.values_of(NodeSection) | settings.values_of(ServerSection)
    del values["host"]
    values |= {"port_range": settings.port_range, "cluster_token": settings.cluster_token or local_token()}
    if "itl_slo_ms" in settings.model_fields_set:  # the default is left to the coordinator
        values["itl_slo_ms"] = settings.itl_slo_ms
    return HostSettings(**values | own)


def plan_nodes(settings: ClusterSettings, coordinator: str) -> list[NodePlan]:
    """For nodes that span hosts, it plans this host's ranks."""
    gpus = usable_gpus(settings)
    prompt, decode = pool_sizes(settings, gpus)
    nodes = [("prompt", index) for index in range(prompt)] + [("decode", index) for index in range(decode)]
    pools = [settings.for_pool(role) for role, _ in nodes]
    *firsts, ranks = itertools.accumulate((pool.layout.host_ranks for pool in pools), initial=0)
    devices = list(map(node_devices, pools, firsts))
    sharers, cores = Counter(itertools.chain(*devices)), usable_cores()
    plans = []
    # All are planned before any starts, so that no node's share depends on who loaded first.
    for place, ((role, index), pool, own) in enumerate(zip(nodes, pools, devices, strict=True)):
        share = Share(
            own,
            min(_memory_for(device, pool) // sharers[device] for device in own),
            threads=max(1, cores // ranks + (firsts[place] + len(own) <= cores % ranks)),
        )
        plans.append(
            plan_node(
                pool, share, role=role, join=(coordinator,), node_id=f"{role}-{index}", cluster_id=place
            )
        )
    return plans


def plan_node(settings: ClusterSettings, share: Share, **own: Any) -> NodePlan:
    engine = engine_settings(settings, *share.devices)
    return NodePlan(
        engine.replace(memory_budget_bytes=share.memory_bytes, threads=share.threads),
        host_settings(settings, **own),
    )


def share_for_another(
    settings: ClusterSettings, running: Sequence[str], loading: Sequence[str], node_bytes: int
) -> Share | None:
    """Room for one more node, or None. `running` has the device of each rank so far.

    `loading` has those of the ranks that have yet to take their memory, about `node_bytes` each.
    """
    size, gpus = settings.layout.ranks, usable_gpus(settings)
    places: list[tuple[str, int]] = []  # for one rank each, with the bytes that it may take
    for device in sorted((device_name(settings, index) for index in range(gpus or 1)), key=running.count):
        # Only a process that has loaded torch_npu can see what is free on an NPU.
        unseen = running if device.startswith("npu") else loading
        spare = _memory_for(device, settings) - node_bytes * unseen.count(device)
        ranks = math.ceil(size / (gpus or 1)) if not gpus or _may_share_cards(settings) else 1
        # Without --kv-blocks or --kv-tokens, a node on an accelerator has taken all of it.
        has_room = (
            device == "cpu" or settings.kv_blocks or settings.kv_tokens
        ) and spare >= node_bytes * ranks
        if device not in running or has_room:
            places += [(device, spare // ranks)] * ranks
    if len(places) < size:
        return None
    devices, spares = zip(*places[:size], strict=True)
    return Share(devices, min(spares), threads=max(1, usable_cores() // (len(running) + size)))


def _may_share_cards(settings: ClusterSettings) -> bool:
    """Ranks on one GPU work together over Gloo, which no CUDA graph can capture. Gloo cannot read an NPU."""
    return settings.enforce_eager and settings.device != "npu"


def _usable_npus(settings: ClusterSettings) -> int:
    for pool in map(settings.for_pool, ("prompt", "decode")):
        engine = engine_settings(pool, "npu")
        npu_probe.check_npu_settings(engine.dtype, engine.block_size, engine.enforce_eager)
    report = npu_probe.probe_npus()
    if report.problem:
        raise StartupError(f"--device npu cannot run: {report.problem}")
    return len(report.names)


def _memory_for(device: str, settings: ClusterSettings) -> int:
    if device == "cpu":
        return available_host_memory()
    free, total = device_memory(device)
    return min(free, int(total * settings.gpu_memory_utilization))


def _torch_has_cuda() -> bool:
    """Reads torch's version file, because importing torch takes seconds."""
    spec = importlib.util.find_spec("torch")
    if not spec or not spec.origin:
        return False
    return bool(runpy.run_path(str(Path(spec.origin).with_name("version.py"))).get("cuda"))
