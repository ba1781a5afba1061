"""`kvrelay run-batch`: a file of requests in, a file of results out, going on from where it last stopped."""

from __future__ import annotations

import asyncio
import contextlib
import json
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from kvrelay.api.admin_client import AdminClient
from kvrelay.api.errors import invalid
from kvrelay.api.ordered_run import DEFAULT_CONCURRENCY, PromptProgress
from kvrelay.cli.generate import RunningUrl, chosen_url, own_cluster
from kvrelay.cli.options import client_access, with_settings
from kvrelay.launch.display import announce, show_error
from kvrelay.tools.batch.files import BatchRequest, Json, ResultFile, read_requests
from kvrelay_common.client_access import ClientAccess
from kvrelay_common.settings.cluster import ClusterSettings

# The results file has the others.
_SHOWN_FAILURES = 10


@with_settings()
def run_batch(
    context: typer.Context,
    input_file: Annotated[
        Path, typer.Option("--input-file", "-i", help="The requests, as JSON Lines. - is standard input.")
    ],
    output_file: Annotated[
        Path, typer.Option("--output-file", "-o", help="The results. Those that it has already are kept.")
    ],
    url: RunningUrl = None,
    concurrency: Annotated[
        int, typer.Option(min=1, max=2048, help="The most requests that run at once.")
    ] = DEFAULT_CONCURRENCY,
    *,
    settings: ClusterSettings,
) -> None:
    """Run a batch file in OpenAI's format. After an interruption, run the same command to go on."""
    url = chosen_url(context, url)
    if str(output_file) == "-":
        raise invalid("the results need a file, from which a later run can go on. Name one after -o.")
    # The requests wait on disk, because a pipe can be read only once and a batch may not fit in memory.
    with tempfile.TemporaryFile("w+", encoding="utf-8") as spool:
        is_sound: dict[str, bool] = {}  # by id
        for request in read_requests(input_file):
            is_sound[request.id] = not request.fault
            print(json.dumps(request), file=spool)
        if not is_sound:
            raise invalid(f"{input_file} has no requests. Put one on each line.")

        def spooled() -> Iterator[BatchRequest]:
            spool.seek(0)
            return (BatchRequest(*json.loads(line)) for line in spool)

        with contextlib.closing(ResultFile(output_file, is_sound)) as results:
            run = _Run(results, len(is_sound))
            try:
                for request in spooled():
                    if request.fault:
                        run.record(request, None, {"code": "invalid_request", "message": request.fault})
                if any(sound and each not in results.succeeded for each, sound in is_sound.items()):
                    pending = (
                        each for each in spooled() if not each.fault and each.id not in results.succeeded
                    )
                    run.send(pending, url, settings, concurrency)
            finally:
                run.summarise(output_file)
    if run.failures:
        raise typer.Exit(1)


class _Run:
    def __init__(self, results: ResultFile, total: int) -> None:
        self.failures = 0
        self._results = results
        self._total = total
        self._kept = len(results.succeeded)

    def record(self, request: BatchRequest, response: Json | None, error: Json | None) -> None:
        self._results.add(request, response, error and error | {"line": request.line})
        if error:
            self.failures += 1
            if self.failures <= _SHOWN_FAILURES:
                with PromptProgress.external_write_mode():
                    show_error(f"line {request.line}: {error['message']}")

    def send(
        self, requests: Iterator[BatchRequest], url: str | None, settings: ClusterSettings, concurrency: int
    ) -> None:
        if url is not None:
            asyncio.run(self._send(requests, url, client_access(settings), concurrency))
            return
        with own_cluster(settings) as cluster:
            asyncio.run(self._send(requests, cluster.url, cluster.access, concurrency))

    async def _send(
        self, requests: Iterator[BatchRequest], url: str, access: ClientAccess, concurrency: int
    ) -> None:
        # aiohttp is slow to import, and no other command should wait for it.
        from kvrelay.tools.batch.sender import BatchSender
        from kvrelay.tools.loadgen.http_client import open_session

        def on_result(request: BatchRequest, response: Json | None, error: Json | None) -> None:
            self.record(request, response, error)
            progress.count_one()

        coordinators = AdminClient(url, access)
        first, *listed = coordinators.call("GET", "/v1/models")["data"]
        model, adapters = first["id"], (each["id"] for each in listed if each.get("parent"))
        if others := self._results.earlier_models - {model, *adapters}:
            raise invalid(
                f"the earlier results come from {min(others)!r}, and this cluster serves {model!r}. "
                "Name another file for the results."
            )
        with PromptProgress(self._total, done=self._kept + self.failures, unit="requests") as progress:
            async with open_session(access) as session:
                await BatchSender(session, coordinators.urls, on_result).run(requests, concurrency)

    def summarise(self, output_file: Path) -> None:
        succeeded = len(self._results.succeeded)
        parts = [f"{succeeded:,} of {self._total:,} requests succeeded"]
        if self._kept:
            parts[0] += f", {self._kept:,} of them in an earlier run"
        if self.failures:
            parts.append(f"{self.failures:,} failed")
        parts.append(f"The results are in {output_file}")
        if succeeded < self._total:
            parts.append("The same command runs the others again")
        announce(". ".join(parts) + ".")
