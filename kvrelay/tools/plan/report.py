"""A sizing as JSON, as sentences, and as a cluster file."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import yaml

from kvrelay.launch import cluster_file
from kvrelay.tools.loadgen.goodput import ENOUGH
from kvrelay.tools.loadgen.workload import Workload
from kvrelay.tools.plan.goodput import Goodput
from kvrelay.tools.plan.setup import Setup
from kvrelay.tools.plan.simulator.record import Cause
from kvrelay.tools.plan.sizing import MOST_NODES, Sizing
from kvrelay_common.presets import PRESETS

_FORMAT, _VERSION = "kvrelay-plan", 1
_BAR_WIDTH = 32
_PARTS = {"prompt": "the prompt pool", "decode": "the decode pool", "transfer": "the link"}
_FLAG_TO_RAISE: dict[Cause | None, str] = {Cause.DECODE_STEPS: "--itl-slo-ms", Cause.LINK: "--link-gbps"}
LATENCY_NAMES = {
    "first_token_ms": "First token",
    "mean_inter_token_ms": "A request's mean gap",
    "inter_token_ms": "Every gap",
}


@dataclass(frozen=True, slots=True)
class Report:
    setup: Setup
    workload: Workload
    too_long: int
    gpu_budget: int | None
    sizing: Sizing

    def as_json(self) -> dict[str, Any]:
        setup, layout, record = self.setup, self.sizing.layout, self.sizing.record
        pools, curve_targets = layout or self.sizing.given, self.sizing.curve_targets
        cause = self._bottleneck()
        return {
            "format": _FORMAT,
            "version": _VERSION,
            "simulated": True,
            "meets_targets": layout is not None,
            "prompt_nodes": pools and pools.prompt_nodes,
            "decode_nodes": pools and pools.decode_nodes,
            "split": pools and pools.split,
            "gpus": pools and pools.nodes * setup.profile.devices,
            "verdict": self.verdict(),
            "bottleneck": cause.part if cause else "none",
            "share_on_target": record.share_on_target,
            **record.latencies_ms(),
            "busy": record.busy,
            "split_share": record.split_requests / len(record.first_tokens),
            "cached_share": record.cached_tokens / record.prompt_tokens,
            "preemptions": record.preemptions,
            "output_tokens_per_s": record.output_rate,
            "most_live_requests": record.most_live_requests,
            "goodput": [
                {
                    "prompt_nodes": point.layout.prompt_nodes,
                    "decode_nodes": point.layout.decode_nodes,
                    "requests_per_s": point.rate,
                    "gives_way": point.gives_way.part if point.gives_way else "none",
                }
                for point in self.sizing.curve
            ],
            "goodput_targets": curve_targets and dataclasses.asdict(curve_targets),
            "requests": len(self.workload.requests),
            "repeated": self.sizing.was_repeated,
            "requests_per_s": self.workload.rate,
            "left_out_as_too_long": self.too_long,
            "targets": dataclasses.asdict(setup.targets),
            "model": setup.profile.model,
            "hardware": setup.profile.hardware,
            "link_gbps": setup.link.bytes_per_second * 8 / 1e9,
            "simulated_block_size": setup.block_size,
        }

    def verdict(self) -> str:
        layout, record = self.sizing.layout, self.sizing.record
        if given := self.sizing.given:
            prompt, outcome = _counted(given.prompt_nodes, "prompt node"), "met" if layout else "missed"
            return (
                f"The targets are {outcome} with {prompt} and {_counted(given.decode_nodes, 'decode node')}."
            )
        if self.sizing.beyond_hardware:
            flag = _FLAG_TO_RAISE.get(record.main_cause, "--ttft-slo-ms")
            return (
                f"No size can meet the targets: over {1 - ENOUGH:.0%} of requests miss them even alone on "
                f"a node. Raise {flag}, or use faster hardware."
            )
        if not layout:
            within = _counted(self.gpu_budget, "GPU") if self.gpu_budget else f"{MOST_NODES:,} nodes"
            return (
                f"No size within {within} meets the targets: at best {record.share_on_target:.0%} of "
                f"requests do, and {ENOUGH:.0%} must."
            )
        decode = _counted(layout.decode_nodes, "decode node")
        if layout.prompt_nodes:
            prompt = _counted(layout.prompt_nodes, "prompt node")
            split = f", with --split {layout.split}" * (layout.split != self.sizing.split)
            return f"The smallest pools that meet the targets are {prompt} and {decode}{split}."
        best = max(self.sizing.curve, key=lambda point: point.rate, default=None)
        if self.sizing.split == "never":
            finding = "Without splitting,"
        elif best and not best.layout.prompt_nodes:
            finding = "Never splitting is best:"
        else:
            finding = "Splitting saves no node:"
        return f"{finding} the smallest cluster that meets the targets is {decode}."

    def lines(self) -> Iterator[str]:
        setup, record, rate = self.setup, self.sizing.record, self.workload.rate
        arrivals = f"{rate:,.4g} a second" if rate else "all at once"
        yield f"Simulated: {len(self.workload.requests):,} requests, {arrivals}, for {self.subject}."
        if self.sizing.was_repeated:
            yield "They are sent again and again, to see whether the pools keep up."
        if self.too_long:
            yield f"Left out: {_counted(self.too_long, 'request')} of over {setup.token_limit:,} tokens."
        yield from ("", self.verdict(), "")
        yield f"{'Predicted, ms':<22}{'p50':>10}{'p90':>10}{'p99':>10}{'target':>10}"
        targets = {"first_token_ms": setup.targets.first_token_ms}
        targets["mean_inter_token_ms"] = setup.targets.inter_token_ms
        for name, found in record.latencies_ms().items():
            if found:
                figures = "".join(f" {found[percentile]:>9,.1f}" for percentile in ("p50", "p90", "p99"))
                target = f" {targets[name]:>9,g}" if name in targets else ""
                yield f"{LATENCY_NAMES[name]:<22}{figures}{target}"
        if self.sizing.beyond_hardware:
            return
        yield from ("", f"On target: {record.share_on_target:.1%} of requests.")
        if busy := record.busy:
            yield f"The prompt nodes are busy {busy['prompt']:.0%} of the time, and links {busy['link']:.0%}."
        if cause := self._bottleneck():
            when = "as the load grows, " if self.sizing.layout else ""
            yield f"The bottleneck is {_PARTS[cause.part]}: {when}{cause.symptom}."
        if (curve := self.sizing.curve) and (held := self.sizing.curve_targets):
            tighter = f" with first tokens in {held.first_token_ms:,g} ms" * (held != setup.targets)
            yield ""
            yield f"Goodput of {_counted(curve[0].layout.nodes, 'node')}{tighter}, in requests a second:"
            yield from _bars(curve)

    @property
    def subject(self) -> str:
        return f"{self.setup.profile.model} on {self.setup.profile.hardware}"

    def cluster_file(self) -> str:
        setup, profile, layout = self.setup, self.setup.profile, self.sizing.layout
        assert layout
        is_preset = profile.model in PRESETS
        settings = {
            "version": cluster_file.VERSION,
            "model": profile.model,
            **({"load_format": "dummy"} if is_preset else {}),
            "prompt_nodes": layout.prompt_nodes,
            "decode_nodes": layout.decode_nodes,
            "split": layout.split,
            **({"tensor_parallel_size": profile.devices} if profile.devices > 1 else {}),
            "dtype": profile.dtype,
            **({"quantization": profile.quantization} if profile.quantization else {}),
            **({"kv_cache_dtype": profile.kv_cache_dtype} if profile.kv_cache_dtype != "auto" else {}),
            "ttft_slo_ms": setup.targets.first_token_ms,
            "itl_slo_ms": setup.targets.inter_token_ms,
            "max_model_len": setup.token_limit,
            "max_num_seqs": profile.max_num_seqs,
            "max_num_batched_tokens": profile.step_tokens,
        }
        note = "# The model is a shape with random weights. Name your own, and remove load_format.\n"
        return "# Sized by `kvrelay plan`.\n" + note * is_preset + yaml.safe_dump(settings, sort_keys=False)

    def _bottleneck(self) -> Cause | None:
        """What fails first when the curve's layout that is nearest to the planned one is overloaded."""
        layout, curve = self.sizing.layout, self.sizing.curve
        if not layout or not curve:
            return self.sizing.record.main_cause
        share = layout.prompt_nodes / layout.nodes
        return min(
            curve, key=lambda each: abs(each.layout.prompt_nodes / each.layout.nodes - share)
        ).gives_way


def _bars(curve: list[Goodput]) -> Iterator[str]:
    best = max(curve, key=lambda point: point.rate)
    for point in curve:
        bar = "#" * round(_BAR_WIDTH * point.rate / (best.rate or 1))
        pools = f"{point.layout.prompt_nodes:>4} prompt +{point.layout.decode_nodes:>4} decode"
        yield f"{pools}  {bar:<{_BAR_WIDTH}} {point.rate:,.4g}" + " (best)" * (
            point is best and best.rate > 0
        )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
