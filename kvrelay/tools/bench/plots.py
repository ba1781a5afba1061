"""Draws the figures of a benchmark as one picture."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure as Picture
from matplotlib.ticker import NullFormatter, ScalarFormatter

from kvrelay.tools.bench.figures import Figure, rounded
from kvrelay.tools.loadgen.goodput import ENOUGH

_LATENCIES = {"first_token_ms": "Time to the first token, ms", "inter_token_ms": "Time between chunks, ms"}
_TARGET: dict[str, Any] = {"color": "0.4", "linestyle": "--", "linewidth": 1}


def draw(figures: Sequence[Figure], path: Path) -> bool:
    """Says whether there was anything to draw."""
    panels: list[Callable[[Axes], None]] = []
    if with_floors := [figure for figure in figures if figure.floor]:
        panels.append(partial(_against_floors, with_floors))
    for figure in figures:
        panels += [partial(_latency, figure, name) for name in _LATENCIES if name in figure.curves]
        if "rate" in figure.curves:
            panels.append(partial(_goodput, figure))
    if panels:
        picture = Picture(figsize=(8, 3 * len(panels)), layout="constrained")
        for panel, axes in zip(panels, picture.subplots(len(panels), squeeze=False).flat, strict=True):
            axes.spines[["top", "right"]].set_visible(False)
            panel(axes)
        picture.savefig(path, dpi=130)
    return bool(panels)


def _against_floors(figures: Sequence[Figure], axes: Axes) -> None:
    names = [textwrap.fill(figure.description, 48) for figure in figures]
    bars = axes.barh(names, [figure.of_floor or 0 for figure in figures], height=0.6)
    labels = [f"{rounded(each.value)} {each.unit}" for each in figures]
    axes.bar_label(bars, labels, label_type="center", color="w")
    axes.axvline(1, **_TARGET)
    axes.invert_yaxis()
    axes.set_xlabel("Share of the floor")


def _latency(figure: Figure, name: str, axes: Axes) -> None:
    axes.plot(figure.curves[name], figure.curves["percentile"])
    label = "target" if name == "first_token_ms" else "target for a request's mean"
    axes.axvline(figure.details["targets"][name], label=label, **_TARGET)
    axes.set(xlabel=_LATENCIES[name], ylabel="Percentile", xlim=0, ylim=(0, 102))
    _caption(axes, figure.description)


def _goodput(figure: Figure, axes: Axes) -> None:
    axes.plot(figure.curves["rate"], [100 * share for share in figure.curves["share_on_target"]], marker="o")
    axes.axhline(100 * ENOUGH, label=f"goodput: {figure.value:.3g} requests/s", **_TARGET)
    axes.set(xlabel="Requests a second", ylabel="On target, %", ylim=(0, 104))
    axes.set_xscale("log", base=2)
    axes.xaxis.set(major_formatter=ScalarFormatter(), minor_formatter=NullFormatter())
    _caption(axes, figure.description)


def _caption(axes: Axes, title: str) -> None:
    # A trace's name may hold dollar signs.
    axes.set_title(textwrap.fill(title, 80), fontsize=10, parse_math=False)
    axes.legend(frameon=False)
