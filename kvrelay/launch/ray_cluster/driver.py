"""What `kvrelay serve` and `kvrelay down` do on Ray, once they are connected."""

from __future__ import annotations

import asyncio
import contextlib
import logging
from collections.abc import Callable
from typing import Any

import ray

from kvrelay.launch.changes.revisions import Revision
from kvrelay.launch.process import Progress, on_sigterm
from kvrelay.launch.ray_cluster import records
from kvrelay.launch.ray_cluster.deployment_spec import COORDINATOR, ON_THE_HEAD, DeploymentSpec, make_spec
from kvrelay.launch.ray_cluster.resources import SUPERVISOR, DeploymentResources, hosts, namespace_of
from kvrelay.launch.ray_cluster.supervisor import Supervisor
from kvrelay_proto.errors import StartupError

log = logging.getLogger(__name__)

# After this long without an answer, the supervisor is not waited for.
_REPLY_SECONDS = 20.0


async def run_on_ray(first: Revision, progress: Progress, on_ready: Callable[[str, str], object]) -> None:
    """Serves until cancelled or removed. With `detach`, it returns once the deployment has started.

    `on_ready` is given each coordinator's HTTP URL and gRPC address.
    """
    settings = first.settings
    name = settings.deployment
    if name in records.deployments():
        raise _name_taken(name)
    progress("ray", f"looking up {settings.model}")
    supervisor = _start_supervisor(await asyncio.to_thread(make_spec, settings, hosts()), first)
    progress("ray", "ready")
    stays = False
    try:
        processes = await _until_started(supervisor, progress, settings.detach)
        if settings.detach:
            await supervisor.detach.remote()
            stays = True
        for process in processes:
            if process["role"] == COORDINATOR and process["ready"]:
                on_ready(process["url"], process["grpc_address"])
        if stays:
            log.info("%r goes on in Ray, with any pending nodes, until `kvrelay down`", name)
        else:
            await _until_terminated(supervisor)
            await _wind_down(supervisor, finish_streams=True)
    except _Removed:
        stays = True  # `down` does the clean-up, and the name may be in use again
        log.info("the deployment %r has been removed", name)
    finally:
        if not stays:
            await remove(name, finish_streams=False)


async def remove(deployment: str, finish_streams: bool) -> None:
    """Ends the deployment's processes and frees its resources, also if its supervisor does not answer."""
    resources = DeploymentResources(deployment)
    if supervisor := resources.find(SUPERVISOR):
        await _wind_down(supervisor, finish_streams)
        ray.kill(supervisor)
    resources.release_all()


class _Removed(Exception):
    """`kvrelay down` has removed the deployment."""


def _name_taken(name: str) -> StartupError:
    return StartupError(
        f"Ray already has a deployment called {name!r}. Remove it with `kvrelay down`, "
        "or choose another --deployment and other ports."
    )


def _start_supervisor(spec: DeploymentSpec, first: Revision) -> Any:
    name = spec.settings.deployment
    driver_group = ray.util.placement_group([ON_THE_HEAD])
    options = {
        "name": SUPERVISOR,
        "namespace": namespace_of(name),
        "lifetime": "detached",
        "num_cpus": 0,
        "resources": ON_THE_HEAD,
        "max_restarts": -1,
        "max_task_retries": -1,
    }
    try:
        return ray.remote(Supervisor).options(**options).remote(spec, first, driver_group)
    except ray.exceptions.ActorAlreadyExistsError:
        raise _name_taken(name) from None


async def _watch(supervisor: Any, serial: int) -> dict[str, Any]:
    try:
        view: dict[str, Any] = await supervisor.watch.remote(serial)
    except ray.exceptions.RayError as error:
        if serial:
            raise _Removed from None
        cause = str(error).strip().splitlines()[-1]
        raise StartupError(
            f"the supervisor did not start on Ray's head ({cause}). Install kvrelay on every host."
        ) from None
    if view["closing"]:
        raise _Removed
    return view


async def _until_started(supervisor: Any, progress: Progress, detach: bool) -> list[dict[str, Any]]:
    """Waits for each process that Ray has room for and, without `detach`, for a decode node in any case."""
    serial, shown = 0, dict[str, str]()
    while True:
        view = await _watch(supervisor, serial)
        serial, processes = view["serial"], view["processes"]
        for each in processes:
            if each["state"] == "failed":
                raise StartupError(f"{each['id']} did not start: {each['reason']}")
            what = "ready" if each["ready"] else each["reason"] or each["progress"] or "being placed"
            if shown.get(each["id"]) != what:
                shown[each["id"]] = what
                progress(each["id"], what)
        pending = {each["role"] for each in processes if each["state"] == "pending"}
        settled = all(each["ready"] or each["state"] == "pending" for each in processes)
        serves = any(each["ready"] and each["role"] == "decode" for each in processes)
        if (settled and serves) or (detach and (settled or COORDINATOR in pending)):
            return list(processes)


async def _until_terminated(supervisor: Any) -> None:
    terminated = asyncio.Event()
    on_sigterm(terminated.set)

    async def until_removed() -> None:
        serial = 1
        while True:
            serial = (await _watch(supervisor, serial))["serial"]

    waits = [asyncio.ensure_future(each) for each in (terminated.wait(), until_removed())]
    try:
        done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for each in waits:
            each.cancel()


async def _wind_down(supervisor: Any, finish_streams: bool) -> None:
    with contextlib.suppress(ray.exceptions.RayError, asyncio.TimeoutError):
        await asyncio.wait_for(supervisor.watch.remote(), _REPLY_SECONDS)
        await supervisor.wind_down.remote(finish_streams)
