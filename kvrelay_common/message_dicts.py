"""Messages as plain dicts, for JSON. protobuf's own mapping turns 64-bit numbers into strings."""

from __future__ import annotations

from collections.abc import Mapping, MutableSequence
from typing import Any

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

_JSON_TYPES = {
    FieldDescriptor.CPPTYPE_BOOL: "boolean",
    FieldDescriptor.CPPTYPE_STRING: "string",
    FieldDescriptor.CPPTYPE_FLOAT: "number",
    FieldDescriptor.CPPTYPE_DOUBLE: "number",
}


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


def plain_schema(descriptor: Any) -> dict[str, Any]:
    """The JSON schema of what `to_plain` gives for the messages of this descriptor."""
    properties = {field.name: _field_schema(field) for field in descriptor.fields}
    return {"title": descriptor.name, "type": "object", "properties": properties, "required": [*properties]}


def _field_schema(field: Any) -> dict[str, Any]:
    message = field.message_type
    if message and message.GetOptions().map_entry:
        return {"type": "object", "additionalProperties": _field_schema(message.fields_by_name["value"])}
    schema = plain_schema(message) if message else {"type": _JSON_TYPES.get(field.cpp_type, "integer")}
    if field.is_repeated:
        return {"type": "array", "items": schema}
    return schema | {"type": [schema["type"], "null"]} if field.has_presence else schema
