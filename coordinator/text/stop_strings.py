"""Finds stop strings in text that arrives in pieces."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    """One request's stop strings, which all of its answers share."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._sorted = sorted(set(strings))
        self.first_characters = frozenset(string[0] for string in self._sorted)

    def first_match(self, text: str, old_length: int) -> tuple[int, str] | None:
        """The place and string of the earliest match that ends beyond `old_length`."""
        matches = [
            (place, string)
            for string in self._sorted
            if (place := text.find(string, max(0, old_length - len(string) + 1))) >= 0
        ]
        return min(matches, default=None)

    def undecided_from(self, text: str) -> int:
        """Where the longest ending starts that more text could turn into a match."""
        for place, character in enumerate(text):
            if character in self.first_characters:
                ending = text[place:]
                nearest = bisect_left(self._sorted, ending + "\0")
                if nearest < len(self._sorted) and self._sorted[nearest].startswith(ending):
                    return place
        return len(text)


class StopScanner:
    """Passes on one answer's text, less what is or may become a stop string."""

    __slots__ = ("_held", "_include_match", "_stops", "match")

    def __init__(self, stops: StopStrings, include_match: bool) -> None:
        self._stops = stops
        self._include_match = include_match
        self._held = ""
        self.match: str | None = None

    def add(self, new_text: str, may_stop: bool = True) -> str:
        if not self._held and self._stops.first_characters.isdisjoint(new_text):
            return new_text
        text = self._held + new_text
        if may_stop and (found := self._stops.first_match(text, len(self._held))):
            place, self.match = found
            self._held = ""
            return text[:place] + self.match if self._include_match else text[:place]
        place = self._stops.undecided_from(text)
        self._held = text[place:]
        return text[:place]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
