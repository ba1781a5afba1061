"""How a coordinator is configured."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class CoordinatorSettings:
    model_name: str  # what requests call it
    model_source: str  # the hub name or folder
    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int = 50051
    split: str = "auto"
    max_model_len: int | None = None
    # How long a request waits when no decode node is ready.
    node_wait_seconds: float = 30.0
    # How long streams may take to finish when the coordinator is asked to stop.
    drain_seconds: float = 120.0
    ttft_slo_ms: float = 2000.0
    itl_slo_ms: float = 100.0
    other_model_names: tuple[str, ...] = ()
    log_format: str = "text"
    otlp_traces_endpoint: str | None = None
    autoscale: bool = False
    autoscale_dry_run: bool = False  # it turns the autoscaler on too
    min_prompt_nodes: int | None = None
    max_prompt_nodes: int | None = None
    min_decode_nodes: int = 1
    max_decode_nodes: int | None = None
    autoscale_after_seconds: float = 8.0
    autoscale_idle_seconds: float = 120.0
    autoscale_pause_seconds: float = 300.0
