"""What a benchmark finds, and the file that it is saved in."""

from __future__ import annotations

import dataclasses
import datetime
import platform
from dataclasses import dataclass, field
from importlib import metadata
from typing import Any

from kvrelay_proto import RELEASE
from node_runtime.hardware.host_limits import usable_cores

RESULTS_FORMAT = "kvrelay-bench"
RESULTS_VERSION = 1


@dataclass(slots=True)
class Figure:
    name: str
    description: str
    value: float
    unit: str
    # The value that the hardware alone would allow, in the same unit.
    floor: float | None = None
    details: dict[str, Any] = field(default_factory=dict)
    # Lists of equal length, for plots.
    curves: dict[str, list[float]] = field(default_factory=dict)
    # If it is set, it is printed on the figure's line in place of the details.
    remark: str = ""

    @property
    def of_floor(self) -> float | None:
        return self.value / self.floor if self.floor else None


def results(figures: list[Figure], settings: dict[str, Any], device: str) -> dict[str, Any]:
    return {
        "format": RESULTS_FORMAT,
        "version": RESULTS_VERSION,
        "taken_at": datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds"),
        "machine": {"device": device, "cores": usable_cores(), "architecture": platform.machine()},
        "software": {
            "kvrelay": RELEASE,
            "torch": metadata.version("torch"),
            "python": platform.python_version(),
        },
        "settings": settings,
        "figures": [{**dataclasses.asdict(figure), "of_floor": figure.of_floor} for figure in figures],
    }


def rounded(value: float) -> str:
    """Four digits or more, and no exponent for a large number."""
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
