"""A plan as JSON, as sentences, and as a cluster file."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from kvrelay.launch import cluster_file
from kvrelay.tools.plan.goodput import Goodput
from kvrelay.tools.plan.search import Plan
from kvrelay.tools.plan.setup import Setup
from kvrelay.tools.plan.simulator.record import Cause
from kvrelay.tools.plan.sizing import MOST_NODES, Sizing
from kvrelay_common.cost_model.profile import CostProfile
from kvrelay_common.parallel import ParallelLayout
from kvrelay_common.presets import PRESETS
from kvrelay_common.settings.sections import layout_values

_DISK_CACHE_DIR = "kv-cache"  # beside the cluster file
_FORMAT, _VERSION = "kvrelay-plan", 1
_BAR_WIDTH = 32
_SURE_SHARE = 0.75  # of a priced pool, which is what is left of the memory and so magnifies any error
_PARTS = {"prompt": "the prompt pool", "decode": "the decode pool", "transfer": "the link"}
_FLAG_TO_RAISE: dict[Cause | None, str] = {Cause.DECODE_STEPS: "--itl-slo-ms", Cause.LINK: "--link-gbps"}
LATENCY_NAMES = {
    "first_token_ms": "First token",
    "mean_inter_token_ms": "A request's mean gap",
    "inter_token_ms": "Every gap",
}


@dataclass(frozen=True, slots=True)
class Report:
    plan: Plan
    too_long: int
    gpu_budget: int | None
    # Whether the rate is the highest that the GPUs keep up with, and not one that was asked for.
    fills_gpus: bool = False
    hf_overrides: dict[str, Any] | None = None

    @property
    def sizing(self) -> Sizing:
        return self.plan.sizing

    @property
    def setup(self) -> Setup:
        return self.plan.sizing.setup

    @property
    def output_a_gpu(self) -> float | None:
        """Tokens a second that each GPU generates."""
        requests, rate, gpus = self.plan.workload.requests, self.plan.workload.rate, self.sizing.gpus
        return rate and gpus and rate * sum(each.output_tokens for each in requests) / len(requests) / gpus

    def as_json(self) -> dict[str, Any]:
        setup, record = self.setup, self.sizing.record
        pools, curve_targets = self.sizing.pools or self.sizing.given, self.sizing.curve_targets
        cause = self._bottleneck()
        return {
            "format": _FORMAT,
            "version": _VERSION,
            "simulated": True,
            "meets_targets": self.sizing.pools is not None,
            "prompt_nodes": pools and pools.prompt_nodes,
            "decode_nodes": pools and pools.decode_nodes,
            "split": pools and pools.split,
            "gpus": pools and setup.gpus(pools),
            "pools": {role: _pool_json(profile, count) for role, profile, count in self._pools()},
            "quantization": setup.profile.quantization,
            "kv_cache_dtype": setup.profile.kv_cache_dtype,
            "priced": setup.profile.is_priced,
            "unsplit_gpus": self.plan.unsplit_gpus,
            "unsplit_requests_per_s": self.plan.unsplit_rate,
            "unsplit_layout": self.plan.unsplit_layout and dataclasses.asdict(self.plan.unsplit_layout),
            "unsplit_chunk_tokens": self.plan.unsplit_chunk_tokens,
            "output_tokens_per_s_per_gpu": self.output_a_gpu,
            "verdict": self.verdict(),
            "bottleneck": cause.part if cause else "none",
            "share_on_target": record.share_on_target,
            **record.latencies_ms(),
            "busy": record.busy,
            "split_share": record.split_requests / len(record.first_tokens),
            "cached_share": record.cached_tokens / record.prompt_tokens,
            "cached_shares": record.cached_shares(),
            **setup.tiers._asdict(),
            **setup.drafting._asdict(),
            "preemptions": record.preemptions,
            "output_tokens_per_s": record.output_rate,
            "most_live_requests": record.most_live_requests,
            "goodput": [
                {
                    "prompt_nodes": point.pools.prompt_nodes,
                    "decode_nodes": point.pools.decode_nodes,
                    "requests_per_s": point.rate,
                    "gives_way": point.gives_way.part if point.gives_way else "none",
                }
                for point in self.sizing.curve
            ],
            "goodput_targets": curve_targets and dataclasses.asdict(curve_targets),
            "requests": len(self.plan.workload.requests),
            "repeated": self.sizing.was_repeated,
            "requests_per_s": self.plan.workload.rate,
            "left_out_as_too_long": self.too_long,
            "targets": dataclasses.asdict(setup.targets),
            "on_target": setup.on_target,
            "model": setup.profile.model,
            "hardware": setup.profile.hardware,
            "link_gbps": setup.link.bytes_per_second * 8 / 1e9,
            "simulated_block_size": setup.block_size,
        }

    def verdict(self) -> str:
        pools, record = self.sizing.pools, self.sizing.record
        if given := self.sizing.given:
            prompt, outcome = _counted(given.prompt_nodes, "prompt node"), "met" if pools else "missed"
            return (
                f"The targets are {outcome} with {prompt} and {_counted(given.decode_nodes, 'decode node')}."
            )
        if self.sizing.beyond_hardware:
            flag = _FLAG_TO_RAISE.get(record.main_cause, "--ttft-slo-ms")
            return (
                f"No size can meet the targets: over {1 - self.setup.on_target:.0%} of requests miss them "
                f"even alone on a node. Raise {flag}, or use faster hardware."
            )
        if not pools:
            within = _counted(self.gpu_budget, "GPU") if self.gpu_budget else f"{MOST_NODES:,} nodes"
            return (
                f"No size within {within} meets the targets: at best {record.share_on_target:.0%} of "
                f"requests do, and {self.setup.on_target:.0%} must."
            )
        decode = _counted(pools.decode_nodes, "decode node")
        if self.fills_gpus:
            nodes = f"{_counted(pools.prompt_nodes, 'prompt node')} and " * bool(pools.prompt_nodes) + decode
            gpus = _counted(self.setup.gpus(pools), "GPU")
            return f"{gpus} can serve {self.plan.workload.rate:,.3g} requests a second, as {nodes}."
        if pools.prompt_nodes:
            prompt = _counted(pools.prompt_nodes, "prompt node")
            split = f", with --split {pools.split}" * (pools.split != self.sizing.split)
            return f"The smallest pools that meet the targets are {prompt} and {decode}{split}."
        best = max(self.sizing.curve, key=lambda point: point.rate, default=None)
        if self.sizing.split == "never":
            finding = "Without splitting,"
        elif best and not best.pools.prompt_nodes:
            finding = "Never splitting is best:"
        else:
            finding = "Splitting saves no node:"
        return f"{finding} the smallest cluster that meets the targets is {decode}."

    def lines(self) -> Iterator[str]:
        setup, record, rate = self.setup, self.sizing.record, self.plan.workload.rate
        arrivals = f"{rate:,.4g} a second" if rate else "all at once"
        yield f"Simulated: {len(self.plan.workload.requests):,} requests, {arrivals}, for {self.subject}."
        if setup.profile.is_priced:
            yield "Its steps are priced from the configuration, and were not measured."
        if self.sizing.was_repeated:
            yield "They are sent again and again, to see whether the pools keep up."
        if self.too_long:
            yield f"Left out: {_counted(self.too_long, 'request')} of over {setup.token_limit:,} tokens."
        yield from ("", self.verdict(), *self._pool_lines(), "")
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
        if self.output_a_gpu:
            yield f"Each GPU generates {self.output_a_gpu:,.0f} tokens a second."
        if record.cached_tokens:
            places = ", ".join(
                f"{place} {share:.0%}" for place, share in record.cached_shares().items() if share
            )
            yield f"{record.cached_tokens / record.prompt_tokens:.0%} of prompt tokens are cached: {places}."
        if busy := record.busy:
            yield f"The prompt nodes are busy {busy['prompt']:.0%} of the time, and links {busy['link']:.0%}."
        if cause := self._bottleneck():
            when = "as the load grows, " if self.sizing.pools else ""
            yield f"The bottleneck is {_PARTS[cause.part]}: {when}{cause.symptom}."
        if (curve := self.sizing.curve) and (held := self.sizing.curve_targets):
            tighter = f" with first tokens in {held.first_token_ms:,g} ms" * (held != setup.targets)
            yield ""
            gpus = _counted(max(setup.gpus(point.pools) for point in curve), "GPU")
            yield f"Goodput of {gpus}{tighter}, in requests a second:"
            yield from _bars(curve)

    @property
    def subject(self) -> str:
        return f"{short_name(self.setup.profile.model)} on {self.setup.profile.hardware}"

    def cluster_file(self) -> str:
        setup, profile, pools = self.setup, self.setup.profile, self.sizing.pools
        assert pools
        is_preset = profile.model in PRESETS
        settings: dict[str, Any] = {
            "version": cluster_file.VERSION,
            "model": profile.model,
            **({"load_format": "dummy"} if is_preset else {}),
            **({"hf_overrides": self.hf_overrides} if self.hf_overrides else {}),
            "prompt_nodes": pools.prompt_nodes,
            "decode_nodes": pools.decode_nodes,
            "split": pools.split,
            **self._layout_settings(),
            "dtype": profile.dtype,
            **({"quantization": profile.quantization} if profile.quantization else {}),
            **({"kv_cache_dtype": profile.kv_cache_dtype} if profile.kv_cache_dtype != "auto" else {}),
            "ttft_slo_ms": setup.targets.first_token_ms,
            "itl_slo_ms": setup.targets.inter_token_ms,
            "max_model_len": setup.token_limit,
            "max_num_seqs": profile.max_num_seqs,
            "max_num_batched_tokens": profile.step_tokens,
            **{key: gib for key, gib in setup.tiers._asdict().items() if gib},
            **({"disk_cache_dir": _DISK_CACHE_DIR} if setup.tiers.disk_cache_gib else {}),
        }
        for role, its_profile, _ in self._pools():
            # A node refuses a length that its pool cannot hold. Given none, it takes what the pool does hold.
            if its_profile.is_priced and setup.token_limit > _SURE_SHARE * its_profile.tokens_held:
                settings.pop("max_model_len", None)
            own = {
                "max_num_seqs": its_profile.max_num_seqs,
                "max_num_batched_tokens": its_profile.step_tokens,
            }
            own = {key: value for key, value in own.items() if value != settings[key]}
            if (hosts := its_profile.parallel.hosts) > 1:
                own["nnodes"] = hosts
            if own:
                settings.setdefault("pools", {})[role] = own
        note = "# The model is a shape with random weights. Name your own, and remove load_format.\n"
        if not is_preset:
            note = "# The model is only a configuration. Name its folder.\n" * profile.model.endswith(".json")
        return "# Sized by `kvrelay plan`.\n" + note + yaml.safe_dump(settings, sort_keys=False)

    def _pools(self) -> list[tuple[str, CostProfile, int]]:
        """The role, the profile and the nodes of each pool that has any."""
        setup, pools = self.setup, self.sizing.pools or self.sizing.given
        counts = (pools.prompt_nodes, pools.decode_nodes) if pools else (0, 0)
        profiles = setup.prompt_profile or setup.profile, setup.profile
        return [each for each in zip(("prompt", "decode"), profiles, counts, strict=True) if each[2]]

    def _pool_lines(self) -> Iterator[str]:
        pools, plan = self._pools(), self.plan
        if not any(profile.is_priced or profile.devices > 1 for _, profile, _ in pools):
            return
        for role, profile, count in pools:
            held, layout = _pool_json(profile, count), profile.parallel
            weights = f"{held['weights_gib']:.0f} GiB of weights and " if held["weights_gib"] else ""
            yield f"  {role.capitalize()}: {count} x {_counted(profile.devices, 'GPU')}, {layout}."
            yield (
                f"    Each GPU has {weights}{held['cache_gib']:.0f} GiB of cache, and a node holds "
                f"{held['cache_tokens']:,} tokens."
            )
        precision = filter(None, (pools[0][1].quantization, "FP8 KV" * (pools[0][1].kv_cache_dtype == "fp8")))
        total = _counted(sum(profile.devices * count for _, profile, count in pools), "GPU")
        yield f"  In all: {', '.join([total, *precision])}."
        if plan.unsplit_layout:
            outcome = f"take roughly {plan.unsplit_gpus} GPUs"
            if plan.unsplit_rate is not None:
                outcome = f"serve roughly {plan.unsplit_rate:,.3g} a second"
            steps = f", in steps of {tokens:,} tokens" if (tokens := plan.unsplit_chunk_tokens) else ""
            yield f"The best unsplit nodes that were tried would {outcome}: {plan.unsplit_layout}{steps}."

    def _layout_settings(self) -> dict[str, Any]:
        layouts = {role: _layout_keys(profile.parallel) for role, profile, _ in self._pools()}
        if all(each == layouts["decode"] for each in layouts.values()):
            return layouts["decode"]
        return {f"{role}_{key}": value for role, keys in layouts.items() for key, value in keys.items()}

    def _bottleneck(self) -> Cause | None:
        """What fails first under overload, at the curve's ratio that is nearest to the planned one."""
        pools, curve = self.sizing.pools, self.sizing.curve
        if not pools or not curve:
            return self.sizing.record.main_cause
        share = pools.prompt_nodes / pools.nodes
        return min(curve, key=lambda each: abs(each.pools.prompt_nodes / each.pools.nodes - share)).gives_way


def short_name(model: str) -> str:
    """A path's folders would not fit in a title."""
    path = Path(model)
    return model if not path.is_absolute() else path.parent.name if path.name == "config.json" else path.name


def layout_name(layout: ParallelLayout) -> str:
    """As in "DP8-TP2-EP". It is empty for one GPU."""
    sizes = {"DP": layout.data, "PP": layout.pipeline, "TP": layout.tensor}
    return "-".join(
        [f"{name}{size}" for name, size in sizes.items() if size > 1] + ["EP"] * layout.expert_parallel
    )


def _layout_keys(layout: ParallelLayout) -> dict[str, Any]:
    """The settings that differ from one rank's. Those of hosts have no form for one role."""
    usual, own = layout_values(ParallelLayout()), layout_values(dataclasses.replace(layout, hosts=1))
    return {key: value for key, value in own.items() if value != usual[key]}


def _pool_json(profile: CostProfile, nodes: int) -> dict[str, Any]:
    layout = profile.parallel
    return {
        "nodes": nodes,
        "gpus": nodes * profile.devices,
        "layout": dataclasses.asdict(layout),
        "weights_gib": profile.weight_bytes / 2**30 or None,
        "cache_gib": profile.kv_blocks * profile.block_bytes / layout.replica_ranks / 2**30,
        "cache_tokens": layout.data * profile.tokens_held,
    }


def _bars(curve: list[Goodput]) -> Iterator[str]:
    best = max(curve, key=lambda point: point.rate)
    for point in curve:
        bar = "#" * round(_BAR_WIDTH * point.rate / (best.rate or 1))
        pools = f"{point.pools.prompt_nodes:>4} prompt +{point.pools.decode_nodes:>4} decode"
        yield f"{pools}  {bar:<{_BAR_WIDTH}} {point.rate:,.4g}" + " (best)" * (
            point is best and best.rate > 0
        )


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)
