"""The `load`, `goodput` and `agents` suites."""

from __future__ import annotations

import dataclasses
from collections.abc import AsyncIterator, Callable, Collection
from dataclasses import dataclass

from kvrelay.tools.bench.figures import Figure
from kvrelay.tools.loadgen.agents import AgentLoad, Agents
from kvrelay.tools.loadgen.goodput import ENOUGH, GoodputSearch
from kvrelay.tools.loadgen.http_client import BodyOptions, HttpClient
from kvrelay.tools.loadgen.summary import Summary, Targets, Trial
from kvrelay.tools.loadgen.timing import BenchError, errors_of
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.traces import TraceRequest

_WARM_UP = TraceRequest(0.0, 32, 4)
# A search gives up this far below the rate that it began with.
_LOWEST_SHARE = 1 / 16
_NOT_ABOUT_THE_PROMPT = tuple(f"HTTP {status}" for status in (401, 403, 404, 429, 503))


@dataclass(frozen=True, slots=True)
class LoadPlan:
    workload: Workload
    description: str
    targets: Targets
    options: BodyOptions
    agents: AgentLoad


class LoadSuites:
    def __init__(
        self,
        client: HttpClient,
        plan: LoadPlan,
        announce: Callable[[str, int], None],
    ) -> None:
        """`announce` is given each stage and its number of requests."""
        self._client, self._plan = client, plan
        self._announce = announce
        self._workload = plan.workload.within(client.max_model_len)
        if not self._workload.requests:
            raise BenchError(f"every request is longer than the server's {client.max_model_len} tokens.")

    async def figures(self, suites: Collection[str]) -> AsyncIterator[Figure]:
        await self._trial("warming up", Workload([_WARM_UP]))
        if "load" in suites:
            yield await self._load()
        if "goodput" in suites:
            yield await self._goodput()
        if "agents" in suites:
            yield await self._agents()

    async def _agents(self) -> Figure:
        agents, limit = self._plan.agents, self._client.max_model_len
        if limit and agents.longest_tokens > limit:
            raise BenchError(
                f"a history would reach {agents.longest_tokens} tokens, and the server takes {limit}. "
                "Lower --input-len, --turns or --turn-len."
            )
        self._announce("running agents", agents.agents * (1 + agents.turns))
        running = Agents(self._client, agents, self._plan.options)
        await running.first_turns()
        trial = await running.further_turns()
        self._require_answers(trial)
        return agents_figure(agents, trial, self._plan.targets)

    async def _load(self) -> Figure:
        workload = self._workload
        if workload.concurrency:
            pace = f"{workload.concurrency} at a time"
        else:
            pace = f"{workload.rate:.3g} a second" if workload.rate else "all at once"
        summary = await self._trial(pace, workload)
        description = f"Output for {self._plan.description}, {pace}"
        details = summary.details() | self._conditions()
        return Figure("load", description, summary.output_rate, "tokens/s", None, details, summary.curves())

    async def _goodput(self) -> Figure:
        workload, targets = dataclasses.replace(self._workload, concurrency=None), self._plan.targets
        if not workload.rate:
            raise BenchError("goodput needs requests that arrive at different times.")
        # Once they all arrive within the first-token target, a run is one burst and no longer a rate.
        highest = max(workload.rate, len(workload.requests) * 1000 / targets.first_token_ms)
        search, summaries = GoodputSearch(workload.rate, workload.rate * _LOWEST_SHARE, highest), {}
        while rate := search.next_rate():
            summaries[rate] = await self._trial(f"{rate:.3g} a second", workload.at_rate(rate))
            search.shares[rate] = summaries[rate].share_on_target
        rates = sorted(search.shares)
        details = summaries[search.goodput or rates[0]].details() | self._conditions()
        if search.lowest_miss is None:
            details["note"] = "no rate missed the targets, so this is a lower bound. Raise --requests."
        elif not search.goodput:
            details["note"] = f"even {rates[0]:.3g} requests a second missed the targets."
        return Figure(
            "goodput",
            f"Goodput for {self._plan.description}, with {ENOUGH:.0%} of requests on target",
            search.goodput,
            "requests/s",
            None,
            details,
            {"rate": rates, "share_on_target": [search.shares[rate] for rate in rates]},
        )

    async def _trial(self, stage: str, workload: Workload) -> Summary:
        self._announce(stage, len(workload.requests))
        trial = await self._client.run(workload, self._plan.options)
        self._require_answers(trial)
        return Summary(trial, self._plan.targets)

    def _require_answers(self, trial: Trial) -> None:
        if len(errors := errors_of(trial.timings)) == len(trial.timings):
            fix = likely_fix(errors[0], self._plan.options.as_text)
            raise BenchError(f"the server failed every request: {errors[0]}{fix}")

    def _conditions(self) -> dict[str, object]:
        return {
            "left_out_as_too_long": len(self._plan.workload.requests) - len(self._workload.requests),
            "targets": dataclasses.asdict(self._plan.targets),
            "model": self._client.model,
        }


def agents_figure(agents: AgentLoad, trial: Trial, targets: Targets) -> Figure:
    summary = Summary(trial, targets)
    details = summary.details() | {"prompt_tokens": sum(each.prompt_tokens or 0 for each in trial.timings)}
    return Figure(
        "agents", f"Output for {agents}", summary.output_rate, "tokens/s", None, details, summary.curves()
    )


def likely_fix(error: str, as_text: bool) -> str:
    if "ignore_eos" in error:
        return """ To leave that member out, add --sampling '{"ignore_eos": null}'."""
    if as_text or error.startswith(_NOT_ABOUT_THE_PROMPT):
        return ""
    return " If it takes no such token ids, try --vocab-size or --text."
