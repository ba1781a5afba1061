"""The cards for which the doctor and the planner size a model without having one."""

from __future__ import annotations

from dataclasses import dataclass

# What the shipped profiles leave on a fused model's card for the driver, the graphs and a step's work.
WORKING_BYTES = 3 << 30


@dataclass(frozen=True, slots=True)
class Gpu:
    """The cards differ only in their memory. CUDA shows a little less of it than they are sold with."""

    name: str
    memory_bytes: int
    copy_bytes_per_second: float


GPUS = {"h100": Gpu("H100 80 GB", 79 << 30, 3.0e12), "h200": Gpu("H200 141 GB", 139 << 30, 4.3e12)}
