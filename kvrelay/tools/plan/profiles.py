"""Finds a cost profile by its name or its path."""

from __future__ import annotations

from pathlib import Path

from kvrelay_common.cost_model.profile import CostProfile, read_profile
from kvrelay_proto.errors import Reason, RelayError

_FOLDER = Path(__file__).with_name("measured")


def shipped_profiles() -> dict[str, Path]:
    return {path.stem: path for path in sorted(_FOLDER.glob("*.json"))}


def find_profile(name: str) -> CostProfile:
    shipped, path = shipped_profiles(), Path(name).expanduser()
    if path.is_file():
        return read_profile(path)
    if found := shipped.get(name.strip().lower().replace("_", "-")):
        return read_profile(found)
    names = f", or one of {', '.join(shipped)}" if shipped else ""
    raise RelayError(
        Reason.BAD_REQUEST, f"there is no profile {name!r}. Give a file from `kvrelay calibrate`{names}."
    )


def find_pool_profiles(decode: str, prompt: str | None) -> list[CostProfile]:
    """The decode nodes' profile, and then the prompt nodes' if they have their own."""
    profiles = [find_profile(name) for name in (decode, prompt) if name]
    for key in ("model", "dtype", "quantization", "kv_cache_dtype", "block_size"):
        first, last = getattr(profiles[0], key), getattr(profiles[-1], key)
        if first != last:
            raise RelayError(
                Reason.BAD_REQUEST,
                f"KV cannot pass between these nodes: {key} is {first} in --profile and {last} in "
                "--prompt-profile. Calibrate both with the same settings.",
            )
    return profiles
