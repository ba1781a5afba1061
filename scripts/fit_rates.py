"""Fits the constants by which `kvrelay plan --model` prices steps. It needs SciPy and PyArrow.

    kvrelay bench kernels --output kernels.json
    python scripts/fit_rates.py kernels.json nccl_perf.parquet

The second file has NCCL's timings on H100s, as aiconfigurator publishes them.
"""

from __future__ import annotations

import json
import sys
from collections import defaultdict
from pathlib import Path

import numpy as np
import pyarrow.parquet
from scipy.optimize import least_squares

from kvrelay.tools.gpus import GPUS
from kvrelay.tools.plan.pricing.rates import RATES_FILE, Collective, FittedRates, Roofline

_CREDIT = (
    "kernels: fitted to kvrelay's own timings on {device}. collectives: fitted to timings of NCCL {version} "
    "on H100s, published by NVIDIA in ai-dynamo/aiconfigurator (Apache-2.0)."
)
# These two make Llama-3.1-8B's measured steps add up. Under a long load a card lowers its clock, and the
# norms, rope and activations have no timings of their own.
_SUSTAINED_SHARE = 0.88
_ELEMENTWISE = Roofline(fixed_seconds=1e-6, copy_share=0.9, flops_per_second=1e15, overlap=1)
# A kernel that was not timed gets the timings of one that differs little.
_LIKE = {
    "linear/fp8-static": "linear/fp8",
    "linear/mixed": "linear/unquantized",
    "experts/nvfp4": "experts/mxfp4",
    "experts/fp8-static": "experts/fp8",
    "experts/fp8-weights": "experts/fp8",
}


def fit_roofline(rows: list[tuple[float, float, float]], copy_rate: float) -> Roofline:
    moved, flops, seconds = np.array(rows).T

    def errors(values: np.ndarray) -> np.ndarray:
        fixed_us, share, teraflops, overlap = values
        both = (moved / share / copy_rate) ** overlap + (flops / teraflops / 1e12) ** overlap
        # A slight pull settles the constants that these rows say nothing about.
        pull = 0.05 * np.log(values / first)
        return np.append(np.log((fixed_us / 1e6 + both ** (1 / overlap)) / seconds), pull)

    first = np.array([5, 0.9, 600, 2.5])
    fixed_us, share, teraflops, overlap = least_squares(
        errors, first, bounds=([0.5, 0.1, 5, 1], [200, 1.1, 1600, 4])
    ).x
    return Roofline(
        fixed_seconds=fixed_us / 1e6,
        copy_share=share,
        flops_per_second=_SUSTAINED_SHARE * teraflops * 1e12,
        overlap=overlap,
    )


def fit_collective(rows: list[tuple[float, float]]) -> Collective:
    size, seconds = np.array(rows).T
    terms = np.stack([np.ones_like(size), np.sqrt(size), size], 1) / seconds[:, None]
    fixed, root, per_byte = np.linalg.lstsq(terms, np.ones_like(size), rcond=None)[0]
    return Collective(fixed_seconds=fixed, seconds_per_root_byte=root, bytes_per_second=1 / per_byte)


def main(kernels_file: str, nccl_file: str) -> None:
    results = json.loads(Path(kernels_file).read_bytes())
    device = results["machine"]["device"]
    copy_rate = next(gpu.copy_bytes_per_second for name, gpu in GPUS.items() if name in device.lower())
    kernels, collectives = defaultdict(list), defaultdict(lambda: defaultdict(list))
    for figure in results["figures"]:
        if kernel := (details := figure["details"]).get("kernel"):
            if kernel in ("linear", "experts"):
                kernel += "/" + details["format"].replace("bf16", "unquantized")
            elif kernel != "recurrent":
                kernel += "/prefill" if details["tokens"] > 128 else "/decode"
            kernels[kernel].append((details["bytes"], details["flops"], figure["value"] / 1e6))
    kernels |= {name: kernels[timed] for name, timed in _LIKE.items() if name not in kernels}
    published = pyarrow.parquet.read_table(nccl_file).to_pylist()
    for row in published:
        if row["nccl_dtype"] == "half":
            collectives[row["op_name"]][row["num_gpus"]].append(
                (2 * row["message_size"], row["latency"] / 1e3)
            )
    rates = FittedRates(
        credit=_CREDIT.format(device=device, version=published[0]["version"]),
        kernels={name: fit_roofline(rows, copy_rate) for name, rows in kernels.items()}
        | {"elementwise": _ELEMENTWISE},
        collectives={
            name: {ranks: fit_collective(rows) for ranks, rows in by_ranks.items()}
            for name, by_ranks in collectives.items()
        },
    )
    rounded = json.loads(rates.model_dump_json(), parse_float=lambda text: float(f"{float(text):.3g}"))
    RATES_FILE.write_text(json.dumps(rounded, indent=1, sort_keys=True) + "\n", encoding="utf-8")


if __name__ == "__main__":
    main(*sys.argv[1:])
