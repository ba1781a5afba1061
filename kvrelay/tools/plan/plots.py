"""Draws what the planner has found. Every picture says that it is simulated."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure as Picture

from kvrelay.tools.plan.report import Report

_DPI = 110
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
    names = [f"{each.layout.prompt_nodes} + {each.layout.decode_nodes}" for each in curve]
    axes.bar_label(axes.bar(names, [each.rate for each in curve], width=0.6), fmt="%.4g")
    layout, budget = report.sizing.layout, (report.gpu_budget or 0) // report.setup.profile.devices
    is_to_scale = (layout.nodes if layout else budget) <= curve[0].layout.nodes
    if (rate := report.workload.rate) and is_to_scale:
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
        policies = [policy for policy in _POLICY_NAMES if own[0][policy]]
        width = 0.8 / len(policies)
        for place, policy in enumerate(policies):
            places = [group + (place + 0.5) * width - 0.4 for group in range(len(own))]
            rates = [cell[policy]["requests_per_s_per_gpu"] for cell in own]
            bars = legend[_POLICY_NAMES[policy]] = axes.bar(places, rates, width, color=f"C{place}")
            axes.bar_label(bars, fmt="%.3g", fontsize=7)
        axes.set_xticks(range(len(own)), [f"{c['gpus']} GPUs\n{c['inter_token_ms']:g} ms" for c in own])
        axes.set_title(f"{trace}, first token in {own[0]['first_token_ms']:g} ms", size=9, parse_math=False)
        axes.set_ylabel("Requests a second a GPU")
        axes.margins(y=0.1)
        axes.spines[["top", "right"]].set_visible(False)
    below: Any = "outside lower center"  # matplotlib's annotations lack it
    picture.legend(list(legend.values()), list(legend), loc=below, ncols=len(legend), frameon=False)
    picture.suptitle(f"Simulated goodput: {profile['model']} on {profile['hardware']}", parse_math=False)
    picture.savefig(path, dpi=_DPI)
