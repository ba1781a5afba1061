"""Starts the clusters and the measuring processes that suites need, one after another."""

from __future__ import annotations

import contextlib
import time
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kvrelay.launch.child import Child
from kvrelay.launch.embedded import EmbeddedCluster
from kvrelay.tools.loadgen.grpc_client import GrpcClient, connect_grpc
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay_common.model_files import resolve_model
from kvrelay_common.settings.cluster import ClusterSettings, read_settings


class Announce(Protocol):
    def __call__(self, stage: str, requests: int | None = None, /) -> None: ...


class Started(NamedTuple):
    client: GrpcClient
    cluster: EmbeddedCluster
    launched_at: float


@dataclass(frozen=True, slots=True)
class Harness:
    settings: ClusterSettings
    announce: Announce
    on_answer: Callable[[], object]

    def changed(self, **changes: Any) -> Harness:
        given = self.settings.model_dump(exclude_unset=True)
        return Harness(read_settings(**given | changes), self.announce, self.on_answer)

    def with_defaults(self, **defaults: Any) -> Harness:
        return self.changed(**defaults | self.settings.model_dump(exclude_unset=True))

    def one_node(self) -> contextlib.AbstractAsyncContextManager[Started]:
        return self.changed(prompt_nodes=0, decode_nodes=1, split="never").cluster()

    def split(self, decode_nodes: int = 1) -> contextlib.AbstractAsyncContextManager[Started]:
        return self.changed(prompt_nodes=1, decode_nodes=decode_nodes, split="always").cluster()

    @contextlib.asynccontextmanager
    async def cluster(self) -> AsyncIterator[Started]:
        launched_at = time.perf_counter()
        with EmbeddedCluster(self.settings, lambda who, what: self.announce(f"{who}: {what}")) as cluster:
            async with connect_grpc(cluster.grpc_address, cluster.credentials) as client:
                client.on_answer = self.on_answer
                yield Started(client, cluster, launched_at)

    def model_folder(self) -> Path:
        """Without its weights."""
        settings = self.settings
        return resolve_model(
            settings.model, revision=settings.revision, load_format=settings.load_format, weights=False
        )

    def measure(self, what: str, module: str, **orders: Any) -> dict[str, Any]:
        """In a child process, so that all of its memory is back before a node sizes its pool."""
        self.announce(f"measuring {what}")
        child = Child(module, {"folder": str(self.model_folder()), "dtype": self.settings.dtype, **orders})
        try:
            report = next(child.reports())
        finally:
            child.stop()
        if "exited" in report:
            raise BenchError(f"{what} could not be measured: {report['exited']}")
        return report
