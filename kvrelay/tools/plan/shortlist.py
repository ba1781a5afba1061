"""Picks the few layouts for each pool that are worth simulating, by steady-state arithmetic."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.estimate import MeanLoad
from kvrelay.tools.plan.setup import Conditions, Setup
from kvrelay_common.cost_model.profile import CostProfile

# The arithmetic is less sure of unsplit nodes, whose steps mix prompts with streams.
_UNSPLIT_SETUPS, _SPLIT_SETUPS = 8, 5
# A layout that the arithmetic puts further behind the best than this is not simulated.
_WITHIN = 2.0
# Queues and late steps take the rest of each target, and bursts the rest of the GPUs.
_FIRST_TOKEN_SHARE, _GAP_SHARE, _UTILISATION = 0.6, 0.9, 0.8
# A layout that is too slow for a target is kept only if all are, and then the fastest comes first.
_LATE_POWER = 8


class PoolCost(NamedTuple):
    profile: CostProfile
    gpu_seconds: float  # of a mean request


# The decode pool, and then the prompt pool if there is one.
_Design = tuple[PoolCost, ...]


@dataclass(frozen=True, slots=True)
class Shortlist:
    """The most promising come first. All can finish the same requests, which `workload` holds."""

    unsplit: list[Setup]
    split: list[Setup]
    workload: Workload

    @classmethod
    def of(
        cls,
        conditions: Conditions,
        asked: Workload,
        profiles: Sequence[CostProfile],
        gpus: int | None,
        fills_gpus: bool = False,
    ) -> Shortlist:
        """For the load's own rate on at most `gpus`, or with `fills_gpus` for the highest rate on them."""
        profiles = [each for each in profiles if not gpus or each.devices <= gpus]
        workload = conditions.set_up(asked, max(profiles, key=lambda each: each.tokens_held))[1]
        longest = max(each.prompt_tokens + each.output_tokens for each in workload.requests)
        profiles = [each for each in profiles if each.tokens_held >= longest]
        load, gap = MeanLoad.of(workload.requests), _GAP_SHARE * conditions.targets.inter_token_ms / 1000
        first_token = _FIRST_TOKEN_SHARE * conditions.targets.first_token_ms / 1000

        def slowness(profile: CostProfile) -> float:
            return (
                max(1, load.first_token_seconds(profile, conditions.on_target) / first_token) ** _LATE_POWER
            )

        def streaming(profile: CostProfile, with_prefill: bool) -> float:
            found = load.streaming(profile, gap, with_prefill)
            return found.gpu_seconds * max(1, _GAP_SHARE * found.gap_seconds / gap) ** _LATE_POWER

        def taking_turns(profile: CostProfile) -> float:
            return load.taking_turns(profile, gap) or streaming(profile, True)

        def gpus_a_request(design: _Design) -> float:
            if gpus and fills_gpus:
                return gpus / _rate_on(design, gpus)
            return _gpus_for(design, workload.rate or 0.0)

        def ranked(designs: Iterable[_Design]) -> list[_Design]:
            fitting = (each for each in designs if not gpus or _gpus_for(each, 0.0) <= gpus)
            return _near_the_best(fitting, gpus_a_request)

        def setups(most: int, *rankings: list[_Design]) -> list[Setup]:
            """The rankings take turns."""
            designs = filter(None, itertools.chain(*itertools.zip_longest(*rankings)))
            chosen = {tuple(id(pool.profile) for pool in each): each for each in designs}.values()
            return [conditions.set_up(workload, *(pool.profile for pool in each))[0] for each in chosen][
                :most
            ]

        mixing = ranked((PoolCost(each, streaming(each, True) * slowness(each)),) for each in profiles)
        in_turns = ranked((PoolCost(each, taking_turns(each) * slowness(each)),) for each in profiles)
        decode = [PoolCost(each, streaming(each, False)) for each in profiles]
        prompt = [PoolCost(each, load.prefill_gpu_seconds(each) * slowness(each)) for each in profiles]
        # KV passes only between nodes of one precision.
        pairs = ranked(
            each for each in itertools.product(decode, prompt) if len(set(map(_precision, each))) == 1
        )
        return cls(
            setups(_UNSPLIT_SETUPS, _first_of_each_kind(mixing, 0), _first_of_each_kind(in_turns, 0)),
            setups(_SPLIT_SETUPS, _first_of_each_kind(pairs, 0), _first_of_each_kind(pairs, 1)),
            workload,
        )


@dataclass(frozen=True, slots=True)
class Nodes:
    """What pools may be made of: every priced layout, or a measured decode node and perhaps a prompt node."""

    profiles: Sequence[CostProfile]
    are_priced: bool

    def fewest_gpus(self, split: str) -> int:
        decode = min(each.devices for each in self.profiles) if self.are_priced else self.profiles[0].devices
        return decode + (split == "always") * (decode if self.are_priced else self.profiles[-1].devices)

    def shortlist(
        self, conditions: Conditions, asked: Workload, gpus: int | None, fills_gpus: bool = False
    ) -> Shortlist:
        if self.are_priced:
            return Shortlist.of(conditions, asked, self.profiles, gpus, fills_gpus)
        setup, workload = conditions.set_up(asked, *self.profiles)
        return Shortlist([setup], [setup], workload)


def _near_the_best(designs: Iterable[_Design], cost: Callable[[_Design], float]) -> list[_Design]:
    ranked = sorted(designs, key=lambda each: (cost(each), sum(pool.gpu_seconds for pool in each)))
    return list(itertools.takewhile(lambda each: cost(each) <= _WITHIN * cost(ranked[0]), ranked))


def _first_of_each_kind(ranked: list[_Design], pool: int) -> list[_Design]:
    """The arithmetic knows nothing of bursts, lockstep or a full cache, which cost each kind differently."""
    kinds: dict[object, _Design] = {}
    for design in ranked:
        layout = design[pool].profile.parallel
        kinds.setdefault((layout.data > 1, layout.pipeline > 1, layout.tensor), design)
    return list(kinds.values())


def _precision(pool: PoolCost) -> object:
    return pool.profile.quantization, pool.profile.kv_cache_dtype


def _gpus_for(design: _Design, rate: float) -> int:
    return sum(
        profile.devices * max(1, math.ceil(rate * gpu_seconds / _UTILISATION / profile.devices))
        for profile, gpu_seconds in design
    )


def _rate_on(design: _Design, gpus: int) -> float:
    (profile, gpu_seconds), *others = design
    taken = range(profile.devices, gpus + 1, profile.devices)
    rates = (
        min(each / gpu_seconds, _rate_on(tuple(others), gpus - each) if others else math.inf)
        for each in taken
    )
    return max(rates, default=0.0)
