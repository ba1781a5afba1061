"""Runs the further hosts of a node that spans several, for one life of the process on its first."""

from __future__ import annotations

import asyncio
import contextlib
import dataclasses
from typing import Any

import ray

from kvrelay.launch.ray_cluster.deployment_spec import DeploymentSpec
from kvrelay.launch.ray_cluster.process_actor import ProcessActor, ProcessRun
from kvrelay.launch.ray_cluster.records import Process
from kvrelay.launch.ray_cluster.resources import DeploymentResources

# A host that has joined takes the first one down itself, which then knows the cause better.
_FIRST_HOST_SECONDS = 3.0
_STOP_SECONDS = 15.0


class FurtherHosts:
    """Use it as a context. For a process on one host, it does nothing."""

    def __init__(
        self, resources: DeploymentResources, spec: DeploymentSpec, process: Process, first: Any
    ) -> None:
        # Set if a host ended, and the first had to be stopped because it would have waited for ever.
        self.failed_run: ProcessRun | None = None
        self._spec, self._process, self._first = spec, process, first
        self._actors = {
            rank: resources.actor(ProcessActor, process, rank) for rank in range(1, process.nnodes)
        }
        self._tasks: list[asyncio.Task[None]] = []

    async def __aenter__(self) -> FurtherHosts:
        return self

    async def __aexit__(self, kind: type[BaseException] | None, *rest: object) -> None:
        """Returns once their devices are free. If the supervisor stops following, they end with the first."""
        for task in self._tasks:
            task.cancel()
        if kind is not asyncio.CancelledError:
            stops = (asyncio.wait_for(each.stop.remote(), _STOP_SECONDS) for each in self._actors.values())
            await asyncio.gather(*stops, return_exceptions=True)

    def join(self, first: ProcessRun) -> None:
        """Starts them, unless they run, once the first host says where they are to join it."""
        if first.master and not self._tasks:
            self._tasks = [asyncio.create_task(self._follow(rank, first)) for rank in self._actors]

    async def _follow(self, node_rank: int, first: ProcessRun) -> None:
        actor = self._actors[node_rank]
        run = dataclasses.replace(first, host_name=f"its host {node_rank}")
        try:
            await actor.start.remote(self._spec, self._process, first.join, node_rank, first.master)
            run = await actor.watch.remote(None)
            while run.phase == "starting" and run.master == first.master:
                run = await actor.watch.remote(run)
        except ray.exceptions.RayError:
            run = dataclasses.replace(run, status=-1)
        await asyncio.sleep(_FIRST_HOST_SECONDS)
        self.failed_run = run
        with contextlib.suppress(ray.exceptions.RayError):
            await self._first.stop.remote()
