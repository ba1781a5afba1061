"""How fast a device moves bytes when it does nothing else."""

from __future__ import annotations

import statistics
import time

import torch

# Far more than any cache holds.
_BYTES = {"cpu": 128 << 20}
_ACCELERATOR_BYTES = 2 << 30


def copy_rate(device: torch.device) -> float:
    """Bytes read and written a second, in a plain copy."""
    source = torch.ones(_BYTES.get(device.type, _ACCELERATOR_BYTES), dtype=torch.uint8, device=device)
    target, rates = source.clone(), []
    copies = 1 if device.type == "cpu" else 10  # so that launching and waiting count for nothing
    for _ in range(5):
        began = time.perf_counter()
        for _ in range(copies):
            target.copy_(source)
        target[0].item()
        rates.append(copies * 2 * source.nbytes / (time.perf_counter() - began))
    return statistics.median(rates)
