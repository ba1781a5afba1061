"""Builds a grammar in llguidance's Lark syntax, around markers that may be special tokens, text or both."""

from __future__ import annotations

import json
import re
from typing import Any

from llguidance import LLMatcher

from coordinator.frontend.chat.reply_format import ANY, ID, INDEX, KEY, PLACEHOLDER, units

# With free whitespace, a model that would rather not write what the schema demands pads for ever.
_ONE_LINE_JSON: Any = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_PLACEHOLDERS = {
    ID: "/[a-zA-Z0-9]{9}/",
    INDEX: "/[0-9]{1,4}/",
    ANY: "",
    KEY: "/[a-zA-Z_][a-zA-Z0-9_.-]{0,63}/",
}


class LarkBuilder:
    """Each method returns an expression for use in a rule."""

    def __init__(self, special_tokens: dict[str, int]) -> None:
        self._special_tokens = special_tokens
        tokens = sorted(special_tokens, key=len, reverse=True)
        self._special_token = re.compile(f"({'|'.join(map(re.escape, tokens)) or '(?!)'})")
        self._lines = ["TEXT: /(?s:.*)/"]
        self._names: dict[tuple[str, str], str] = {}
        self._subgrammars: dict[str, str] = {}

    def serialise(self, start: str) -> str:
        main = {"lark_grammar": "\n".join([f"start: {start}", *self._lines])}
        named = [{**json.loads(grammar), "name": name} for grammar, name in self._subgrammars.items()]
        return json.dumps({"grammars": [main, *named]})

    def rule(self, body: str, options: str = "") -> str:
        return self._named("rule", body, options)

    def terminal(self, body: str) -> str:
        return self._named("TERMINAL", body)

    def declare(self) -> str:
        """The name of a rule that refers to itself, and that `define` then gives its body."""
        self._lines.append("")
        return f"rule_{len(self._lines) - 1}"

    def define(self, name: str, body: str) -> None:
        self._lines[int(name.removeprefix("rule_"))] = f"{name}: {body}"

    def subgrammar(self, grammar: dict[str, Any]) -> str:
        """A grammar for each schema keeps "#/$defs/..." pointing where its author meant."""
        return "@" + self._subgrammars.setdefault(json.dumps(grammar), f"part_{len(self._subgrammars)}")

    def has_special_token(self, text: str) -> bool:
        return self._special_token.search(text) is not None

    def marker(self, text: str) -> str:
        """Each character is a lexeme, as the lexer cannot back out of a longer one that starts alike."""
        items: list[str] = []
        for part in PLACEHOLDER.split(text):
            if part in _PLACEHOLDERS:
                items.append(_PLACEHOLDERS[part])
                continue
            for piece in self._special_token.split(part):
                token = self._special_tokens.get(piece)
                items += map(literal, piece) if token is None else [f"<[{token}]>"]
        return self.rule(" ".join(items)) if any(items) else ""

    def marker_on_any_lines(self, text: str) -> str:
        """The marker, with or without a newline before each of its tags."""
        return " ".join(rf'"\n"? {self.marker(unit)}' for unit in units(text) if unit != "\n")

    def json_marker(self, text: str) -> str:
        """Has the lexemes of a JSON grammar, so that the text can be an alternative to one."""
        items = []
        for token in re.findall(r'"[^"]*"|[:,] ?|\{index\}|.', text, re.DOTALL):
            if PLACEHOLDER.search(token):
                items.append(self.marker(token))
            else:
                items.append(f"/{token[0]} ?/" if token[0] in ":," else literal(token))
        return " ".join(items)

    def text_through(self, marker: str, trigger: str = "", text: str = "TEXT") -> str:
        """Text that matches a terminal, and then the marker. `trigger` is the start that ends the text."""
        trigger = trigger or marker.partition(KEY)[0]
        token = self._special_token.search(marker)
        if token and token.start() < len(trigger):
            before = self.terminal(f"{text} {literal(marker[: token.start()])}") if token.start() else text
            return f"{before} {self.marker(marker[token.start() :])}"
        return f"{self.rule(f'{text} {literal(trigger)}', '[lazy]')} {self.marker(marker[len(trigger) :])}"

    def _named(self, kind: str, body: str, options: str = "") -> str:
        key = kind + options, body
        if key not in self._names:
            self._names[key] = f"{kind}_{len(self._lines)}"
            self._lines.append(f"{self._names[key]}{options}: {body}")
        return self._names[key]


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def json_grammar(schema: dict[str, Any]) -> dict[str, Any]:
    return only_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema), defaults=_ONE_LINE_JSON))


def only_grammar(serialised: str) -> dict[str, Any]:
    (grammar,) = json.loads(serialised)["grammars"]
    return grammar
