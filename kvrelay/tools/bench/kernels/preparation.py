"""Compiles the rows' kernels in child processes, one for each core, which share Triton's cache on disk."""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence

import torch

from kvrelay.launch.child import Child, Parent
from kvrelay.tools.bench.kernels import attention, experts, latent, linear, recurrent
from kvrelay.tools.bench.kernels.cases import Case, Instance, select
from node_runtime.hardware.host_limits import usable_cores

PREPARE: dict[str, Callable[[Case, torch.device], Instance]] = {
    "attention": attention.prepare,
    "latent": latent.prepare,
    "linear": linear.prepare,
    "experts": experts.prepare,
    "recurrent": recurrent.prepare,
}
# A child's context and its largest row take so much of the device.
_CHILD_BYTES = 4 << 30
# Starting a child takes as long as compiling so many rows.
_LEAST_ROWS = 4


def compile_rows(names: Sequence[str], device: torch.device) -> None:
    """What a child fails to compile is left for the measurement, which then reports the error."""
    free_bytes, _ = torch.cuda.mem_get_info(device)
    count = min(usable_cores(), free_bytes // _CHILD_BYTES, len(names) // _LEAST_ROWS)
    if count < 2:
        return
    children = [
        Child(__name__, {"rows": names[first::count], "device": str(device)}) for first in range(count)
    ]
    try:
        for child in children:
            next(child.reports())
    finally:
        for child in children:
            child.ask_to_stop()
        for child in children:
            child.stop()


@torch.inference_mode()
def main() -> None:
    parent = Parent()
    parent.when_gone(lambda: os._exit(0))
    device = torch.device(parent.orders["device"])
    torch.cuda.set_device(device)
    torch.set_num_threads(1)
    for case, sizes in select(parent.orders["rows"]):
        for tokens in sizes:
            PREPARE[case.kernel](case, device)(tokens).launch()
            torch.cuda.empty_cache()
    parent.report()


if __name__ == "__main__":
    main()
