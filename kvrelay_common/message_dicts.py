"""Messages as plain dicts, for JSON. protobuf's own mapping turns 64-bit numbers into strings."""

from __future__ import annotations

from collections.abc import Mapping, MutableSequence
from typing import Any

from google.protobuf.message import Message


def to_plain(message: Message) -> dict[str, Any]:
    """Every field under its own name, with None for an optional one that is unset."""
    return {
        field.name: (
            None
            if field.has_presence and not message.HasField(field.name)
            else _plain_value(getattr(message, field.name))
        )
        for field in message.DESCRIPTOR.fields
    }


def _plain_value(value: Any) -> Any:
    if isinstance(value, Message):
        return to_plain(value)
    if isinstance(value, Mapping):
        return {key: _plain_value(value[key]) for key in sorted(value)}
    if isinstance(value, MutableSequence):
        return [_plain_value(each) for each in value]
    return value
