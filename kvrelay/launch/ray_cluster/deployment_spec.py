"""What is decided once for a version: its model's commit, its device, and what each process needs."""

from __future__ import annotations

import dataclasses
import os
import socket
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kvrelay.launch.changes.revisions import Revision
from kvrelay.launch.placement import pool_sizes
from kvrelay.launch.preflight import check_layouts
from kvrelay_common.auth import is_loopback
from kvrelay_common.model_files import commit_of, resolve_model, resolve_tokenizer
from kvrelay_common.settings.cluster import PATH_SETTINGS, ServeSettings
from kvrelay_common.settings.lora import lora_paths_from
from kvrelay_proto.errors import StartupError

Resources = Mapping[str, float]

COORDINATOR = "coordinator"
# Ray's name for each device.
ACCELERATORS = {"cuda": "GPU", "npu": "NPU"}
_PINNED = ("device", "revision", "tokenizer", "tokenizer_revision")
_FOR_EACH_RANK = ("CPU", "GPU", "NPU", "memory")
# Ray gives each host one unit of a resource that names it. Asking for a fraction of it selects the host.
_HOST_FRACTION = 0.001
ON_THE_HEAD = {"node:__internal_head__": _HOST_FRACTION}


@dataclass(frozen=True, slots=True)
class Host:
    address: str
    total: Resources
    free: Resources


@dataclass(frozen=True)
class DeploymentSpec:
    """Actors get it as an argument, because Ray shows their environment in its dashboard and logs."""

    # Plain values, so that an actor that restarts after an upgrade can read them.
    values: dict[str, Any] = field(repr=False)
    hub_variables: dict[str, str] = field(repr=False)
    source: str  # the model, as any host finds it
    addresses: tuple[str, ...]  # of Ray's hosts at the start, the head's first

    @property
    def settings(self) -> ServeSettings:
        return ServeSettings(**self.values)

    @property
    def pinned(self) -> dict[str, Any]:
        """What was looked up, for a Revision."""
        values = {name: self.values[name] for name in _PINNED if name in self.values}
        return {"source": self.source, "values": values}

    def for_revision(self, revision: Revision) -> DeploymentSpec:
        values = revision.full_values | revision.pinned["values"]
        return dataclasses.replace(self, values=values, source=revision.pinned["source"])

    def bundle(self, role: str, number: int = 0) -> dict[str, float]:
        settings = self.settings
        if role == COORDINATOR:
            # Tied to an address, so that clients and nodes find it there after any restart.
            address = self.addresses[number % len(self.addresses)]
            wanted = settings.coordinator_resources or (
                {f"node:{address}": _HOST_FRACTION} if number else ON_THE_HEAD
            )
        else:
            accelerator = {ACCELERATORS[settings.device]: 1.0} if settings.device in ACCELERATORS else {}
            wanted = {"CPU": 1.0, **accelerator, **settings.pools.of(role).resources}
            # One bundle for a host's ranks, because Ray never divides a bundle between hosts.
            wanted |= {
                name: wanted[name] * settings.layout_of(role).host_ranks
                for name in _FOR_EACH_RANK
                if name in wanted
            }
        return {name: amount for name, amount in wanted.items() if amount}

    def node_address(self, ray_address: str) -> str:
        """Where a node listens, on the host that Ray knows by `ray_address`."""
        host = self.settings.host
        if not is_loopback(host):
            return ray_address
        if ray_address != self.addresses[0]:
            raise StartupError(_needs_an_open_host(host))
        return host


def make_spec(settings: ServeSettings, hosts: Sequence[Host]) -> DeploymentSpec:
    """Blocks while it asks the hub which commit the revision is."""
    hosts = sorted(hosts, key=lambda host: not ON_THE_HEAD.keys() <= host.total.keys())
    addresses = tuple(dict.fromkeys(host.address for host in hosts))
    if len(addresses) > 1 and is_loopback(settings.host):
        raise StartupError(_needs_an_open_host(settings.host))
    for role in ("prompt", "decode"):
        settings.layout_of(role).check_hosts()
    device = _device(settings, hosts)
    accelerators = sum(host.total.get(ACCELERATORS.get(device, ""), 0) for host in hosts)
    prompt, decode = pool_sizes(settings, int(accelerators))
    source, commit = _pinned_model(settings)
    tokenizer = _pinned_tokenizer(settings)
    folders = map(Path, (source, tokenizer.get("tokenizer") or source))
    # A folder that only other hosts have is checked there.
    if all(folder.is_dir() or not folder.is_absolute() for folder in folders):
        check_layouts(settings, ["prompt"] * bool(prompt) + ["decode"])
    values: dict[str, Any] = settings.model_dump(exclude_unset=True) | tokenizer
    values |= {name: str(Path(values[name]).absolute()) for name in PATH_SETTINGS if values.get(name)}
    values |= lora_paths_from(Path.cwd(), values)
    values |= {"device": device, "prompt_nodes": prompt, "decode_nodes": decode, "revision": commit}
    hub_variables = {name: value for name, value in os.environ.items() if name.startswith("HF_")}
    spec = DeploymentSpec(values, hub_variables, source, addresses)
    for role in ("prompt", "decode", COORDINATOR):
        bundle = spec.bundle(role)
        if not bundle:
            raise StartupError(f"the resources of a {role} process are all 0. Ray needs some to place it.")
        if role != COORDINATOR and device in ACCELERATORS and ACCELERATORS[device] not in bundle:
            raise StartupError(f"pools.{role}.resources has no {ACCELERATORS[device]}. Add --device cpu.")
        if role != COORDINATOR and (layout := settings.layout_of(role)).ranks > 1:
            name = ACCELERATORS.get(device, "")
            if bundle.get(name, layout.host_ranks) != layout.host_ranks:
                raise StartupError(
                    f"each of a {role} node's {layout.ranks} ranks needs a whole {name}. "
                    f"Leave {name} out of pools.{role}.resources."
                )
    return spec


def shortage(bundle: Resources, hosts: Sequence[Host], count: int = 1) -> str:
    """What keeps a bundle from being placed on each of `count` hosts now. Empty if there is room."""
    roomy = sum(all(host.free.get(name, 0) >= amount for name, amount in bundle.items()) for host in hosts)
    if roomy >= count:
        return ""
    together = " and ".join(f"{amount:g} {name}" for name, amount in bundle.items())
    if count > 1:
        return f"waiting for Ray to supply {together} on each of {count} hosts (there is room on {roomy})"
    lacking = []
    for name, amount in bundle.items():
        if any(host.free.get(name, 0) >= amount for host in hosts):
            continue
        free, total = (sum(getattr(host, part).get(name, 0) for host in hosts) for part in ("free", "total"))
        if name.startswith("node:"):
            lacking.append(f"the host {name.removeprefix('node:')}")
        else:
            on_one_host = " on one host" if free >= amount else ""
            lacking.append(f"{amount:g} {name}{on_one_host} (the cluster has {total:g}, with {free:g} free)")
    return f"waiting for Ray to supply {' and '.join(lacking) or together + ' on one host'}"


def _device(settings: ServeSettings, hosts: Sequence[Host]) -> str:
    if settings.device != "auto":
        return settings.device
    asked = [settings.pools.prompt.resources, settings.pools.decode.resources]
    for device, name in ACCELERATORS.items():
        if any(resources.get(name) for resources in asked):
            return device
    return "cuda" if any(host.total.get("GPU") for host in hosts) else "cpu"


def _pinned_model(settings: ServeSettings) -> tuple[str, str | None]:
    folder = Path(settings.model).expanduser()
    if folder.is_dir() or folder.is_absolute():  # it need not be on this host
        return str(folder.absolute()), None
    try:
        found = resolve_model(
            settings.model,
            revision=settings.revision,
            load_format=settings.load_format,
            download_dir=settings.download_dir,
            weights=False,
        )
    except StartupError as error:
        raise StartupError(f"on {socket.gethostname()}: {error}") from None
    return settings.model, commit_of(found)


def _pinned_tokenizer(settings: ServeSettings) -> dict[str, str | None]:
    """The settings with which every host finds the same tokenizer."""
    if settings.tokenizer in (None, settings.model) and not settings.tokenizer_revision:
        return {"tokenizer": None}
    name = settings.tokenizer or settings.model
    if Path(name).is_dir() or Path(name).is_absolute():
        return {"tokenizer": str(Path(name).absolute())}
    found = resolve_tokenizer(name, settings.tokenizer_revision, settings.download_dir, None)
    return {"tokenizer": name, "tokenizer_revision": commit_of(found)}


def _needs_an_open_host(host: str) -> str:
    return (
        f"Ray has several hosts, and they cannot reach each other at --host {host}. "
        "Use --host 0.0.0.0, with a secret in KVRELAY_API_KEY or KVRELAY_CLUSTER_TOKEN."
    )
