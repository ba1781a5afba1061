"""A cost profile: what one node of a model on some hardware holds and how fast it is, as a JSON file."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from kvrelay_common.cost_model.cache_shape import CacheShape, GroupSize
from kvrelay_common.cost_model.model import PRICES, CostModel
from kvrelay_common.parallel import ParallelLayout
from kvrelay_proto.errors import Reason, RelayError

# Version 2 adds cache_groups and read_limits, and 3 a layout. A file gets the first version that holds it.
PROFILE_VERSION = 3
# No device is outside these, and a simulation's arithmetic would overflow.
_LEAST_SECONDS, _MOST_SECONDS = 1e-9, 1e6
_MOST_BYTES = 1e15
_ADVICE = "`kvrelay calibrate` writes one."


class CostProfile(BaseModel):
    """Its cache and limits are those of one replica, and its costs those of a replica's slowest stage."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False)

    model: str
    hardware: str
    dtype: str
    quantization: str | None = None
    kv_cache_dtype: Literal["auto", "fp8"] = "auto"
    devices: int = Field(1, ge=1)  # that one node takes
    layout: ParallelLayout | None = None  # None stands for tensor parallelism over all of them
    weight_bytes: int = Field(default=0, ge=0)  # on its fullest device; only a priced profile has this
    block_size: int = Field(ge=1)
    kv_blocks: int = Field(ge=1)
    kv_bytes_per_token: int = Field(ge=1)
    cache_groups: tuple[GroupSize, ...] = ()  # none stands for one of full attention
    max_model_len: int = Field(ge=1)
    max_num_seqs: int = Field(ge=1)
    step_tokens: int = Field(ge=1)
    pipeline_depth: int = Field(ge=1)
    # What a request's first token takes outside its steps, from a client on the same host.
    request_seconds: float = Field(0.0, ge=0, le=_MOST_SECONDS)
    # From the end of one step to the start of the next, if they cannot overlap (a pipeline_depth of 1).
    turnaround_seconds: float = Field(0.0, ge=0, le=_MOST_SECONDS)
    # As a fraction, on steps that the fit had not seen. None if the profile was not measured.
    median_error: float | None = Field(default=None, ge=0)
    costs: CostModel
    # The part of each of curve_seconds that replicas share, which goes with the mean of their tokens.
    shared_seconds: tuple[float, ...] = ()
    # If it is priced with an MTP head: the same node beside a pool that can have none. It is never stored.
    without_mtp: CostProfile | None = Field(default=None, exclude=True)

    @property
    def groups(self) -> tuple[GroupSize, ...]:
        return self.cache_groups or (GroupSize(self.kv_bytes_per_token),)

    @property
    def parallel(self) -> ParallelLayout:
        return self.layout or ParallelLayout(tensor=self.devices)

    @property
    def is_priced(self) -> bool:
        """Whether it was calculated from the model's configuration, and not measured."""
        return self.weight_bytes > 0

    @property
    def in_lockstep(self) -> bool:
        """Whether the replicas step together, as those that share experts do."""
        return self.parallel.data > 1 and bool(self.shared_seconds or self.costs.expert_share)

    @property
    def block_bytes(self) -> int:
        """On all of a replica's ranks. Groups share the pool's blocks, so the largest sets their size."""
        return max(
            group.token_bytes * self.block_size or group.state_bytes // group.state_blocks
            for group in self.groups
        )

    @property
    def tokens_held(self) -> int:
        """The longest sequence that the pool holds."""
        return CacheShape(self.groups, self.block_size).tokens_in(self.kv_blocks)

    @model_validator(mode="after")
    def _check_layout(self) -> CostProfile:
        layout, shared, curve = self.parallel, self.shared_seconds, self.costs.curve_seconds
        if min(layout.tensor, layout.pipeline, layout.data, layout.hosts) < 1 or layout.ranks != self.devices:
            raise ValueError("the layout's sizes must be positive, and their product must be `devices`")
        is_part = len(shared) == len(curve) and all(0 <= a < b for a, b in zip(shared, curve, strict=True))
        if shared and not is_part:
            raise ValueError("shared_seconds must have a part of each of curve_seconds")
        return self

    @field_validator("cache_groups")
    @classmethod
    def _check_groups(cls, groups: tuple[GroupSize, ...]) -> tuple[GroupSize, ...]:
        for group in groups:
            if not all(0 <= figure <= _MOST_BYTES for figure in dataclasses.astuple(group)):
                raise ValueError(f"a group's figures must be from 0 to {_MOST_BYTES:g}")
            is_pages = group.token_bytes and not (group.state_bytes or group.state_blocks)
            is_state = group.state_bytes and group.state_blocks and not (group.token_bytes or group.window)
            if not (is_pages or is_state):
                raise ValueError("give a group token_bytes, or else both state_bytes and state_blocks")
        if sum(bool(group.state_blocks) for group in groups) > 1:
            raise ValueError("only one group may hold a state")
        return tuple(sorted(groups, key=lambda group: (group.state_blocks, group.window)))

    @field_validator("costs")
    @classmethod
    def _check_costs(cls, costs: CostModel) -> CostModel:
        if not all(_LEAST_SECONDS <= seconds <= _MOST_SECONDS for seconds in costs.curve_seconds):
            raise ValueError(f"curve_seconds must be from {_LEAST_SECONDS:g} to {_MOST_SECONDS:g}")
        for name in PRICES:
            if getattr(costs, name) > _MOST_SECONDS:
                raise ValueError(f"{name} must be at most {_MOST_SECONDS:g}")
        if bool(costs.expert_seconds) != (0 < costs.expert_share < 1):
            raise ValueError("give both expert_seconds and an expert_share below 1, or neither")
        return costs


def write_profile(profile: CostProfile, path: Path) -> None:
    content = {"version": PROFILE_VERSION, **profile.model_dump(mode="json")}
    if not profile.layout:
        content["version"] = 2
        del content["layout"], content["weight_bytes"], content["shared_seconds"]
        if not (profile.cache_groups or profile.costs.read_limits):
            content["version"] = 1
            del content["cache_groups"], content["costs"]["read_limits"]
    try:
        path.write_text(json.dumps(content, indent=1) + "\n", encoding="utf-8")
    except OSError as error:
        raise RelayError(Reason.BAD_REQUEST, f"cannot write {path}: {error.strerror}.") from None


def read_profile(path: Path) -> CostProfile:
    content = _read_json(path)
    if not isinstance(content, dict) or "version" not in content or "costs" not in content:
        raise _bad(f"{path} is not a cost profile: it needs `version` and `costs`. {_ADVICE}")
    if str(version := content.pop("version")).removesuffix(".0") not in map(
        str, range(1, PROFILE_VERSION + 1)
    ):
        raise _bad(
            f"{path} is a cost profile of version {version!r}, and this release reads versions 1 to "
            f"{PROFILE_VERSION}. Upgrade kvrelay, or run `kvrelay calibrate` again."
        )
    try:
        return CostProfile.model_validate(content)
    except ValidationError as error:
        first = error.errors()[0]
        place = ".".join(map(str, first["loc"])) or "layout"
        problem = first["msg"].removeprefix("Value error, ")
        raise _bad(f"{path}: {place}: {problem[0].lower()}{problem[1:]}.") from None


def _read_json(path: Path) -> Any:
    try:
        # Given bytes, json finds the encoding and skips a byte order mark.
        return json.loads(
            path.read_bytes(), object_pairs_hook=lambda pairs: {key.lower(): value for key, value in pairs}
        )
    except OSError as error:
        raise _bad(f"cannot read {path}: {error.strerror}.") from None
    except json.JSONDecodeError as error:
        raise _bad(f"{path}, line {error.lineno}, is not JSON: {error.msg}. {_ADVICE}") from None
    except (ValueError, RecursionError):
        raise _bad(f"{path} is not a cost profile in JSON. {_ADVICE}") from None


def _bad(message: str) -> RelayError:
    return RelayError(Reason.BAD_REQUEST, message)
