"""One log line for each request that ends. It holds counts and times, and never text."""

from __future__ import annotations

import logging
from collections.abc import Callable

from coordinator.job import Origin
from kvrelay_common.auth import DEFAULT_TEAM
from kvrelay_proto.v1 import requests_pb2

log = logging.getLogger(__name__)


def log_job(describe: Callable[[], requests_pb2.RequestInfo]) -> None:
    if not log.isEnabledFor(logging.INFO):
        return
    info = describe()
    phases: dict[str, float] = {}
    for phase in info.phases:
        name = f"{phase.name}_ms"
        phases[name] = round(phases.get(name, 0.0) + phase.duration_ms, 2)
    log.info(
        "request %r%s ended as %s after %.0f ms, with %d prompt tokens and %d new ones",
        info.request_id,
        _of_team(info.team),
        info.state,
        info.age_ms,
        info.prompt_tokens,
        info.generated_tokens,
        extra={
            "request_id": info.request_id,
            "trace_id": info.trace_id,
            "team": info.team,
            "prompt_index": info.prompt_index,
            "outcome": info.state,
            "prompt_tokens": info.prompt_tokens,
            "generated_tokens": info.generated_tokens,
            "duration_ms": round(info.age_ms, 2),
            "ttft_ms": round(info.ttft_ms, 2) if info.HasField("ttft_ms") else None,
            **phases,
            "prompt_node": info.route.prompt_node,
            "decode_node": info.route.decode_node,
            "kv_bytes": info.route.kv_bytes,
            "attempts": info.route.attempts,
        },
    )


def log_failure(origin: Origin, outcome: str, is_ours: bool) -> None:
    """An error's message may quote the request, so only the reason is given."""
    log.log(
        logging.WARNING if is_ours else logging.INFO,
        "request %r%s %s: %s",
        origin.request_id,
        _of_team(origin.team),
        "failed" if is_ours else "was refused or ran out of time",
        outcome,
        extra={**origin.log_fields, "team": origin.team, "outcome": outcome},
    )


def _of_team(team: str) -> str:
    return "" if team == DEFAULT_TEAM else f" of {team}"
