"""Errors for a request that is at fault."""

from __future__ import annotations

from kvrelay_proto.errors import Reason, RelayError


def bad_request(message: str, field: str | None = None) -> RelayError:
    return RelayError(Reason.BAD_REQUEST, message, field)


def quoted(text: str, limit: int = 80) -> str:
    """A user's text, made short and printable enough for an error message."""
    return repr(text if len(text) <= limit else text[:limit] + "...")


def check_count(field: str, count: int, limit: int, unit: str = "entries") -> None:
    if count > limit:
        raise bad_request(f"{field} has {count} {unit}, and the limit is {limit}.", field)


def check_range(field: str, value: float, lowest: float, highest: float) -> None:
    if not lowest <= value <= highest:  # NaN fails too
        raise bad_request(f"{field} must be from {lowest} to {highest}, not {value}.", field)


def unknown_prefix(prefix_id: int) -> RelayError:
    """Another team's prefix gets this too, so that nobody learns of it."""
    return RelayError(
        Reason.UNKNOWN_PREFIX,
        f"prefix {prefix_id} is not loaded. `kvrelay prefix list` shows those that are.",
        "prefix_id",
    )
