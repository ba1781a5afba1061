"""Rewrites a JSON schema into the keywords that llguidance enforces.

A rewrite may admit fewer values than the original. Where it admits more, it sets `needs_check`, and each
finished output is then validated against the original.
"""

from __future__ import annotations

import itertools
import json
import math
from dataclasses import dataclass
from typing import Any

import regex
from llguidance import LLMatcher
from referencing import Registry
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, specification_with

from coordinator.frontend.grammar.patterns import with_plain_classes, without_look_around

Schema = dict[str, Any]

_BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_COUNTS = ("minProperties", "maxProperties")
_COPIED = (
    *("type", "const", "enum", "required", "minItems", "maxItems", "minLength", "maxLength", "multipleOf"),
    *_BOUNDS,
    *_COUNTS,
)
_REFUSED = (
    *("not", "if", "contains", "dependencies", "dependentRequired", "dependentSchemas"),
    *("unevaluatedItems", "unevaluatedProperties", "$dynamicRef", "$recursiveRef"),
)
# Any other keyword is an annotation.
_ASSERTIONS = frozenset((
    *_COPIED, *_REFUSED, "$ref", "allOf", "anyOf", "oneOf", "items", "prefixItems", "uniqueItems", "pattern",
    "format", "properties", "patternProperties", "additionalProperties", "propertyNames",
))  # fmt: skip
KEY_FORMATS = {
    "uuid": r"^[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}$",
    "date": r"^\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])$",
}
# llguidance holds a number as a double, and writes a range with 64-bit integers.
_LARGEST_EXACT = 2**53
_LARGEST_BOUND = 9_223_372_036_854_000_000
# The most arrays that are spelled out to keep the items of a small enum unique. Five values make 326.
_MOST_ARRAYS = 400


@dataclass(frozen=True, slots=True)
class _Node:
    """A subschema, with the resolver for the references in it."""

    schema: Any
    resolver: Any


class SchemaRewriter:
    def __init__(self, schema: Schema, best_effort: bool = False) -> None:
        """With `best_effort`, a keyword that would be refused is left out."""
        self.needs_check = False
        self._best_effort = best_effort
        self._dialect = specification_with(str(schema.get("$schema")), default=DRAFT202012)
        # An empty registry, so that a reference is never fetched.
        self._root = _Node(schema, Registry().resolver_with_root(self._dialect.create_resource(schema)))
        self._names: dict[tuple[int, frozenset[str]], str] = {}
        self._pending: list[tuple[str, _Node, frozenset[str]]] = []

    def rewrite(self) -> Schema:
        # Every target of a reference moves to $defs, because the rewrite changes the paths to them.
        root, definitions = self._reference(self._root), {}
        while self._pending:
            name, node, tags = self._pending.pop()
            if tags:
                required = [*node.schema.get("required", []), *sorted(tags)]
                tagged = {"type": "object", **node.schema, "required": list(dict.fromkeys(required))}
                node = _Node(tagged, node.resolver)
            definitions[name] = self._rewrite(node)
        options = {key: value for key, value in self._root.schema.items() if key == "x-guidance"}
        return {**root, "$defs": definitions, **options}

    def _reference(self, node: _Node, tags: frozenset[str] = frozenset()) -> Schema:
        """`tags` are properties to require besides the node's own."""
        key = id(node.schema), tags
        if key not in self._names:
            self._names[key] = str(len(self._names))
            self._pending.append((self._names[key], node, tags))
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _child(self, parent: _Node, schema: Any) -> _Node:
        if not isinstance(schema, dict | bool):
            raise ValueError(f"a subschema must be an object or a boolean, not {json.dumps(schema)[:80]}.")
        if isinstance(schema, bool):
            return _Node(schema, parent.resolver)
        return _Node(schema, parent.resolver.in_subresource(self._dialect.create_resource(schema)))

    def _target(self, node: _Node) -> _Node:
        try:
            found = node.resolver.lookup(node.schema["$ref"])
        except Unresolvable:
            raise ValueError(f"the $ref {node.schema['$ref']!r} points to nothing in the schema.") from None
        return _Node(found.contents, found.resolver)

    def _followed(self, node: _Node) -> _Node:
        """Past any reference that stands alone."""
        seen = set()
        while _keywords(node.schema) == {"$ref"} and id(node.schema) not in seen:
            seen.add(id(node.schema))
            node = self._target(node)
        return node

    def _rewrite(self, node: _Node) -> Schema | bool:
        schema = node.schema
        if isinstance(schema, bool):
            return schema
        if "not" in schema and schema["not"] is not False and not _keywords(schema["not"]):
            return False  # zod's never and undefined

        def below(subschema: Any) -> Schema | bool:
            return self._rewrite(self._child(node, subschema))

        # In the author's order, in which llguidance generates the properties.
        out: Schema = {}
        also: list[Any] = []
        for key, value in schema.items():
            if key in _COPIED:
                out[key] = value
            elif key == "$ref":
                out |= self._reference(self._target(node))
            elif key == "properties":
                out[key] = {name: below(each) for name, each in value.items()}
            elif key == "patternProperties":
                out[key] = {self._key_pattern(name): below(each) for name, each in value.items()}
            elif key in ("allOf", "anyOf", "prefixItems"):
                out[key] = [below(each) for each in value]
            elif key == "items" and isinstance(value, list):
                out["prefixItems"] = [below(each) for each in value]
                out["items"] = below(schema.get("additionalItems", True))
            elif key in ("items", "additionalProperties"):
                out[key] = below(value)
            elif key == "oneOf":
                also.append({"anyOf": self._one_of(node)})
            elif key == "pattern":
                also += [{"pattern": each} for each in self._patterns(value)]
            elif key == "format" and _compiles({"type": "string", "format": value}):
                out[key] = value
            elif key == "unevaluatedProperties" and (closed := self._closed(node)) is not None:
                also.append(closed)
            elif key in _REFUSED and not self._best_effort:
                raise ValueError(f"no grammar can enforce the keyword {key!r}. Remove it, or use anyOf.")
        if "propertyNames" in schema:
            self._limit_names(self._followed(self._child(node, schema["propertyNames"])).schema, out)
        if schema.get("uniqueItems"):
            also += self._unique_items(node)
        self._fit_counts(out)
        self._fit_numbers(out)
        _close_narrow_range(out)
        parts = [self._followed(self._child(node, each)).schema for each in schema.get("allOf", [])]
        parts += [schema, self._followed(self._target(node)).schema if "$ref" in schema else True]
        # A range whose ends are in different subschemas may be a narrow one too.
        self.needs_check |= sum(bool(_keywords(part).intersection(_BOUNDS)) for part in parts) > 1
        if "$ref" in out and "type" in out and _get(self._target(node).schema, "type") == out["type"]:
            del out["type"]  # llguidance refuses a recursive reference that has a sibling
        if also:
            out["allOf"] = [*out.get("allOf", []), *also]
        return out

    def _one_of(self, node: _Node) -> list[Schema]:
        """The arms as those of an anyOf, each made to write the properties that tell it from the others."""
        arms = self._arms(node, frozenset())
        constants = [self._constants(arm) for arm in arms]
        tags: list[set[str]] = [set() for _ in arms]
        for first, second in itertools.combinations(range(len(arms)), 2):
            one, other = arms[first].schema, arms[second].schema
            if _disjoint(_types(one), _types(other)) or _disjoint(_values(one), _values(other)):
                continue
            differing = (
                name
                for name, values in constants[first].items()
                if _disjoint(values, constants[second].get(name))
            )
            if (tag := next(differing, None)) is None:
                self.needs_check = True
            else:
                tags[first].add(tag)
                tags[second].add(tag)
        return [self._reference(arm, frozenset(names)) for arm, names in zip(arms, tags, strict=True)]

    def _arms(self, node: _Node, above: frozenset[int]) -> list[_Node]:
        arms = []
        for each in node.schema["oneOf"]:
            arm = self._followed(self._child(node, each))
            is_nested = _keywords(arm.schema) == {"oneOf"} and id(arm.schema) not in above
            arms += self._arms(arm, above | {id(arm.schema)}) if is_nested else [arm]
        return arms

    def _constants(self, arm: _Node) -> dict[str, set[Any]]:
        """The values of each property that has only a few."""
        if _get(arm.schema, "type") not in (None, "object"):
            return {}
        members = (_get(arm.schema, "properties") or {}).items()
        values = {name: _values(self._followed(self._child(arm, each)).schema) for name, each in members}
        return {name: each for name, each in values.items() if each is not None}

    def _patterns(self, pattern: str) -> list[str]:
        patterns, exact = without_look_around(pattern)
        if not _compiles({"type": "string", "pattern": patterns[0]}):
            patterns, exact = without_look_around(with_plain_classes(pattern))
        if not _compiles({"type": "string", "allOf": [{"pattern": each} for each in patterns]}):
            patterns, exact = [each for each in patterns[:1] if _compiles({"pattern": each})], False
        if not exact:
            try:
                regex.compile(pattern)
            except regex.error as error:
                raise ValueError(f"the pattern {pattern!r} is not a regex: {error}.") from None
            self.needs_check = True
        return patterns

    def _key_pattern(self, pattern: str) -> str:
        patterns = self._patterns(pattern)
        self.needs_check |= len(patterns) != 1
        return patterns[0] if patterns else ""

    def _closed(self, node: _Node) -> Schema | None:
        """`unevaluatedProperties: false` over an allOf of plain objects, as zod writes an intersection."""
        parts = [node, *(self._followed(self._child(node, each)) for each in node.schema.get("allOf", []))]
        is_plain = not any(
            _keywords(part.schema) & {"anyOf", "oneOf", "$ref", "patternProperties"} for part in parts
        ) and not any(_get(part.schema, "allOf") for part in parts[1:])
        if node.schema["unevaluatedProperties"] is not False or not is_plain:
            return None
        names = {name: True for part in parts for name in _get(part.schema, "properties") or {}}
        return {"properties": names, "additionalProperties": False}

    def _limit_names(self, names: Any, out: Schema) -> None:
        rules = _keywords(names) - {"type"}
        if _get(names, "format") not in KEY_FORMATS:
            rules -= {"format"}
        if names is not False and not rules:
            return
        if out.get("properties") or out.get("patternProperties") or out.get("required"):
            self.needs_check = True  # these name keys of their own
        if out.get("patternProperties"):
            return
        member = out.get("additionalProperties", True)
        if names is False or rules & {"enum", "const"}:
            listed = [] if names is False else names.get("enum", [names.get("const")])
            # pydantic lists the keys of an IntEnum as numbers.
            keys = [each if isinstance(each, str) else json.dumps(each) for each in listed]
            out["properties"] = dict.fromkeys(keys, member) | out.get("properties", {})
            enforced = {"enum", "const"}
        elif "pattern" in rules and (patterns := self._patterns(names["pattern"])):
            out["patternProperties"] = {patterns[0]: member}
            enforced = {"pattern", "format"} if len(patterns) == 1 else set()
        elif "format" in rules:
            out["patternProperties"] = {KEY_FORMATS[names["format"]]: member}
            enforced = {"format"}
        else:
            lengths = f"{names.get('minLength', 0)},{names.get('maxLength', '')}"
            out["patternProperties"] = {rf"^[^\n]{{{lengths}}}$": member}
            enforced = {"minLength", "maxLength"}
        out["additionalProperties"] = False
        self.needs_check |= bool(rules - enforced)

    def _unique_items(self, node: _Node) -> list[Schema]:
        schema = node.schema
        if schema.get("maxItems", 2) < 2:
            return []
        items = schema.get("items")
        if isinstance(items, dict) and "prefixItems" not in schema and schema.get("type") == "array":
            item = self._followed(self._child(node, items)).schema
            if listed := [True, False] if _get(item, "type") == "boolean" else _get(item, "enum"):
                values = list({_identity(each): each for each in listed}.values())
                lengths = range(min(schema.get("maxItems", len(values)), len(values)) + 1)
                if len(lengths) < 10 and sum(math.perm(len(values), n) for n in lengths) <= _MOST_ARRAYS:
                    return [
                        {"enum": [list(each) for n in lengths for each in itertools.permutations(values, n)]}
                    ]
        self.needs_check = True
        return []

    def _fit_counts(self, out: Schema) -> None:
        if not (counts := {key: out[key] for key in _COUNTS if key in out}):
            return
        # A grammar cannot keep a key from being written twice.
        self.needs_check |= counts.get("minProperties", 0) > 1
        outline = {
            "type": "object",
            "properties": dict.fromkeys(out.get("properties", {}), True),
            "required": out.get("required", []),
            "additionalProperties": out.get("additionalProperties") is not False,
        }
        if not _compiles(outline | counts):
            self._leave_to_check(out, *counts)

    def _fit_numbers(self, out: Schema) -> None:
        for key in _BOUNDS:
            bound = out.get(key)
            if not isinstance(bound, int | float) or abs(bound) <= _LARGEST_EXACT:
                continue
            inward = -1 if key.lower().endswith("maximum") else 1
            if abs(bound) <= 2**63:
                # Two doubles inward, which rounding cannot undo.
                out[key] = max(-_LARGEST_BOUND, min(int(bound) + inward * 2048, _LARGEST_BOUND))
            else:
                self._leave_to_check(out, key)
        step = out.get("multipleOf")
        if (
            isinstance(step, int | float)
            and step > 0
            and not _compiles({"type": "number", "multipleOf": step})
        ):
            self._leave_to_check(out, "multipleOf")
        listed = out.get("enum", [out.get("const")])
        self.needs_check |= any(isinstance(each, int) and abs(each) > _LARGEST_EXACT for each in listed)

    def _leave_to_check(self, out: Schema, *keys: str) -> None:
        self.needs_check = True
        for key in keys:
            del out[key]


def _close_narrow_range(out: Schema) -> None:
    """llguidance admits an excluded whole number if the range's other end is less than 1 away."""
    for closed, opened in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
        if out.get(opened) is True and closed in out:  # as draft 4 writes it
            out[opened] = out.pop(closed)
    lows, highs = (
        [out[key] for key in keys if type(out.get(key)) in (int, float)]
        for keys in (_BOUNDS[:2], _BOUNDS[2:])
    )
    if not (lows and highs and 0 < (width := min(highs) - max(lows)) < 1):
        return
    step = 10.0 ** (math.floor(math.log10(width)) - 6)
    for closed, opened, end, inward in (
        ("minimum", "exclusiveMinimum", max(lows), 1),
        ("maximum", "exclusiveMaximum", min(highs), -1),
    ):
        if out.get(opened) == end and end % 1 == 0:
            del out[opened]
            out[closed] = end + inward * max(step, math.ulp(end))


def _compiles(schema: Schema) -> bool:
    return not LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema)))


def _get(schema: Any, key: str) -> Any:
    return schema.get(key) if isinstance(schema, dict) else None


def _keywords(schema: Any) -> set[str]:
    return set() if isinstance(schema, bool) else schema.keys() & _ASSERTIONS


def _types(schema: Any) -> set[str] | None:
    if (named := _get(schema, "type")) is None:
        return None
    return {
        "number" if each == "integer" else each for each in ([named] if isinstance(named, str) else named)
    }


def _values(schema: Any) -> set[Any] | None:
    if not _keywords(schema) & {"const", "enum"}:
        return None
    return set(map(_identity, schema.get("enum", [schema.get("const")])))


def _identity(value: Any) -> Any:
    """Equal for values that JSON Schema takes as equal: 1 and 1.0, but not 1 and true."""
    if isinstance(value, list):
        return tuple(map(_identity, value))
    if isinstance(value, dict):
        return frozenset((name, _identity(each)) for name, each in value.items())
    return isinstance(value, bool), value


def _disjoint(one: set[Any] | None, other: set[Any] | None) -> bool:
    return one is not None and other is not None and one.isdisjoint(other)
