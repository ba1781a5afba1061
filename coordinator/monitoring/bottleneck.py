"""Says which pool holds requests back. It sees only numbers."""

from __future__ import annotations

from dataclasses import dataclass

from coordinator.monitoring.history import Sample
from coordinator.monitoring.tallies import Scales

# A target is missed if this quantile is over it.
QUANTILE = 0.95
# A queue counts from this mean length on.
_BACKLOG = 1.0
_FULL = 0.9


@dataclass(frozen=True, slots=True)
class Verdict:
    # "prompt", "decode", "transfer" or "coordinator"; or "none", "idle" or "down".
    bottleneck: str
    sentence: str
    advice: str = ""


def judge(recent: Sample, scales: Scales, can_decode: bool) -> Verdict:
    if not can_decode:
        return Verdict("down", "No decode node is ready, so nothing can be served.", "Start a decode node.")
    # The mean number of requests at each stage before their first token.
    stages = {
        "prompt": recent.rate("prompt", "queue", "prefill"),
        "decode": recent.rate("decode", "queue", "prefill"),
        "transfer": recent.rate("decode", "transfer"),
        "coordinator": recent.rate("coordinator", "prepare"),
    }
    decoding = recent.rate("decode", "decode")
    if not decoding and not any(stages.values()):
        return Verdict("idle", "The cluster is idle.")

    ttft = scales.first_token.quantile(recent.first_tokens, QUANTILE)
    itl = scales.token_gap.quantile(recent.token_gaps, QUANTILE)
    slow_start = _miss("first tokens take", ttft, scales.first_token.target)
    slow_tokens = _miss("the gap between tokens is", itl, scales.token_gap.target)
    queues = {pool: recent.rate(pool, "waiting") for pool in ("prompt", "decode")}

    if stages["transfer"] >= max(_BACKLOG, stages["prompt"], decoding):
        return Verdict(
            "transfer",
            f"KV transfer is the bottleneck: {_requests(stages['transfer'])} for it on average.",
            "Check each link's transport, and the network between the pools.",
        )
    # A request keeps its room on a decode node while it waits for a prompt node, so a slow prompt pool
    # makes a queue at the decode pool too. That queue is the decode pool's own only if its room goes
    # to requests that it is working on.
    if stages["prompt"] > decoding + recent.rate("decode", "prefill"):
        stages["prompt"], stages["decode"] = stages["prompt"] + stages["decode"], 0.0
        queues["prompt"], queues["decode"] = queues["prompt"] + queues["decode"], 0.0
    slowest = max(("prompt", "decode", "coordinator"), key=stages.__getitem__)

    signs: dict[str, list[str]] = {"prompt": [], "decode": [], "coordinator": []}
    for pool, waiting in queues.items():
        if waiting >= _BACKLOG:
            signs[pool].append(f"{_requests(waiting)} for it on average")
    if slow_start:
        signs[slowest].append(slow_start)
    if slow_tokens:
        signs["decode"].append(slow_tokens)
    if recent.rate("decode", "preemptions"):
        signs["decode"].append("it is preempting requests for lack of KV blocks")

    if signs["prompt"] and signs["decode"]:
        first = "prompt" if slowest == "prompt" and slow_start else "decode"
        second = "decode" if first == "prompt" else "prompt"
        advice = f"Add a {first} node. The {second} pool is short too: {_listed(signs[second])}."
        return Verdict(first, f"The {first} pool is the bottleneck: {_listed(signs[first])}.", advice)
    for pool in ("prompt", "decode"):
        if signs[pool]:
            sentence = f"The {pool} pool is the bottleneck: {_listed(signs[pool])}."
            return Verdict(pool, sentence, _advice(pool, recent))
    if signs["coordinator"]:
        sentence = f"The coordinator is the bottleneck: {slow_start}, mostly to tokenise or compile grammars."
        return Verdict("coordinator", sentence, "Run another coordinator.")
    if ttft is None and itl is None:
        return Verdict("none", "Neither pool has a queue. Requests are running, and have no token yet.")
    return Verdict("none", "Neither pool is a bottleneck: no queue has built up, and latency is on target.")


def _advice(pool: str, recent: Sample) -> str:
    if pool == "prompt":
        return "Add a prompt node, or switch a decode node to that role."
    if recent.rate("decode", "blocks_taken") >= _FULL * recent.rate("decode", "blocks") > 0:
        return "Its KV blocks are nearly all taken. Add a decode node, or raise --kv-blocks."
    if recent.rate("decode", "prefill_tokens") > recent.rate("decode", "generated_tokens"):
        return "It computes many prompts itself. Add a decode node, or send those to prompt nodes."
    return "Add a decode node, or switch a prompt node to that role."


def _miss(what: str, seconds: float | None, target: float | None) -> str:
    if seconds is None or target is None or seconds <= target:
        return ""
    return f"{what} {_duration(seconds)} at p95 against a target of {_duration(target)}"


def _requests(mean: float) -> str:
    return "1 request waits" if round(mean) == 1 else f"{mean:.0f} requests wait"


def _listed(signs: list[str]) -> str:
    return ", and ".join(signs[:2])


def _duration(seconds: float) -> str:
    return f"{seconds:.3g} s" if seconds >= 0.9995 else f"{seconds * 1000:.3g} ms"
