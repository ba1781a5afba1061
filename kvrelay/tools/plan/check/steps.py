"""Compares the steps that a benchmark timed on a GPU with their prices."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from kvrelay.tools.gpus import GPUS
from kvrelay.tools.plan.check.comparison import Comparison
from kvrelay.tools.plan.pricing.layouts import LayoutPricer, read_architecture
from kvrelay.tools.plan.pricing.rates import Rates, fitted_rates
from kvrelay.tools.plan.report import short_name
from kvrelay_common.parallel import ParallelLayout
from kvrelay_common.settings.cluster import read_settings
from kvrelay_common.text_files import read_text
from kvrelay_proto.errors import Reason, RelayError

_BOUND = 0.15


class _Details(BaseModel):
    step: tuple[int, int, int] | None = None  # sequences, the context of each, and the new tokens of each


class _Figure(BaseModel):
    description: str
    value: float = Field(ge=0)
    details: _Details


class _Results(BaseModel):
    format: Literal["kvrelay-bench"]
    machine: dict[str, Any]
    settings: dict[str, Any]
    figures: list[_Figure]


def compare_steps(path: Path) -> Iterator[Comparison]:
    try:
        results = _Results.model_validate_json(read_text(path))
    except ValidationError:
        raise RelayError(Reason.BAD_REQUEST, f"{path} is not from `kvrelay bench --output`.") from None
    device = str(results.machine.get("device"))
    gpu = next((gpu for name, gpu in GPUS.items() if name in device.lower()), None)
    timed = [(each, each.details.step) for each in results.figures if each.details.step and each.value]
    if not gpu or not timed:
        raise RelayError(
            Reason.BAD_REQUEST,
            f"{path} has no decode or prefill steps from an H100 or H200: its device is {device}.",
        )
    settings = read_settings(**results.settings)
    tensor = settings.tensor_parallel_size
    pricer = LayoutPricer(read_architecture(settings), settings, Rates(gpu, 0.0, fitted_rates()), tensor)
    profile = pricer.profile(ParallelLayout(tensor))
    costs, name = profile.costs, " ".join(filter(None, (short_name(settings.model), settings.quantization)))
    for figure, (sequences, context, new) in timed:
        if new == 1:
            priced = costs.step_seconds(sequences, sequences, sequences * costs.context(context))
        elif new > profile.step_tokens:
            priced = sequences * costs.prefill_seconds(0, new, profile.step_tokens)
        else:
            priced = costs.step_seconds(sequences * new, sequences, 0, sequences * costs.pairs(0, new))
        yield Comparison(
            name, figure.description, 1000 * sequences * new / figure.value, 1000 * priced, _BOUND
        )
