"""What a deployment holds in Ray. Everything has a name, so anyone can find it again or remove it."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import ray
from ray._private.state import available_resources_per_node  # Ray has no public call for each host's
from ray.util.placement_group import PlacementGroup
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from kvrelay.launch.ray_cluster import records
from kvrelay.launch.ray_cluster.deployment_spec import Host, Resources
from kvrelay_proto.errors import Reason, RelayError, StartupError

SUPERVISOR = "supervisor"


def namespace_of(deployment: str) -> str:
    return f"kvrelay/{deployment}"


def hosts() -> list[Host]:
    free = available_resources_per_node()
    return [
        Host(node["NodeManagerAddress"], node["Resources"], free.get(node["NodeID"], {}))
        for node in ray.nodes()
        if node["Alive"]
    ]


@contextlib.contextmanager
def own_errors(actor: str) -> Iterator[None]:
    """Raises an actor's RelayError or StartupError as it was, and any fault of Ray's as a RelayError."""
    try:
        yield
    except ray.exceptions.RayError as error:
        if isinstance(cause := getattr(error, "cause", None), RelayError | StartupError):
            raise cause from None
        message = f"{actor} on Ray failed: {str(error).strip().splitlines()[-1]}"
        raise RelayError(Reason.NOT_SERVING, message) from None


def group_state(group: PlacementGroup) -> str:
    return str(ray.util.placement_group_table(group).get("state", "REMOVED"))


def actor_options(bundle: Resources) -> dict[str, Any]:
    """Ray takes three resources by arguments of their own."""
    custom = dict(bundle)
    options: dict[str, Any] = {
        "num_cpus": custom.pop("CPU", 0),
        "num_gpus": custom.pop("GPU", 0),
        "memory": custom.pop("memory", None),
        "resources": custom,
    }
    # Left alone, Ray hides the host's other cards, and a node could not map its peers' pools.
    if "GPU" in bundle:
        options["runtime_env"] = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    return options


class DeploymentResources:
    def __init__(self, deployment: str) -> None:
        self._deployment = deployment
        self._namespace = namespace_of(deployment)

    def group(self, process: records.Process) -> PlacementGroup:
        """One a process, so that each can come and go alone. The autoscaler sees those that are pending."""
        name = self._group_name(process.id)
        try:
            return ray.util.get_placement_group(name)
        except ValueError:
            bundles = [process.bundle] * process.nnodes
            return ray.util.placement_group(bundles, "STRICT_SPREAD", name=name, lifetime="detached")

    def actor(self, kind: type, process: records.Process, node_rank: int = 0) -> Any:
        """A node has one on each of its hosts. Removing its group ends them all."""
        options = actor_options(process.bundle) | {
            "name": f"{process.id}/host-{node_rank}" if node_rank else process.id,
            "namespace": self._namespace,
            "get_if_exists": True,
            "lifetime": "detached",
            "max_restarts": -1,
            "scheduling_strategy": PlacementGroupSchedulingStrategy(self.group(process), node_rank),
        }
        return ray.remote(kind).options(**options).remote()

    def find(self, name: str) -> Any | None:
        try:
            return ray.get_actor(name, self._namespace)
        except ValueError:
            return None

    def release(self, process_id: str) -> None:
        if actor := self.find(process_id):
            ray.kill(actor)
        with contextlib.suppress(ValueError):
            ray.util.remove_placement_group(ray.util.get_placement_group(self._group_name(process_id)))

    def release_all(self) -> None:
        """Goes by what Ray lists and not by the record, so it works for a deployment in any state."""
        prefix = self._group_name("")
        for group in ray.util.placement_group_table().values():
            if group["name"].startswith(prefix) and group["state"] != "REMOVED":
                self.release(group["name"].removeprefix(prefix))
        records.erase(self._deployment)

    def _group_name(self, process_id: str) -> str:
        return f"{self._namespace}/{process_id}"
