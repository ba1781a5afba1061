"""What pydantic and zod write is accepted, and what its grammar admits fits the schema."""

import datetime
import decimal
import enum
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer
from pydantic import BaseModel, Field

from coordinator.frontend.chat.reply_format import PLAIN, ReplyFormat, Tool
from coordinator.frontend.grammar.checks import find_violation, violation
from coordinator.frontend.grammar.patterns import without_look_around
from coordinator.frontend.grammar.writer import GrammarWriter

BYTES = LLTokenizer("byte")


class Colour(str, enum.Enum):
    RED = "red"
    BLUE = "blue"


class Level(enum.IntEnum):
    LOW = 1
    HIGH = 2


class Number(BaseModel):
    op: Literal["number"] = "number"
    value: int = 0


class Sum(BaseModel):
    op: Literal["sum"] = "sum"
    terms: list[Annotated["Sum | Number", Field(discriminator="op")]] = []


def written_for(annotation):
    return pydantic.TypeAdapter(annotation).json_schema()


def record(names):
    return {"type": "object", "propertyNames": names, "additionalProperties": {"type": "integer"}}


def matching(pattern):
    return {"type": "string", "pattern": pattern}


def having(name, **more):
    return {"type": "object", "properties": {name: {"type": "integer"}}, "required": [name], **more}


def compiled(schema):
    writer = GrammarWriter(BYTES, {})
    matcher = LLMatcher(BYTES, writer.write("json_schema", schema, PLAIN), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher, writer.needs_check


def admits(start, value):
    matcher = start.deep_copy()
    return matcher.consume_tokens(list(json.dumps(value).encode())) and matcher.is_accepting()


def sample(start, chance):
    matcher, text = start.deep_copy(), b""
    while not matcher.is_accepting() or (chance.random() < 0.7 and not matcher.is_stopped()):
        bias = matcher.compute_logit_bias()
        allowed = [byte for byte in range(128) if bias[byte]]
        marks = [byte for byte in allowed if byte in b'"]},:']
        if not allowed or len(text) > 300:
            return None
        text += bytes([chance.choice(marks if marks and chance.random() < 0.3 else allowed)])
        assert matcher.consume_token(text[-1])
    return json.loads(text)


ENFORCED = {
    "recursive union": (written_for(Sum), {"terms": [{"op": "number"}, {"op": "sum"}]}, {"terms": [{}]}),
    "enum keys": (written_for(dict[Colour, int]), {"blue": 1}, {"green": 1}),
    "short keys": (written_for(dict[Annotated[str, Field(max_length=2)], int]), {"ab": 1}, {"abc": 1}),
    "uuid keys": (written_for(dict[uuid.UUID, int]), {str(uuid.UUID(int=5)): 1}, {"a": 1}),
    "any keys": (record({"type": "string"}), {"a": 1}, {"a": "b"}),
    "matching keys": (record(matching(r"^k\d$")), {"k1": 1}, {"k": 1}),
    "set of an enum": (written_for(set[Colour]), ["blue", "red"], ["red", "red"]),
    "tuple": (written_for(tuple[int, str]), [1, "a"], [1, 2]),
    "draft 7 tuple": (
        {"$schema": "http://json-schema.org/draft-07/schema#", "type": "array"}
        | {"items": [{"type": "string"}], "additionalItems": {"type": "null"}},
        ["a", None],
        ["a", 1],
    ),
    "path": (written_for(pathlib.Path), "/a b", 1),
    "bytes": (written_for(bytes), "a", 1),
    "url": (written_for(pydantic.AnyUrl), "https://example.com/a", ""),
    "timedelta": (written_for(datetime.timedelta), "P1D", "a day"),
    "decimal": (written_for(decimal.Decimal), "1.5", None),
    "multiple": (written_for(Annotated[int, Field(multiple_of=7, ge=0)]), 14, 15),
    "just above zero": (written_for(Annotated[float, Field(gt=0, le=0.5)]), 0.001, 0),
    "just below a whole": (written_for(Annotated[float, Field(gt=-1.5, lt=-1)]), -1.001, -1),
    "draft 4 bound": (
        {"$schema": "http://json-schema.org/draft-04/schema#", "type": "number"}
        | {"minimum": 1, "exclusiveMinimum": True, "maximum": 1.5},
        1.25,
        1,
    ),
    "bracket in a class": (matching(r"^[^[\]]+$"), "ab", "a["),
    "int64": (written_for(Annotated[int, Field(ge=-(2**63), le=2**63 - 1)]), -(2**62), 2**63),
    "password": (matching(r"^(?=.*[A-Z])(?!.*\s)(?!ab).{4,9}$"), "aaaB", "abcD"),
    "not only signs": (matching(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$"), "-1.5", "-."),
    "python anchors": (matching(r"\A\d+\Z"), "12", "12a"),
    "optional": ({"anyOf": [{"not": {}}, {"type": "string"}]}, "a", 1),
    "intersection": (
        {"allOf": [having("a"), having("b")], "unevaluatedProperties": False},
        {"a": 1, "b": 2},
        {"a": 1, "b": 2, "c": 3},
    ),
    "reference into a union": (
        {"type": "object", "required": ["b"], "additionalProperties": False}
        | {
            "properties": {
                "a": {"oneOf": [{"type": "null"}, having("c")]},
                "b": {"$ref": "#/properties/a/oneOf/1"},
            }
        },
        {"b": {"c": 1}},
        {"b": None},
    ),
    "keywords as names": (having("uniqueItems") | {"default": {"not": 1}}, {"uniqueItems": 1}, {}),
}


@pytest.mark.parametrize(("schema", "good", "bad"), ENFORCED.values(), ids=ENFORCED)
def test_the_grammar_alone_enforces(schema, good, bad):
    matcher, needs_check = compiled(schema)
    assert (needs_check, admits(matcher, good), admits(matcher, bad)) == (False, True, False)
    chance = random.Random(0)
    values = [value for value in (sample(matcher, chance) for _ in range(20)) if value is not None]
    assert values
    validator = jsonschema.validators.validator_for(schema)(schema)
    assert [value for value in values if not validator.is_valid(value)] == []


CHECKED = {
    "set": (written_for(set[str]), ["a", "b"], ["a", "a"]),
    "overlapping arms": ({"oneOf": [having("a"), having("b")]}, {"a": 1}, {"a": 1, "b": 2}),
    "look-behind": (matching("^(?<word>[a-z-]+)(?<!-)$"), "a-b", "a-"),
    "back-reference": (matching(r"^(a|b)\1$"), "aa", "ab"),
    "range in two parts": ({"type": "number", "allOf": [{"exclusiveMinimum": 0}, {"maximum": 0.5}]}, 0.25, 0),
    "look-ahead in keys": (
        {
            "type": "object",
            "patternProperties": {"^(?!x).+$": {"type": "null"}},
            "additionalProperties": False,
        },
        {"a": None},
        {"x": None},
    ),
    "float32": ({"type": "number", "maximum": 3.4e38}, 6e23, 4e38),
    "two rules for keys": (record({"pattern": "^k", "maxLength": 2}), {"k1": 1}, {"k12": 1}),
    "beside other keywords": (
        {"type": "array", "uniqueItems": True}
        | {"items": {"type": "number", "multipleOf": 0.01, "minimum": 0, "exclusiveMinimum": True}},
        [0.07, 0.29],
        [0.07, 0.07],
    ),
    "beside numbered keys": (
        written_for(tuple[dict[Level, int], set[int]]),
        [{"1": 5}, [1, 2]],
        [{"1": 5}, [1, 1]],
    ),
}


@pytest.mark.parametrize(("schema", "good", "bad"), CHECKED.values(), ids=CHECKED)
def test_what_no_grammar_can_enforce_is_checked(schema, good, bad):
    matcher, needs_check = compiled(schema)
    assert needs_check and admits(matcher, good)
    assert violation(schema, json.dumps(good)) is None
    assert violation(schema, json.dumps(bad))


def test_only_the_calls_of_strict_tools_are_checked():
    schema = {"properties": {"a": {"uniqueItems": True}}}
    reply = ReplyFormat(tools=(Tool("strict", schema, True), Tool("loose", schema, False)))
    said = '<tool_call>\n{"name": "%s", "arguments": {"a": [1, 1]}}\n</tool_call>'
    assert find_violation(None, reply, said % "loose") is None
    assert "uniqueItems at $.a" in find_violation(None, reply, f"{said % 'loose'}\n{said % 'strict'}")


def test_a_rewritten_pattern_is_exact_when_it_says_so_and_never_stricter():
    chance = random.Random(0)
    pieces = [
        "a",
        "b*",
        "[ab]",
        ".*",
        "|",
        "^",
        "(a|c)",
        "(?=.*b)",
        "(?=a|.c)",
        "(?!ab)",
        "(?!.*c)",
        "(?![ab]*$)",
    ]
    for _ in range(1500):
        pattern = chance.choice(["^", ""]) + "".join(chance.choices(pieces, k=4)) + chance.choice(["$", ""])
        patterns, exact = without_look_around(pattern)
        # Rust's nested classes and braced escapes, as re spells them.
        patterns = [re.sub(r"\\x\{(..)\}", r"\\x\1", each).replace("[^[ab]]", "[^ab]") for each in patterns]
        for text in ("".join(chance.choices("abc", k=chance.randrange(5))) for _ in range(10)):
            wanted, got = bool(re.search(pattern, text)), all(re.search(each, text) for each in patterns)
            assert got == wanted or (got and not exact), (pattern, patterns, text)
