"""Finds the pools that miss a target for lack of nodes. It sees only numbers.

The dashboard's verdict, the `bottleneck` metric and the autoscaler all follow this one diagnosis.

Work counts by its kind, not by its place. The router moves prefills to decode nodes when the prompt pool is
busy, and adding decode nodes for that would starve the prompt pool further.
"""

from __future__ import annotations

from dataclasses import dataclass

from coordinator.observability.load import LatencyTargets, Load

# A target is missed if this quantile is over it.
QUANTILE = 0.95
# A pool is blamed for late first tokens if it has this share of the wait.
_BLAME = 1 / 3
# The loads per node at which the router avoids a prompt node, and a decode node counts as full or in use.
_BUSY = 0.7
_IN_USE = 0.5
# Samples do not add up exactly, so one request per node can read as a little more.
_QUEUED = 1.05


@dataclass(frozen=True, slots=True)
class Diagnosis:
    shortages: dict[str, str]  # by pool, with the reason
    loads: dict[str, float]  # in nodes' worth
    backlogs: dict[str, float]  # requests that wait for a first token
    other_cause: str = ""  # of a miss that more nodes would not mend
    other_stage: str = ""  # "transfer" or "coordinator", if that cause lies there


def diagnose(load: Load, targets: LatencyTargets) -> Diagnosis:
    traffic, ready, local_load = load.traffic, load.ready, load.local_prefill_load
    overflows = _prompts_overflow(load, targets)
    loads = {"prompt": min(traffic.busy_prompt_nodes, ready["prompt"]), "decode": load.stream_load}
    loads["prompt" if overflows else "decode"] += local_load

    backlogs = {"prompt": traffic.on_prompt_nodes, "decode": 0.0}
    decode_is_full = load.stream_load >= _BUSY * ready["decode"]
    backlogs["prompt" if overflows and not decode_is_full else "decode"] += traffic.prefilling_locally
    # A request keeps its room on a decode node while it waits for a prompt node.
    held_by_prompts = traffic.on_prompt_nodes > traffic.streams + traffic.prefilling_locally
    backlogs["prompt" if held_by_prompts else "decode"] += traffic.awaiting_room

    shortages, other_cause, other_stage = {}, "", ""
    if late := _miss(traffic.late_first_tokens, traffic.first_tokens, "first tokens", targets.ttft_slo_ms):
        queues = {
            "prompt": backlogs["prompt"] > _QUEUED * ready["prompt"],
            "decode": loads["decode"] >= _IN_USE * ready["decode"]
            and (backlogs["decode"] > _QUEUED * ready["decode"] or traffic.awaiting_room >= _IN_USE),
        }
        waiting = sum(backlogs.values()) + traffic.preparing + traffic.unplaced + traffic.in_transfer
        for pool, backlog in backlogs.items():
            if queues[pool] and backlog >= _BLAME * waiting:
                awaited = "a prefill" if pool == "prompt" else "a decode node"
                shortages[pool] = f"{late}, and on average {backlog:.1f} requests wait for {awaited}"
        elsewhere = (
            (traffic.preparing, "the time goes to tokenising and compiling grammars", "coordinator"),
            (traffic.in_transfer, "the time goes to KV transfers", "transfer"),
            (traffic.unplaced, "they waited in the coordinator for a node to be ready", ""),
        )
        requests, cause, other_stage = max(elsewhere)
        if requests <= _BLAME * waiting:
            cause, other_stage = "none queue for a node", ""
        other_cause = f"{late}, but {cause}"
    if late := _miss(traffic.late_gaps, traffic.gaps, "gaps between tokens", targets.itl_slo_ms):
        if load.one_stream_is_too_slow or traffic.streams <= _QUEUED * ready["decode"]:
            other_cause = f"{late}, but even a stream with a node to itself is that slow"
            other_stage = ""
        elif overflows and local_load > load.stream_load:
            shortages.setdefault("prompt", f"{late}, and decode nodes spend their time on prompts")
        else:
            shortages.setdefault("decode", f"{late}, with {traffic.streams:.0f} streams")
    if targets.split == "auto" and load.unused_prompt_nodes and (reason := shortages.pop("prompt", "")):
        other_cause = f"{reason}, but the router leaves a prompt node unused, as when nodes share a device"
        other_stage = ""
    if not ready["decode"] and traffic.unplaced:
        shortages = {"decode": "requests are waiting, and no decode node is ready"}
    elif not ready["decode"] and (shortages or other_cause):
        shortages = {"decode": "a target is missed, and no decode node is ready"}
    if shortages:
        return Diagnosis(shortages, loads, backlogs)
    return Diagnosis({}, loads, backlogs, other_cause, other_stage)


def _prompts_overflow(load: Load, targets: LatencyTargets) -> bool:
    """Whether the router would give the decode nodes' prefills to a further prompt node."""
    if targets.split == "never" or not targets.allows_prompt_nodes:
        return False
    if ready := load.ready["prompt"]:
        return load.traffic.busy_prompt_nodes >= _BUSY * ready
    return targets.split == "always" or load.local_prompts_are_long


def _miss(late: float, count: float, what: str, target_ms: float) -> str:
    if late <= (1 - QUANTILE) * count:
        return ""
    return f"{late / count:.0%} of {what} take over {target_ms:g} ms"
