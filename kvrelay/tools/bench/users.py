"""One node that prefills and decodes for HTTP users: first one user, then many."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import AsyncIterator
from dataclasses import dataclass

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.http_client import BodyOptions, connect_http
from kvrelay.tools.loadgen.summary import Summary, Targets, Trial
from kvrelay.tools.loadgen.timing import require_success
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.traces import TraceRequest

GPU_INTER_TOKEN_MS = 30
_WARM_UPS = 2


@dataclass(frozen=True, slots=True)
class UserLoad:
    users: int
    prompt: int
    output: int
    rounds: int
    lone_prompts: int


GPU_LOAD = UserLoad(80, 1024, 128, rounds=6, lone_prompts=21)
CPU_LOAD = UserLoad(4, 64, 16, rounds=4, lone_prompts=3)


async def figures(harness: Harness, load: UserLoad) -> AsyncIterator[Figure]:
    settings = harness.settings
    async with (
        harness.one_node() as (client, cluster, _),
        connect_http(cluster.url, None, cluster.access, keep_alive=True) as http,
    ):
        http.on_finish = harness.on_finish

        async def run(requests: int, output: int, users: int) -> Trial:
            harness.announce(f"{users} at a time", requests)
            workload = Workload([TraceRequest(0.0, load.prompt, output)] * requests, users)
            trial = await http.run(workload, BodyOptions(client.vocab_size))
            require_success(trial.timings)
            return trial

        lone = (await run(_WARM_UPS + load.lone_prompts, 2, 1)).timings[_WARM_UPS:]
        times = [each.first_token_seconds * 1000 for each in lone]
        description = f"First token of one {load.prompt:,}-token prompt, {settings.model}"
        yield Figure(
            "first_token", description, statistics.median(times), "ms", details={"worst": max(times)}
        )

        trial = await run(load.users * load.rounds, load.output, load.users)
        yield _steady_state(trial, load, Targets(settings.ttft_slo_ms, settings.itl_slo_ms), settings.model)


def _steady_state(trial: Trial, load: UserLoad, targets: Targets, model: str) -> Figure:
    """The first round arrives as one burst, so its latencies are given apart."""
    by_sending = sorted(trial.timings, key=lambda timing: timing.sent_at)
    opening, later = (
        Summary(dataclasses.replace(trial, timings=timings), targets)
        for timings in (by_sending[: load.users], by_sending[load.users :])
    )
    whole, steady = Summary(trial, targets).details(), later.details()
    return Figure(
        "users",
        f"{load.users} users, {load.prompt:,} in, {load.output} out, steady state, {model}",
        whole["steady_tokens_per_s"],
        "tokens/s",
        details={
            "first_token_ms": steady["first_token_ms"],
            "inter_token_ms": steady["inter_token_ms"],
            "opening_first_token_ms": opening.details()["first_token_ms"],
            "cached_tokens": whole["cached_tokens"],
            "targets": dataclasses.asdict(targets),
        },
        curves=later.curves(),
    )
