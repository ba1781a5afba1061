"""How fast kernels and collectives are, from constants that scripts/fit_rates.py fitted to timings."""

from __future__ import annotations

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from kvrelay.tools.gpus import GPUS, Gpu
from kvrelay_proto.errors import Reason, RelayError

RATES_FILE = Path(__file__).with_name("rates.json")
GPUS_A_HOST = 8
# No timing between hosts is published. A ring takes about this long to cross each boundary.
_HOP_SECONDS = 5e-6
_LINK_EFFICIENCY = 0.9


class Roofline(BaseModel):
    fixed_seconds: float
    copy_share: float  # of a plain copy's rate, at which it moves its bytes
    flops_per_second: float
    overlap: float  # 1 if moving and computing add up, and more as the longer hides the shorter


class Collective(BaseModel):
    """Within a host. Messages of middling size are slower than a line through the two ends."""

    fixed_seconds: float
    seconds_per_root_byte: float
    bytes_per_second: float


class FittedRates(BaseModel):
    version: Literal[1] = 1
    credit: str
    kernels: dict[str, Roofline]
    collectives: dict[str, dict[int, Collective]]  # by name, and then by ranks


@functools.cache
def fitted_rates() -> FittedRates:
    return FittedRates.model_validate_json(RATES_FILE.read_bytes())


def find_gpu(name: str) -> Gpu:
    if gpu := GPUS.get(name.strip().lower()):
        return gpu
    raise RelayError(
        Reason.BAD_REQUEST,
        f"--gpu is {name!r}, and only {' and '.join(GPUS)} can be priced. For another card, give --profile "
        "a file from `kvrelay calibrate`.",
    )


@dataclass(frozen=True, slots=True)
class Rates:
    gpu: Gpu
    link_bytes_per_second: float  # of each GPU's network port
    fitted: FittedRates

    def kernel_seconds(self, kernel: str, moved_bytes: float, flops: float = 0.0) -> float:
        line = self.fitted.kernels[kernel]
        moving = moved_bytes / (line.copy_share * self.gpu.copy_bytes_per_second)
        computing = flops / line.flops_per_second
        return line.fixed_seconds + (moving**line.overlap + computing**line.overlap) ** (1 / line.overlap)

    def added_seconds(self, kernel: str, moved_bytes: float, flops: float = 0.0) -> float:
        """What more work adds to a kernel that runs anyway."""
        return self.kernel_seconds(kernel, moved_bytes, flops) - self.fitted.kernels[kernel].fixed_seconds

    def collective_seconds(self, name: str, size: float, ranks: int, hosts: int = 1) -> float:
        """`size` is the larger of a rank's input and output, in bytes. The ranks are spread over `hosts`."""
        if ranks == 1:
            return 0.0
        timed = self.fitted.collectives[name]
        near = min((each for each in timed if each >= ranks), default=max(timed))
        line, passes = timed[near], 2 if name == "all_reduce" else 1
        moving = size / line.bytes_per_second * (1 - 1 / ranks) / (1 - 1 / near)
        if hosts > 1:
            port = _LINK_EFFICIENCY * self.link_bytes_per_second
            # An all-to-all uses each rank's own port, and a ring uses those of all the host's ranks.
            crossing = size * (1 - 1 / hosts) if name == "alltoall" else passes * size * hosts / ranks
            moving = max(moving, crossing / port) + passes * hosts * _HOP_SECONDS
        starting = line.fixed_seconds * max(1, ranks / near)
        return starting + line.seconds_per_root_byte * math.sqrt(size) + moving
