"""What the autoscaler knows of the cluster at one moment: numbers only."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import astuple, dataclass


@dataclass(frozen=True, slots=True)
class Traffic:
    """The last few seconds. Several coordinators' figures add up."""

    prompts_done: float = 0.0
    # A request that has waited past the target counts as late before its token comes.
    first_tokens: float = 0.0
    late_first_tokens: float = 0.0
    gaps: float = 0.0
    late_gaps: float = 0.0
    # The mean number of requests at each stage.
    preparing: float = 0.0
    unplaced: float = 0.0  # no decode node is ready
    awaiting_room: float = 0.0  # on a decode node
    on_prompt_nodes: float = 0.0
    in_transfer: float = 0.0
    prefilling_locally: float = 0.0  # on a decode node, or queued for that
    streams: float = 0.0
    # The mean number that have a prefill. Short prompts share steps, so it can be far below the requests.
    busy_prompt_nodes: float = 0.0

    @classmethod
    def total(cls, parts: Iterable[Traffic]) -> Traffic:
        return cls(*map(sum, zip(*map(astuple, parts), strict=True)))


@dataclass(frozen=True, slots=True)
class Pool:
    ready: int = 0
    starting: int = 0  # restarting and pending ones too
    pending: int = 0  # they wait for resources
    draining: int = 0
    failed: int = 0
    turnable: int = 0  # ready, and able to take the other role
    removable: int = 0  # by the launcher
    has_room: bool = False  # for one more, now

    @property
    def size(self) -> int:
        return self.ready + self.starting


@dataclass(frozen=True, slots=True)
class Reading:
    traffic: Traffic
    pools: Mapping[str, Pool]
    # How many decode nodes' worth of time, batch or KV its streams take, and of time its own prefills.
    stream_load: float = 0.0
    local_prefill_load: float = 0.0
    local_prompts_are_long: bool = False
    unused_prompt_nodes: int = 0  # ready, and given no work
    one_stream_is_too_slow: bool = False
    has_launcher: bool = True
    launcher_waits_for_room: bool = False  # a node that does not fit stays pending
