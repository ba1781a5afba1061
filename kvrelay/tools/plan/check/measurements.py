"""What a real cluster did with a check's loads, as a file that can be compared again without it."""

from __future__ import annotations

from pathlib import Path
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from kvrelay.tools.loadgen.summary import Targets
from kvrelay.tools.plan.setup import PoolSizes
from kvrelay.tools.traces import TraceRequest
from kvrelay_common.cost_model.model import LinkCost
from kvrelay_common.cost_model.profile import CostProfile
from kvrelay_common.text_files import read_text
from kvrelay_proto.errors import Reason, RelayError


class MeasuredLoad(BaseModel):
    model_config = ConfigDict(allow_inf_nan=False)

    name: str
    concurrency: int | None = Field(ge=1)
    tokens_per_s: float = Field(gt=0)
    # Percentiles, by the names of `Record.latencies_ms`.
    latencies_ms: dict[str, dict[str, float]]
    requests: list[TraceRequest] = Field(min_length=1)


class Measurements(BaseModel):
    format: Literal["kvrelay-check"] = "kvrelay-check"
    version: Literal[1] = 1
    profile: CostProfile
    layout: PoolSizes
    targets: Targets
    link: LinkCost
    loads: list[MeasuredLoad]

    def as_text(self) -> str:
        return self.model_dump_json() + "\n"


def read_measurements(path: Path) -> Measurements:
    try:
        return Measurements.model_validate_json(read_text(path))
    except ValidationError as error:
        first = error.errors()[0]
        place = "".join(f"{part}: " for part in first["loc"])
        raise RelayError(
            Reason.BAD_REQUEST,
            f"{path} is not from `kvrelay plan check --output` of this release ({place}{first['msg']}).",
        ) from None
