"""What the operator allows the autoscaler to do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from coordinator.observability.load import LatencyTargets
from kvrelay_common.settings.cluster import ClusterSettings

OTHER_POOL = {"prompt": "decode", "decode": "prompt"}
_MOST_NODES = 1024


@dataclass(frozen=True, slots=True)
class Bounds:
    least: int  # a smaller pool is filled up
    kept: int  # no node is taken from a pool of this size
    most: int | None

    @property
    def ceiling(self) -> int:
        return _MOST_NODES if self.most is None else self.most


@dataclass(frozen=True, slots=True)
class Rules:
    bounds: Mapping[str, Bounds]
    targets: LatencyTargets
    after_seconds: float
    idle_seconds: float
    pause_seconds: float
    dry_run: bool

    @classmethod
    def of(cls, settings: ClusterSettings) -> Rules:
        """With no minimum given, a prompt pool keeps its last node, but an empty one may stay empty."""
        prompt, decode = settings.min_prompt_nodes, max(1, settings.min_decode_nodes)
        is_useful = settings.split != "never" and settings.max_prompt_nodes != 0
        return cls(
            {
                "prompt": Bounds(
                    prompt or 0, int(is_useful) if prompt is None else prompt, settings.max_prompt_nodes
                ),
                "decode": Bounds(decode, decode, settings.max_decode_nodes),
            },
            LatencyTargets(settings.ttft_slo_ms, settings.itl_slo_ms, settings.split, is_useful),
            settings.autoscale_after_seconds,
            settings.autoscale_idle_seconds,
            settings.autoscale_pause_seconds,
            settings.autoscale_dry_run,
        )
