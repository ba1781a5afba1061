"""Chooses among a shortlist's layouts: the fewest GPUs for a load, or the most load for some GPUs.

A run on a large cluster is slow to simulate. So short runs on a small one first correct each layout's
arithmetic, and whole runs then confirm and trim the pools that it predicts, for as long as the effort allows.
"""

from __future__ import annotations

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.contest import Contest
from kvrelay.tools.plan.estimate import LoadEstimate
from kvrelay.tools.plan.goodput import GoodputFinder, Probe, Scenario
from kvrelay.tools.plan.run_length import lasting_traffic
from kvrelay.tools.plan.setup import PoolSizes, Setup
from kvrelay.tools.plan.shortlist import Shortlist
from kvrelay.tools.plan.simulator.cluster import is_hopeless, simulate
from kvrelay.tools.plan.simulator.record import Record
from kvrelay.tools.plan.simulator.traffic import Loop
from kvrelay.tools.plan.sizing import MOST_NODES, Announce, Sizer, Sizing
from kvrelay_common.parallel import ParallelLayout
from kvrelay_proto.errors import Reason, RelayError

# As `Record.effort` counts. Past the first no further layout is rated, and past the second none is trimmed.
_RATING_EFFORT, _MOST_EFFORT = 35_000, 85_000
_RATING_REQUESTS, _FEWEST_JUDGED = 1500, 200
_RATING_PRECISION, _STEP = 1.07, 1.05
# A rating's lead-in lasts one stream. It judges requests for this many streams, or first-token targets.
_RATING_STREAMS, _RATING_TARGETS = 1.5, 5
# A contender whose pools are predicted to be this much larger than the best may still beat it.
_DOUBT = 1.3
_MOST_GROWTHS = 8
# A search for a goodput starts at this share of the estimate.
_GUESS = 0.75


@dataclass(frozen=True, slots=True)
class Plan:
    sizing: Sizing
    workload: Workload
    # Beside a split: about what the best unsplit cluster would take or serve, and what its nodes are.
    unsplit_gpus: int | None = None
    unsplit_rate: float | None = None
    unsplit_layout: ParallelLayout | None = None
    unsplit_chunk_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class _Contender:
    setup: Setup
    split: str
    estimate: LoadEstimate
    efficiency: float = 1.0  # its simulated goodput, over the estimated one
    chunk_tokens: int | None = None  # steps of a fixed size are only compared with, never planned

    def rate(self, pools: PoolSizes | None) -> float:
        return self.efficiency * self.estimate.rate_of(self.setup, pools) if pools else 0.0

    def best_on(self, gpus: int) -> PoolSizes | None:
        family = self.setup.family(gpus, self.split)
        family = [each for each in family if each.prompt_nodes or self.split == "never"]
        return max(family, key=self.rate, default=None)

    def gpus_for(self, rate: float) -> int:
        least = self.setup.fewest_gpus("never" if self.split == "never" else "always")
        sizes = range(least, max(least, MOST_NODES) + 1, self.setup.gpu_step)
        place = bisect.bisect_left(sizes, rate, key=lambda gpus: self.rate(self.best_on(gpus)))
        return sizes[min(place, len(sizes) - 1)]


class Planner:
    def __init__(self, shortlist: Shortlist, split: str, gpus: int | None, announce: Announce) -> None:
        self._workload, self._split, self._gpus, self._announce = shortlist.workload, split, gpus, announce
        unsplit = [(each, "never") for each in shortlist.unsplit if split != "always"]
        splitting = [(each, split) for each in shortlist.split if split != "never"]
        splitting = [each for each in splitting if not gpus or each[0].fewest_gpus("always") <= gpus]
        if not (unsplit or splitting):
            raise RelayError(
                Reason.BAD_REQUEST,
                f"{gpus} GPUs cannot make two nodes that hold the longest request. Raise --gpus, or lower "
                "--max-model-len.",
            )
        in_turns = filter(None, itertools.chain(*itertools.zip_longest(unsplit, splitting)))
        self._contenders = [
            _Contender(setup, its_split, LoadEstimate.of(setup, self._workload.requests))
            for setup, its_split in in_turns
        ]
        self._effort = self._last_effort = 0.0
        self._best_unsplit: _Contender | None = None

    def fewest_gpus(self) -> Plan:
        """A split is taken only if it saves a GPU."""
        rate, best = self._workload.rate or 0.0, None
        unsplit: list[tuple[int, _Contender]] = []
        rated = self._rated(lambda each: min(self._gpus or MOST_NODES, each.gpus_for(rate)))
        for contender in sorted(rated, key=lambda each: (each.gpus_for(rate), each.split != "never")):
            predicted, most = contender.gpus_for(rate), self._gpus or max(MOST_NODES, contender.gpus_for(0))
            if best and best.gpus:
                most = best.gpus - (contender.split != "never" or not _is_split(best))
            is_hopeful = not best or (predicted <= _DOUBT * most and self._can_afford_a_run)
            if is_hopeful and (found := self._confirmed(contender, min(predicted, most), most)):
                best, predicted = found, found.gpus or predicted
            elif is_hopeful:
                predicted = max(predicted, most + contender.setup.gpu_step)
            if contender.split == "never":
                unsplit.append((predicted, contender))
        if not best:
            return self._why_not(max(rated, key=self._most_rate, default=self._contenders[0]), self._workload)
        if (fixed := self._best_unsplit) and fixed.chunk_tokens:
            unsplit.append((fixed.gpus_for(rate), fixed))
        if not (unsplit and _is_split(best)):
            return Plan(best, self._workload)
        gpus, rival = min(unsplit, key=lambda each: each[0])
        return _beside(Plan(best, self._workload, unsplit_gpus=gpus), rival)

    def most_load(self) -> Plan:
        gpus = self._gpus or 0
        rated = self._rated(lambda each: gpus)
        best = max(rated, key=self._most_rate, default=self._contenders[0])
        pools, rate, passed = best.best_on(gpus), self._most_rate(best), None
        assert pools
        for _ in range(_MOST_GROWTHS if rated else 0):
            if found := self._run(best, pools, workload := self._workload.at_rate(rate)):
                passed = Plan(found, workload)
            if passed and not (found and rate >= self._most_rate(best) and self._can_afford_a_run):
                unsplit = [each for each in (*rated, self._best_unsplit) if each and each.split == "never"]
                if not (unsplit and pools.prompt_nodes):
                    return passed
                rival = max(unsplit, key=self._most_rate)
                return _beside(dataclasses.replace(passed, unsplit_rate=self._most_rate(rival)), rival)
            rate *= _STEP if found else _STEP**-2
        return passed or self._why_not(best, self._workload.at_rate(rate))

    @property
    def _can_afford_a_run(self) -> bool:
        return self._effort + self._last_effort < _MOST_EFFORT

    def _most_rate(self, contender: _Contender) -> float:
        return contender.rate(contender.best_on(self._gpus or MOST_NODES))

    def _rated(self, gpus_of: Callable[[_Contender], int]) -> list[_Contender]:
        """Those that have any goodput. The first of each kind is rated whatever the effort."""
        rated: list[_Contender] = []
        for contender in self._contenders:
            is_first = all(each.split != contender.split for each in rated)
            is_due = is_first or self._effort < _RATING_EFFORT
            if is_due and (efficiency := self._efficiency(contender, gpus_of(contender))):
                rated.append(dataclasses.replace(contender, efficiency=efficiency))
        best = self._best_unsplit = self._search_unsplit(gpus_of) if rated else None
        if best and not best.chunk_tokens:
            is_new = all(each.setup is not best.setup or each.split != "never" for each in rated)
            rated += [best] if is_new else []
        return rated

    def _efficiency(self, contender: _Contender, most_gpus: int) -> float:
        pools = _rating_pools(contender, most_gpus)

        def probe(pools: PoolSizes, rate: float) -> Probe:
            record = self._short_run(self._rating_scenario(contender, rate), pools, rate)
            self._effort += record.effort
            return Probe.of(record)

        estimated = contender.rate(pools)
        return GoodputFinder(probe, _RATING_PRECISION).find(pools, _GUESS * estimated, 4).rate / estimated

    def _search_unsplit(self, gpus_of: Callable[[_Contender], int]) -> _Contender | None:
        """The search that a study gives its baseline, over every unsplit layout and step size."""
        if not (unsplit := [each for each in self._contenders if each.split == "never"]):
            return None
        first, largest = unsplit[0], max(each.setup.profile.devices for each in unsplit)
        gpus = first.setup.gpus(_rating_pools(first, gpus_of(first)))
        gpus = min(gpus + -gpus % largest, self._gpus or MOST_NODES)  # so that no layout leaves GPUs idle
        estimated = first.estimate.rate(gpus)
        contest = Contest(
            self._rating_scenario(first, _GUESS * estimated),
            gpus,
            lambda *run: Probe.of(self._short_run(*run)),
            _RATING_PRECISION,
            estimated,
        )
        setup, found = contest.best_unsplit([each.setup for each in unsplit], _GUESS * estimated)
        best = next(each for each in unsplit if each.setup is setup)
        # A trace's first requests may be heavier than the rest, and fewer of them hit the cache.
        sample = LoadEstimate.of(setup, self._workload.requests[: contest.scenario.judged])
        efficiency = found.rate / sample.rate_of(setup, found.pools)
        best = dataclasses.replace(best, efficiency=efficiency, chunk_tokens=found.pools.chunk_tokens)
        return best if found.rate else None

    def _rating_scenario(self, contender: _Contender, rate: float) -> Scenario:
        workload, stream = self._workload, contender.estimate.stream_seconds
        if not workload.rate:
            workload = Workload(
                [dataclasses.replace(each, arrival=at) for at, each in enumerate(workload.requests * 2)]
            )
        judged = max(_FEWEST_JUDGED, round(rate * _rating_seconds(contender)))
        return Scenario(contender.setup, workload, round(rate * stream), judged, stream)

    def _short_run(self, scenario: Scenario, pools: PoolSizes, rate: float) -> Record:
        layout = scenario.setup.decode.parallel
        return scenario.run(pools, rate, self._announce(f"comparing layouts: {layout}, {rate:.3g} a second"))

    def _confirmed(self, contender: _Contender, gpus: int, most: int) -> Sizing | None:
        """Grows the pools until they pass, or else trims them while they do."""
        tried: set[PoolSizes | None] = {None}
        for growths in range(1, _MOST_GROWTHS):
            if (pools := contender.best_on(gpus)) not in tried and pools:
                tried.add(pools)
                if found := self._run(contender, pools, self._workload):
                    return self._trimmed(contender, found, tried)
            faster = contender.gpus_for(_STEP**growths * contender.rate(pools))
            gpus = min(most, max(faster, gpus + contender.setup.gpu_step))
        return None

    def _trimmed(self, contender: _Contender, best: Sizing, tried: set[PoolSizes | None]) -> Sizing:
        while best.pools and self._can_afford_a_run:
            if not (pools := next((each for each in _smaller(best.pools) if each not in tried), None)):
                break
            tried.add(pools)
            best = self._run(contender, pools, self._workload) or best
        return best

    def _run(self, contender: _Contender, pools: PoolSizes, workload: Workload) -> Sizing | None:
        setup = contender.setup
        traffic = lasting_traffic(workload, contender.estimate, setup.targets)
        on_progress = self._announce(
            f"confirming the plan: {pools.prompt_nodes} + {pools.decode_nodes} nodes"
        )
        record = simulate(setup, pools, traffic, is_hopeless, on_progress)
        self._effort, self._last_effort = self._effort + record.effort, max(self._last_effort, record.effort)
        return (
            Sizing(setup, pools, record, False, self._split, isinstance(traffic, Loop))
            if record.passed
            else None
        )

    def _why_not(self, contender: _Contender, workload: Workload) -> Plan:
        sizer = Sizer(contender.setup, workload, contender.split, self._gpus, self._announce)
        return Plan(sizer.why_not(contender.best_on(self._gpus or MOST_NODES)), workload)


def _rating_seconds(contender: _Contender) -> float:
    first_token_seconds = contender.setup.targets.first_token_ms / 1000
    return max(_RATING_STREAMS * contender.estimate.stream_seconds, _RATING_TARGETS * first_token_seconds)


def _rating_pools(contender: _Contender, most_gpus: int) -> PoolSizes:
    """Few enough that a short run has about `_RATING_REQUESTS`."""
    seconds = _rating_seconds(contender) + 2 * contender.estimate.stream_seconds
    pools = contender.best_on(min(most_gpus, contender.gpus_for(_RATING_REQUESTS / seconds)))
    assert pools
    return pools


def _beside(plan: Plan, unsplit: _Contender) -> Plan:
    layout = unsplit.setup.profile.parallel
    return dataclasses.replace(plan, unsplit_layout=layout, unsplit_chunk_tokens=unsplit.chunk_tokens)


def _is_split(sizing: Sizing) -> bool:
    return bool(sizing.pools and sizing.pools.prompt_nodes)


def _smaller(pools: PoolSizes) -> Iterator[PoolSizes]:
    """A split keeps a prompt node, since unsplit clusters are contenders of their own."""
    for share in _STEP - 1, 0:
        prompt, decode = (
            each - max(1, int(share * each)) for each in (pools.prompt_nodes, pools.decode_nodes)
        )
        if prompt > 0:
            yield dataclasses.replace(pools, prompt_nodes=prompt)
        if decode > 0:
            yield dataclasses.replace(pools, decode_nodes=decode)
