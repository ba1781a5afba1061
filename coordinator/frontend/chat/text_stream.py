"""Matches a format's markers in text that is still arriving.

A method that needs more text yields. So a parser is a generator that reads as if it had the whole reply,
and its result does not depend on how the text was cut.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Generator, Iterable
from typing import TypeVar

import regex
from regex import Match, Pattern

from coordinator.frontend.chat.reply_format import ANY, ID, INDEX, KEY, NAME, PLACEHOLDER, units

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

NAME_CHARACTERS = r'[^\s"<>\[\]{}()]'
KEY_PATTERN = r'[^\n<>"/][^\n<>"]{0,255}?'
_PLACEHOLDERS = {
    KEY: KEY_PATTERN,
    ID: r"[\w-]{1,64}",
    INDEX: r"\d{1,9}",
    ANY: r"(?:[ <][^{\n]{0,64}?|(?<=>)[^{\n]{1,64}?)??",
}


def marker_pattern(marker: str, name: str = "") -> str:
    """Matches the marker with any spacing between its tags and words. `name` is the pattern of a name."""
    patterns = {**_PLACEHOLDERS, NAME: f"(?P<name>{name})"}
    return r"\s*".join(
        "".join(patterns.get(part) or regex.escape(part) for part in PLACEHOLDER.split(unit))
        for unit in units(marker)
        if not unit.isspace()
    )


class Markers:
    """Patterns to search for, each with its first character. Of two at one place, the earlier one wins.

    A pattern must end in a way that more text cannot change. What its group `rest` matches stays unread.
    """

    def __init__(self, patterns: Iterable[tuple[str, str]]) -> None:
        self.patterns = [(first, regex.compile(pattern)) for first, pattern in patterns]
        firsts = "".join(re.escape(first) for first, _ in self.patterns)
        self.first_characters = re.compile(f"[{firsts}]" if firsts else "(?!)")

    @classmethod
    def of(cls, *texts: str) -> Markers:
        return cls((text[0], regex.escape(text)) for text in texts if text)

    def search(self, text: str, partial: bool) -> tuple[int, Match | None]:
        for candidate in self.first_characters.finditer(text):
            for number, (first, pattern) in enumerate(self.patterns):
                if first == candidate[0] and (
                    found := pattern.match(text, candidate.start(), partial=partial)
                ):
                    return number, found
        return -1, None


class TextStream:
    def __init__(self, text: str = "", ended: bool = False) -> None:
        self.unread = text
        self.ended = ended

    def peek(self, pattern: Pattern) -> Reading[Match | None]:
        while (found := pattern.match(self.unread, partial=not self.ended)) and found.partial:
            yield
        return found

    def skip(self, pattern: Pattern) -> Reading[Match | None]:
        if found := (yield from self.peek(pattern)):
            self.unread = self.unread[_end(found) :]
        return found

    def strip(self, characters: str | None = None) -> Reading[None]:
        while not (text := self.unread.lstrip(characters)) and not self.ended:
            self.unread = ""
            yield
        self.unread = text

    def drop_if_cut_short(self, pattern: Pattern) -> bool:
        """After a failed match: whether the reply ends in what might have become one."""
        if is_cut_short := self.ended and pattern.match(self.unread, partial=True) is not None:
            self.unread = ""
        return is_cut_short

    def until(
        self, markers: Markers, emit: Emit, trim: Callable[[str], str] = str
    ) -> Reading[tuple[int, Match | None, str]]:
        """Emits the text before the next marker, less the padding that `trim` takes off its end.

        Returns the marker's number, its match and the padding. The match is None if the reply ends first.
        """
        while True:
            text = self.unread
            number, found = markers.search(text, partial=not self.ended)
            if found is None and self.ended:
                self.unread = ""
                emit(text)
                return number, None, ""
            taken = trim(text[: found.start()] if found else text)
            emit(taken)
            if found and not found.partial:
                self.unread = text[_end(found) :]
                return number, found, text[len(taken) : found.start()]
            self.unread = text[len(taken) :]
            yield


def _end(found: Match) -> int:
    has_rest = "rest" in found.re.groupindex and found["rest"] is not None
    return found.start("rest") if has_rest else found.end()
