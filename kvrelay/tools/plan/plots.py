"""Draws what the planner has found. Every picture says that it is simulated."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure as Picture

from kvrelay.tools.plan.estimate import MeanLoad
from kvrelay.tools.plan.report import Report, layout_name, short_name
from kvrelay_common.cost_model.profile import CostProfile

_DPI = 110
_FRONTIER_POINTS = 24
_POLICY_NAMES = {
    "never": "never, best chunk size",
    "always": "always, best ratio",
    "auto": "auto",
    "least_loaded": "auto, routed to the least loaded",
}


def draw_goodput(report: Report, path: Path) -> None:
    curve, targets = report.sizing.curve, report.sizing.curve_targets or report.setup.targets
    picture = Picture(figsize=(7, 3.6), layout="constrained")
    axes = picture.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    names = [f"{each.pools.prompt_nodes} + {each.pools.decode_nodes}" for each in curve]
    axes.bar_label(axes.bar(names, [each.rate for each in curve], width=0.6), fmt="%.4g")
    is_to_scale = (report.sizing.gpus or report.gpu_budget or 0) <= report.setup.gpus(curve[0].pools)
    if (rate := report.plan.workload.rate) and is_to_scale:
        axes.axhline(rate, color="0.3", linestyle="--", linewidth=1, label=f"the load's mean: {rate:.3g}")
        axes.legend(frameon=False, loc="upper right")
    axes.margins(y=0.2)
    axes.set(xlabel="Prompt nodes + decode nodes", ylabel="Goodput, requests a second")
    title = (
        f"Simulated: {report.subject}\n"
        f"First token within {targets.first_token_ms:g} ms, mean gap within {targets.inter_token_ms:g} ms"
    )
    axes.set_title(title, fontsize=10, parse_math=False)
    picture.savefig(path, dpi=_DPI)


def draw_frontier(report: Report, profiles: Sequence[CostProfile], path: Path) -> None:
    """Tokens a second for each GPU against those for each user, with the best layouts at each speed."""
    load, setup = MeanLoad.of(report.plan.workload.requests), report.setup
    profiles = [each for each in profiles if each.devices <= (report.gpu_budget or math.inf)]
    prefill = min(map(load.prefill_gpu_seconds, profiles))
    fastest = min(load.streaming(each, 0.0).gap_seconds for each in profiles)
    slowest = max(2 * setup.targets.inter_token_ms / 1000, 4 * fastest)
    picture = Picture(figsize=(7, 4.2), layout="constrained")
    axes = picture.subplots()
    axes.spines[["top", "right"]].set_visible(False)
    for name, is_split in ("Split", True), ("Not split", False):
        points = []
        for gap in np.geomspace(slowest, fastest, _FRONTIER_POINTS):
            options = []
            for profile in profiles:
                layout, steady = layout_name(profile.parallel), load.streaming(profile, gap, not is_split)
                if steady.gap_seconds <= gap:
                    options.append((steady.gpu_seconds + is_split * prefill, layout))
                if not is_split and (in_turns := load.taking_turns(profile, gap)):
                    options.append((in_turns, layout))
            if best := min(options, default=None):
                points.append((1 / gap, load.output / best[0], best[1]))
        (line,) = axes.plot([each[0] for each in points], [each[1] for each in points], label=name)
        for layout, (first, *_) in itertools.groupby(points, key=lambda point: point[2]):
            above = (3, 4 if is_split else -10)
            axes.annotate(
                layout, first[:2], above, textcoords="offset points", size=7, color=line.get_color()
            )
    if (gaps := report.sizing.record.mean_gaps) and report.output_a_gpu:
        axes.plot(1 / np.median(gaps), report.output_a_gpu, "ko", label="This plan, simulated")
    axes.legend(frameon=False)
    axes.set(xlabel="Tokens a second a user", ylabel="Output tokens a second a GPU", xlim=0, ylim=0)
    title = (
        f"Simulated: {report.subject}\nThe lines are calculated for a steady load, and name the decode layout"
    )
    axes.set_title(title, fontsize=10, parse_math=False)
    picture.savefig(path, dpi=_DPI)


def draw_study(results: dict[str, Any], path: Path) -> None:
    """A panel for each trace, and a group of bars for each size and target."""
    cells, profile = results["cells"], results["profile"]
    traces = list(dict.fromkeys(cell["trace"] for cell in cells))
    columns = min(2, len(traces))
    rows = math.ceil(len(traces) / columns)
    picture = Picture(figsize=(10, 0.8 + 2.8 * rows), layout="constrained")
    legend: dict[str, Any] = {}
    for number, trace in enumerate(traces, start=1):
        axes, own = picture.add_subplot(rows, columns, number), [c for c in cells if c["trace"] == trace]
        policies = [policy for policy in _POLICY_NAMES if any(cell[policy] for cell in own)]
        width = 0.8 / len(policies)
        for place, policy in enumerate(policies):
            places = [group + (place + 0.5) * width - 0.4 for group in range(len(own))]
            rates = [cell[policy]["requests_per_s_per_gpu"] if cell[policy] else 0 for cell in own]
            bars = legend[_POLICY_NAMES[policy]] = axes.bar(places, rates, width, color=f"C{place}")
            axes.bar_label(bars, fmt="%.3g", fontsize=7)
        axes.set_xticks(range(len(own)), [f"{c['gpus']} GPUs\n{c['inter_token_ms']:g} ms" for c in own])
        axes.set_title(f"{trace}, first token in {own[0]['first_token_ms']:g} ms", size=9, parse_math=False)
        axes.set_ylabel("Requests a second a GPU")
        axes.margins(y=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    below: Any = "outside lower center"  # matplotlib's annotations lack it
    picture.legend(list(legend.values()), list(legend), loc=below, ncols=len(legend), frameon=False)
    picture.suptitle(
        f"Simulated goodput: {short_name(profile['model'])} on {profile['hardware']}", parse_math=False
    )
    picture.savefig(path, dpi=_DPI)
