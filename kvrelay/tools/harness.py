"""Starts the clusters and measuring processes that the tools need, and connects the load generator."""

from __future__ import annotations

import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kvrelay.launch.child import Child
from kvrelay.launch.embedded import EmbeddedCluster
from kvrelay.launch.process import Progress
from kvrelay.tools.loadgen.grpc_client import GrpcClient, connect_grpc
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay_common.model_overrides import model_folder
from kvrelay_common.settings.cluster import ClusterSettings, read_settings
from kvrelay_common.settings.speculation import NO_SPECULATION


class Announce(Protocol):
    def __call__(self, stage: str, requests: int | None = None, /) -> None: ...


class RunningCluster(NamedTuple):
    client: GrpcClient
    cluster: EmbeddedCluster
    launched_at: float


@dataclass(frozen=True, slots=True)
class Harness:
    settings: ClusterSettings
    announce: Announce
    on_finish: Callable[[], object] = lambda: None  # called after each request

    def changed(self, **changes: Any) -> Harness:
        given = self.settings.model_dump(exclude_unset=True)
        return Harness(read_settings(**given | changes), self.announce, self.on_finish)

    def with_defaults(self, **defaults: Any) -> Harness:
        return self.changed(**defaults | self.settings.model_dump(exclude_unset=True))

    def one_node(self) -> contextlib.AbstractAsyncContextManager[RunningCluster]:
        return self.changed(prompt_nodes=0, decode_nodes=1, split="never").cluster()

    def split(self, decode_nodes: int = 1) -> contextlib.AbstractAsyncContextManager[RunningCluster]:
        return self.changed(prompt_nodes=1, decode_nodes=decode_nodes, split="always").cluster()

    @contextlib.asynccontextmanager
    async def cluster(
        self, nodes: bool = True, progress: Progress | None = None
    ) -> AsyncIterator[RunningCluster]:
        """Without `nodes` it starts only a coordinator. By default, its progress is announced."""
        launched_at = time.perf_counter()
        progress = progress or (lambda who, what: self.announce(f"{who}: {what}"))
        # Synthetic prompts repeat themselves, so drafts would flatter a benchmark that did not ask for them.
        settings = self.settings.replace(
            speculative_config=self.settings.speculative_config or NO_SPECULATION
        )
        with EmbeddedCluster(settings, progress, nodes) as cluster:
            async with connect_grpc(cluster.grpc_address, cluster.credentials) as client:
                client.on_finish = self.on_finish
                yield RunningCluster(client, cluster, launched_at)

    def model_folder(self) -> Path:
        """The model's folder, whose weights may not have been downloaded."""
        return model_folder(self.settings, weights=False)

    def measure(self, what: str, module: str, **orders: Any) -> dict[str, Any]:
        """Runs `module` in a child process, so that its memory is free again before a node sizes its pool."""
        self.announce(f"measuring {what}")
        child = Child(module, {"folder": str(self.model_folder()), "dtype": self.settings.dtype, **orders})
        try:
            report = next(child.reports())
        finally:
            child.stop()
        if "exited" in report:
            raise BenchError(f"{what} could not be measured: {report['exited']}")
        return report
