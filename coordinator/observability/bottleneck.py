"""Puts the cluster's state and its diagnosis into words, for the dashboard and `kvrelay status`."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

from coordinator.observability.diagnosis import QUANTILE, Diagnosis, diagnose
from coordinator.observability.histogram import quantile
from coordinator.observability.history import Interval
from coordinator.observability.load import LatencyTargets, Load
from coordinator.observability.outcomes import INVALID, errors_among, list_outcomes

_FULL = 0.9
_OTHER_ADVICE = {
    "transfer": "Check each link's transport, and the network between the pools.",
    "coordinator": "Run another coordinator.",
}


@dataclass(frozen=True, slots=True)
class Verdict:
    """The fields of Verdict in admin.proto, which lists the states."""

    state: str
    sentence: str
    advice: str = ""


@dataclass(frozen=True, slots=True)
class Health:
    """The cluster at this moment."""

    serving: bool = True
    closing: bool = False
    has_decode_node: bool = True
    live_requests: int = 0


def judge(health: Health, load: Load, targets: LatencyTargets, recent: Interval) -> Verdict:
    """Whether a target is missed, and why, comes from `load` alone. `recent` adds figures and failures."""
    live = _requests(health.live_requests)
    if health.closing:
        advice = f"It first finishes {live}." if health.live_requests else ""
        return Verdict("stopping", "The coordinator is shutting down, and takes no new requests.", advice)
    if not health.serving:
        held = f"The coordinator holds {live} meanwhile. " if health.live_requests else ""
        return Verdict(
            "down", "No node that can decode is ready, so nothing is served.", f"{held}Start a decode node."
        )
    if not health.has_decode_node:
        sentence = "No decode node is ready, so prompt nodes run whole requests."
        return Verdict("degraded", sentence, "Start a decode node.")

    found = diagnose(load, targets)
    if found.shortages or found.other_cause:
        return _explain_miss(found, targets, recent)
    failures = Counter({name: n for name, n in errors_among(recent.outcomes).items() if name not in INVALID})
    if failures:
        return Verdict(
            "failing",
            f"{failures.total()} of the last {_requests(recent.outcomes.total())} failed: "
            f"{list_outcomes(failures)}.",
            "The recent requests show how far each got.",
        )
    traffic = load.traffic
    if traffic.first_tokens or traffic.gaps:
        waiting = recent.rate("coordinator", "queue") + sum(
            recent.rate(pool, "waiting") for pool in load.ready
        )
        queue = f", with {_requests(round(waiting))} waiting on average" if waiting >= 1 else ""
        return Verdict("none", f"Latency is on target{queue}.", _preemptions(recent))
    if health.live_requests:
        return Verdict("none", "Requests are running, and none is late so far.")
    return Verdict("idle", "The cluster is idle.")


def _explain_miss(found: Diagnosis, targets: LatencyTargets, recent: Interval) -> Verdict:
    figures = []
    for what, observed, target_ms in (
        ("First tokens take", recent.first_tokens, targets.ttft_slo_ms),
        ("Gaps between tokens are", recent.token_gaps, targets.itl_slo_ms),
    ):
        if (seconds := quantile(observed, QUANTILE)) and seconds > target_ms / 1000:
            figures.append(f"{what} {_duration(seconds)} at p95.")
    if not found.shortages:
        stage = found.other_stage
        advice = _joined(*figures, "More nodes would not help.", _OTHER_ADVICE.get(stage, ""))
        return Verdict(stage or "slow", f"A target is missed: {found.other_cause}.", advice)
    # In the order in which the autoscaler serves them.
    pool, *others = sorted(found.shortages, key=lambda name: (-found.backlogs[name], name))
    also = (f"The {other} pool is short too: {found.shortages[other]}." for other in others)
    advice = _joined(*figures, _advice(pool, recent, may_switch=not others), *also)
    return Verdict(pool, f"The {pool} pool is the bottleneck: {found.shortages[pool]}.", advice)


def _advice(pool: str, recent: Interval, may_switch: bool) -> str:
    if pool == "decode":
        if recent.rate("decode", "blocks_taken") >= _FULL * recent.rate("decode", "blocks") > 0:
            return "Its KV blocks are nearly all taken. Add a decode node, or raise --kv-blocks."
        if recent.rate("decode", "prefill_tokens") > recent.rate("decode", "generated_tokens"):
            return "It computes many prompts itself. Add a decode node."
    return f"Add a {pool} node{', or switch a spare node to that role' if may_switch else ''}."


def _preemptions(recent: Interval) -> str:
    if not recent.rate("decode", "preemptions"):
        return ""
    return "Decode nodes preempt requests for lack of KV blocks. Raise --kv-blocks."


def _requests(count: int) -> str:
    return f"{count} request{'s' * (count != 1)}"


def _joined(*sentences: str) -> str:
    return " ".join(filter(None, sentences))


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"
