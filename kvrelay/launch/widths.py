"""Refuses a tensor-parallel width that does not divide the model, before its weights are fetched."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

from kvrelay_common.model_files import resolve_model
from kvrelay_proto.errors import StartupError
from node_runtime.models.config import is_fused, read_config
from node_runtime.models.shard import Shard

if TYPE_CHECKING:  # every node imports this module, and has no other use for pydantic
    from kvrelay_common.settings.cluster import ClusterSettings


def check_width(folder: Path, width: int, flag: str = "--tensor-parallel-size") -> None:
    if not is_fused(folder):
        raise StartupError(
            f"{flag} is {width}, but only fused models (see docs/reference/models.md) can be divided. "
            "Leave it out."
        )
    config = read_config(folder)
    try:
        Shard.of(config, 0, width)
    except StartupError as error:
        raise StartupError(f"{flag} is {width}, but {error}") from None


def check_widths(
    settings: ClusterSettings, roles: Iterable[str] = ("prompt", "decode"), folder: Path | None = None
) -> None:
    """Without a `folder`, it blocks while it fetches the model's small files."""
    for role in roles:
        if (width := settings.width_of(role)) > 1:
            folder = folder or resolve_model(
                settings.model, revision=settings.revision, load_format=settings.load_format, weights=False
            )
            check_width(folder, width, settings.width_flag(role))
