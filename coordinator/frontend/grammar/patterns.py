"""Rewrites a JSON schema's `pattern` for llguidance, whose regexes have no look-around."""

from __future__ import annotations

import re

# An escape, a class, the opening of a group, or one character.
_TOKEN = re.compile(
    r"\\(?:[pP]\{[^}]*\}|x\w\w|u\w{4}|.)|\[\^?(?:\\.|[^\]\\])*\]|\(\?(?:<?[=!]|:)|.", re.DOTALL
)
_LOOK_AROUNDS = ("(?=", "(?!", "(?<=", "(?<!")
_SPELLINGS = {r"\A": "^", r"\Z": "$", r"\z": "$", "[^]": r"[\s\S]", r"\0": r"\x00"}
_WORD_BOUNDARIES = (r"\b", r"\B")


def without_look_around(pattern: str) -> tuple[list[str], bool]:
    """Patterns that a string must all match, and whether that is enough for it to match `pattern`."""
    tokens = [_SPELLINGS.get(token, token) for token in _TOKEN.findall(pattern)]
    conditions: list[str] = []
    kept: list[str] = []
    exact, place = True, 0
    # Only a look-ahead that stands at the start of every match is a condition on the whole string.
    starts = (["^"], []) if "|" not in _outside_groups(tokens) else ()
    while place < len(tokens):
        token = tokens[place]
        if token in _LOOK_AROUNDS:
            end = _group_end(tokens, place)
            leads = kept in starts and (kept or tokens[end + 1 : end + 2] == ["^"])
            condition = _look_ahead(token, tokens[place + 1 : end]) if leads else None
            conditions += [condition] if condition else []
            exact &= condition is not None
            place = end
        elif token in _WORD_BOUNDARIES:
            exact = False
        else:
            kept.append(token)
        place += 1
    return ["".join(kept), *conditions], exact


def with_plain_classes(pattern: str) -> str:
    """Escapes what JavaScript and Python take for characters in a class, and Rust for operators."""

    def escaped(token: str) -> str:
        return "[" + re.sub(r"(\\.)|[\[&~]", lambda found: found[1] or f"\\{found[0]}", token[1:])

    return "".join(escaped(each) if each[0] == "[" else each for each in _TOKEN.findall(pattern))


def _look_ahead(opening: str, body: list[str]) -> str | None:
    body = body[1:] if body[:1] == ["^"] else body
    if not body or any(token in (*_LOOK_AROUNDS, *_WORD_BOUNDARIES) for token in body):
        return None
    if opening == "(?=":
        return "|".join(f"^{''.join(branch)}" for branch in _branches(body))
    if opening != "(?!":
        return None
    match body:
        case [".", "*", anywhere] if _is_one_character(anywhere):
            return f"^[^{_in_class(anywhere)}]*$"
        case [throughout, "*", "$"] if _is_one_character(throughout):
            return f"[^{_in_class(throughout)}]"
        case _ if all(map(_is_one_character, body)):
            prefixes = [("".join(body[:length]), _in_class(last)) for length, last in enumerate(body)]
            return "|".join(f"^{prefix}$|^{prefix}[^{last}]" for prefix, last in prefixes)
    return None


def _is_one_character(token: str) -> bool:
    return token[0] not in "^$.|?*+(){}" and not re.fullmatch(r"\\[\dk]", token)


def _in_class(token: str) -> str:
    """Rust's classes nest, so only a bare character needs care."""
    return token if len(token) > 1 else f"\\x{{{ord(token):x}}}"


def _depths(tokens: list[str]) -> list[int]:
    """How many groups are open after each token."""
    depths, depth = [], 0
    for token in tokens:
        depth += (token[0] == "(") - (token == ")")
        depths.append(depth)
    return depths


def _outside_groups(tokens: list[str]) -> list[str]:
    return [token if depth == 0 else "" for token, depth in zip(tokens, _depths(tokens), strict=True)]


def _group_end(tokens: list[str], start: int) -> int:
    return start + [*_depths(tokens[start:]), 0].index(0)


def _branches(tokens: list[str]) -> list[list[str]]:
    bars = [place for place, token in enumerate(_outside_groups(tokens)) if token == "|"]
    return [tokens[start + 1 : end] for start, end in zip([-1, *bars], [*bars, len(tokens)], strict=True)]
