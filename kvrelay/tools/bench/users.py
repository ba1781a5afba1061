"""One node that prefills and decodes for HTTP users: one user alone, then a crowd."""

from __future__ import annotations

import dataclasses
import statistics
from collections.abc import AsyncIterator
from dataclasses import dataclass

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.harness import Harness
from kvrelay.tools.loadgen.http_client import connect_http
from kvrelay.tools.loadgen.summary import Summary, Targets
from kvrelay.tools.loadgen.timing import BenchError
from kvrelay.tools.loadgen.trial import Trial, Wording, run_trial
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.traces import TraceRequest

GPU_INTER_TOKEN_MS = 30
_WARM_UPS = 2


@dataclass(frozen=True, slots=True)
class Crowd:
    users: int
    prompt: int
    output: int
    rounds: int
    lone_prompts: int


GPU_CROWD = Crowd(80, 1024, 128, rounds=6, lone_prompts=21)
CPU_CROWD = Crowd(4, 64, 16, rounds=4, lone_prompts=3)


async def figures(stage: Harness, crowd: Crowd) -> AsyncIterator[Figure]:
    settings = stage.settings
    async with (
        stage.one_node() as (client, cluster, _),
        connect_http(cluster.url, None, cluster.access, keep_alive=True) as server,
    ):

        async def run(requests: int, output: int, users: int) -> Trial:
            stage.announce(f"{users} at a time", requests)
            workload = Workload([TraceRequest(0.0, crowd.prompt, output)] * requests, users)
            trial = await run_trial(server, workload, Wording(client.vocab_size), stage.on_answer)
            if error := next((each.error for each in trial.outcomes if each.error), None):
                raise BenchError(f"a request failed: {error}")
            return trial

        lone = (await run(_WARM_UPS + crowd.lone_prompts, 2, 1)).outcomes[_WARM_UPS:]
        times = [(each.arrivals[0] - each.sent_at) * 1000 for each in lone]
        description = f"First token of one {crowd.prompt:,}-token prompt, {settings.model}"
        yield Figure(
            "first_token", description, statistics.median(times), "ms", details={"worst": max(times)}
        )

        trial = await run(crowd.users * crowd.rounds, crowd.output, crowd.users)
        yield _steady_state(trial, crowd, Targets(settings.ttft_slo_ms, settings.itl_slo_ms), settings.model)


def _steady_state(trial: Trial, crowd: Crowd, targets: Targets, model: str) -> Figure:
    """The first round arrives as one burst, so its latencies are given apart."""
    by_sending = sorted(trial.outcomes, key=lambda outcome: outcome.sent_at)
    opening, later = (
        Summary(dataclasses.replace(trial, outcomes=outcomes), targets)
        for outcomes in (by_sending[: crowd.users], by_sending[crowd.users :])
    )
    whole, steady = Summary(trial, targets).details(), later.details()
    return Figure(
        "users",
        f"{crowd.users} users, {crowd.prompt:,} in, {crowd.output} out, steady state, {model}",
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
