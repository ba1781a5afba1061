"""Judges a split generation against the reference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from kvrelay.tools.doctor.findings import Finding
from kvrelay.tools.doctor.reference import Logprobs
from kvrelay_proto.v1.inference_pb2 import GenerateReply, GenerateResult

GROUP = "verification"
NEW_TOKENS = 16
# How far rounding may move a log probability of the random model.
TOLERANCES = {"float32": 0.002, "float16": 0.1, "bfloat16": 0.4}


def judge_handoff(results: Sequence[GenerateResult]) -> Finding:
    """A failed hand-off still gives the right tokens, because the decode node computes the prompt again."""
    routes = [result.route for result in results]
    clean = [
        route
        for route in routes
        if route.prompt_node and route.kv_bytes and route.attempts == 1 and not route.decode_prefill_tokens
    ]
    if len(clean) < len(routes):
        recomputed = sum(route.decode_prefill_tokens for route in routes)
        detail = (
            f"Only {len(clean)} of {len(routes)} prompts were handed over at the first attempt, and the "
            f"decode node computed {recomputed} prompt tokens itself. Add --log-level debug to see why."
        )
        return Finding(GROUP, "hand-off", False, detail)
    received = sum(route.kv_bytes for route in routes)
    return Finding(GROUP, "hand-off", True, f"{received:,} bytes of KV received, and nothing recomputed")


def judge_transport(results: Sequence[GenerateResult], asked_for: str) -> Finding:
    used = ", ".join(sorted({result.route.transport for result in results} - {""}))
    if not used:
        return Finding(GROUP, "transport", False, "No transport carried any KV.")
    if asked_for not in ("auto", used):
        detail = f"KV went over {used}, not {asked_for}. The nodes' warnings say why."
        return Finding(GROUP, "transport", False, detail)
    return Finding(GROUP, "transport", True, used)


def judge_choices(results: Sequence[GenerateResult], expected: Sequence[Logprobs], dtype: str) -> Finding:
    tolerance, errors = TOLERANCES[dtype], []
    for number, (result, logprobs) in enumerate(zip(results, expected, strict=True), 1):
        choice = result.choices[0]
        if len(choice.token_ids) != NEW_TOKENS:
            detail = f"Answer {number} has {len(choice.token_ids)} tokens, not {NEW_TOKENS}."
            return Finding(GROUP, "answers", False, detail)
        for place, error in enumerate(_errors(choice, logprobs)):
            if not error <= tolerance:
                culprit = "The KV handed over, or the decode node," if place else "The prompt node"
                detail = (
                    f"Token {place + 1} of answer {number} is {error:.3g} from the reference in log "
                    f"probability, and {dtype} allows {tolerance:g}. {culprit} must be wrong."
                )
                return Finding(GROUP, "answers", False, detail)
            errors.append(error)
    detail = (
        f"{len(errors)} tokens agree with transformers on the CPU, within "
        f"{max(errors):.2g} in log probability ({dtype} allows {tolerance:g})"
    )
    return Finding(GROUP, "answers", True, detail)


def _errors(choice: GenerateReply, logprobs: Logprobs) -> Iterator[float]:
    """How far each token is below the reference's best, or its own log probability from the reference's."""
    for place, (token, row) in enumerate(zip(choice.token_ids, logprobs, strict=True)):
        drift = abs(choice.logprobs[place].logprob - row[token]) if choice.logprobs else 0.0
        yield max(drift, max(row) - row[token])  # in this order, so that a NaN is kept
