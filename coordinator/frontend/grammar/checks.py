"""Validates a finished output against the keywords of its schema that no grammar can enforce."""

from __future__ import annotations

import contextlib
import functools
import json
import math
from collections.abc import Iterator
from fractions import Fraction
from typing import Any

import jsonschema
import regex
from referencing import Registry

from coordinator.frontend.chat.reply_format import ReplyFormat
from coordinator.frontend.chat.reply_parser import ReplyParser

Faults = Iterator[jsonschema.ValidationError]


def find_violation(
    schema: dict[str, Any] | None, reply: ReplyFormat, text: str, was_free: bool = False
) -> str | None:
    """What is wrong with the reply's calls of strict tools or, if it has no calls, with its content."""
    parsed = ReplyParser(reply).add(text, is_last=True)
    calls: dict[int, list[str]] = {}
    for call in parsed.calls:
        calls.setdefault(call.index, [call.name or ""]).append(call.arguments)
    strict = {tool.name: tool.parameters for tool in reply.tools if tool.strict}
    documents = [(strict[name], "".join(parts)) for name, *parts in calls.values() if name in strict]
    if schema is not None and not calls:
        documents = [(schema, parsed.content)]
    return next(filter(None, (violation(each, document, was_free) for each, document in documents)), None)


def violation(schema: dict[str, Any], document: str, was_free: bool = False) -> str | None:
    """`was_free` says that no grammar may have held the document to JSON."""
    try:
        value = json.loads(document) if was_free else json.JSONDecoder().raw_decode(document.lstrip())[0]
    except ValueError:
        # Under a grammar, only the client's own stop can cut it short.
        return "it is not JSON" if was_free else None
    dialect = jsonschema.validators.validator_for(schema, default=jsonschema.Draft202012Validator)
    overrides: dict[str, Any] = {
        "pattern": _pattern,
        "multipleOf": _multiple_of,
        "propertyNames": _property_names,
    }
    if dialect is jsonschema.Draft202012Validator:
        overrides["items"] = _items
    for key in {"exclusiveMinimum", "exclusiveMaximum"} & dialect.VALIDATORS.keys():
        overrides[key] = functools.partial(_unless_flag, dialect.VALIDATORS[key])
    # Without $schema, which would bring the stock keywords back below a reference to the root.
    root = {key: each for key, each in schema.items() if key != "$schema"}
    # An empty registry, so that a reference is never fetched.
    validator = jsonschema.validators.extend(dialect, overrides)(root, registry=Registry())
    fault = jsonschema.exceptions.best_match(validator.iter_errors(value))
    return fault and f"{fault.validator} at {fault.json_path}: {fault.message}"


def _pattern(validator: Any, pattern: str, value: Any, schema: Any) -> Faults:
    """Unlike re, regex reads JavaScript's named groups and Unicode classes."""
    # The rewrite has compiled each pattern that it left to this check.
    with contextlib.suppress(regex.error):
        if isinstance(value, str) and not regex.search(pattern, value):
            yield jsonschema.ValidationError(f"{value!r} does not match {pattern!r}")


def _multiple_of(validator: Any, step: float, value: Any, schema: Any) -> Faults:
    """In decimal: as doubles, 0.07 is no multiple of 0.01."""
    if validator.is_type(value, "number") and (
        abs(value) == math.inf or Fraction(str(value)) % Fraction(str(step))
    ):
        yield jsonschema.ValidationError(f"{value} is not a multiple of {step}")


def _property_names(validator: Any, names: Any, value: Any, schema: Any) -> Faults:
    """pydantic lists the keys of an IntEnum as numbers."""
    for key in value if isinstance(value, dict) else ():
        is_listed = regex.fullmatch(r"-?[0-9]+", key) and _is_listed(validator, names, int(key))
        if not is_listed:
            yield from validator.descend(key, names)


def _is_listed(validator: Any, names: Any, number: int) -> bool:
    """Rules for strings let any number pass, so a list shows in that it refuses another."""
    return not any(validator.descend(number, names)) and any(validator.descend(math.pi, names))


def _unless_flag(keyword: Any, validator: Any, bound: Any, value: Any, schema: Any) -> Faults:
    """zod writes draft 4's `"exclusiveMinimum": true` under later drafts too. The grammar enforces it."""
    if not isinstance(bound, bool):
        yield from keyword(validator, bound, value, schema)


def _items(validator: Any, items: Any, value: Any, schema: Any) -> Faults:
    """A schema that names no draft may write a tuple as draft 7 does."""
    dialect = jsonschema.Draft7Validator if isinstance(items, list) else jsonschema.Draft202012Validator
    yield from dialect.VALIDATORS["items"](validator, items, value, schema)
