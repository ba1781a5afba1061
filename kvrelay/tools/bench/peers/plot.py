"""Draws a comparison: a panel for each test, and a bar for each server."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure as Picture

from kvrelay.tools.bench.figures import Figure

_OURS, _THEIRS = "C0", "0.65"
_BAR_INCHES = 0.27
_MARGIN_BARS = 3


def draw(figures: Sequence[Figure], path: Path) -> None:
    panels: dict[str, list[Figure]] = {}
    for figure in figures:
        panels.setdefault(figure.description, []).append(figure)
    heights = [len(panel) + _MARGIN_BARS for panel in panels.values()]
    picture = Picture(figsize=(8, _BAR_INCHES * sum(heights)), layout="constrained")
    grid = picture.subplots(len(panels), squeeze=False, height_ratios=list(map(len, panels.values())))
    for (title, panel), axes in zip(panels.items(), grid.flat, strict=True):
        names = [figure.details["server"] for figure in panel]
        colours = [_OURS if name.startswith("kvrelay") else _THEIRS for name in names]
        bars = axes.barh(range(len(panel)), [figure.value for figure in panel], color=colours, height=0.7)
        axes.bar_label(bars, list(map(_label, panel)), padding=3, fontsize=9)
        axes.set_yticks(range(len(panel)), names, parse_math=False)
        axes.set_title(title, fontsize=10, loc="left")
        axes.set(xticks=[], xlim=(0, 1.6 * max(figure.value for figure in panel)))
        axes.invert_yaxis()
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    picture.savefig(path, dpi=130)


def _label(figure: Figure) -> str:
    label = f"{figure.value:,.0f} {figure.unit}"
    if waited := figure.details.get("first_token_ms"):
        return f"{label} (the prompt took {waited / 1000:.1f} s)"
    return label
