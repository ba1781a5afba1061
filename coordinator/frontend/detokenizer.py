"""Turns a choice's tokens into text as they come, and finds stop strings in that text."""

from __future__ import annotations

import codecs
from bisect import bisect_left
from collections.abc import Iterable, Sequence

from coordinator.frontend.chat.reply_format import THINK, ReasoningFormat, Thinking
from coordinator.frontend.tokenizer import ModelTokenizer


class Detokenizer:
    """Holds back the bytes of an unfinished character. Each token costs the same, however long the text."""

    __slots__ = ("_token_bytes", "_unfinished")

    def __init__(self, token_bytes: Sequence[bytes]) -> None:
        self._token_bytes = token_bytes
        self._unfinished = b""

    def add(self, token_id: int) -> str:
        data = self._unfinished + self._token_bytes[token_id]
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def flush(self) -> str:
        """U+FFFD if the text ends inside a character."""
        data, self._unfinished = self._unfinished, b""
        return data.decode(errors="replace")


class ChatDetokenizer:
    """Gives the text that transformers decodes from a reply's tokens alone, as they come.

    That differs from joining the tokens' bytes in three ways. The tokenizer drops the space that opens
    a text. A run of byte-fallback tokens that is not UTF-8 becomes one U+FFFD a byte, so a run waits
    for its end. Some tokenizers also remove spaces before punctuation.
    """

    def __init__(
        self, tokenizer: ModelTokenizer, token_bytes: Sequence[bytes], stop_characters: frozenset[str]
    ) -> None:
        self._tokenizer = tokenizer
        self._token_bytes = token_bytes
        self._stop_characters = stop_characters
        self._joined = Detokenizer(self._token_bytes)
        # The first tokens, until they have given some text.
        self._opening: list[int] | None = []
        self._run: list[int] = []
        self._run_is_valid = True
        self._unfinished = b""
        self._uncleaned = ""

    def add(self, token_id: int) -> str:
        if not self._token_bytes[token_id]:
            return ""
        if token_id in self._tokenizer.byte_fallback_ids:
            text = self._add_to_run(token_id)
        elif self._opening is None and not self._run and self._run_is_valid:  # as nearly every token finds it
            text = self._joined.add(token_id)
        else:
            text = self._end_run() + self._add_piece(token_id)
        if not self._tokenizer.cleans_up_spaces:
            return text
        text = self._uncleaned + text
        # Each cleanup starts with a space, and only these characters can keep one undecided.
        cut = text.find(" ", len(text.rstrip(" 'nvr")))
        text, self._uncleaned = (text, "") if cut < 0 else (text[:cut], text[cut:])
        return self._tokenizer.clean_up(text)

    def flush(self) -> str:
        text, self._uncleaned = self._uncleaned + self._end_run() + self._joined.flush(), ""
        return self._tokenizer.clean_up(text)

    def _add_piece(self, token_id: int) -> str:
        text = self._joined.add(token_id)
        if self._opening is None:
            return text
        if text.encode() != self._token_bytes[token_id]:  # part of a character, so it is byte-level BPE
            self._opening = None
            return text
        return self._open([token_id])

    def _open(self, token_ids: list[int]) -> str:
        assert self._opening is not None
        self._opening += token_ids
        if text := self._tokenizer.decode(self._opening):
            self._opening = None
        return text

    def _add_to_run(self, token_id: int) -> str:
        if not self._run_is_valid:
            return "\ufffd"
        self._run.append(token_id)
        data = self._unfinished + self._token_bytes[token_id]
        try:
            character, used = codecs.utf_8_decode(data, "strict", False)
        except UnicodeDecodeError:
            self._unfinished = data
            text = self._end_run()
            self._run_is_valid = False
            return text
        self._unfinished = data[used:]
        # A stop string must end the choice at its own token, so its characters do not wait.
        return self._end_run() if character in self._stop_characters else ""

    def _end_run(self) -> str:
        self._run_is_valid = True
        if not self._run:
            return ""
        run, self._run = self._run, []
        is_broken, self._unfinished = bool(self._unfinished), b""
        if self._opening is not None:
            return self._open(run)
        return (
            "\ufffd" * len(run) if is_broken else b"".join(self._token_bytes[each] for each in run).decode()
        )


class StopStrings:
    """One request's stop strings, which all of its choices share."""

    def __init__(self, strings: Iterable[str]) -> None:
        self._sorted = sorted(set(strings))
        self.first_characters = frozenset(string[0] for string in self._sorted)
        self.characters = frozenset("".join(self._sorted))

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
    """Passes on one choice's text, less what is or may become a stop string.

    A stop string matches the text with its special tokens, and also the text as the client sees it.
    """

    __slots__ = ("_held", "_hidden", "_include_match", "_stops", "match")

    def __init__(self, stops: StopStrings, include_match: bool) -> None:
        self._stops = stops
        self._include_match = include_match
        self._held = ""
        # The places in the held text that belong to skipped special tokens.
        self._hidden: set[int] = set()
        self.match: str | None = None

    def add(self, new_text: str, may_stop: bool = True, is_hidden: bool = False) -> str:
        if not self._held and self._stops.first_characters.isdisjoint(new_text):
            return "" if is_hidden else new_text
        text = self._held + new_text
        if is_hidden:
            self._hidden.update(range(len(self._held), len(text)))
        if self._hidden:
            return self._add_around_hidden(text, may_stop)
        if may_stop and (found := self._stops.first_match(text, len(self._held))):
            return self._stop(text[: found[0]], found[1])
        place = self._stops.undecided_from(text)
        self._held = text[place:]
        return text[:place]

    def flush(self, may_stop: bool = True) -> str:
        held = "".join(each for place, each in enumerate(self._held) if place not in self._hidden)
        self._held, self._hidden = "", set()
        return held

    def _add_around_hidden(self, text: str, may_stop: bool) -> str:
        stops, old_length = self._stops, len(self._held)
        places = [place for place in range(len(text)) if place not in self._hidden]
        shown = "".join(text[place] for place in places)
        if may_stop:
            matches = []
            if found := stops.first_match(text, old_length):
                matches.append((bisect_left(places, found[0]), found[1]))
            if found := stops.first_match(shown, bisect_left(places, old_length)):
                matches.append(found)
            if matches:
                place, string = min(matches)
                return self._stop(shown[:place], string)
        undecided = stops.undecided_from(text)
        shown_before = bisect_left(places, undecided)
        released = min(shown_before, stops.undecided_from(shown))
        # Hidden text that can begin no match is dropped, so that what is held stays short.
        kept = shown[released:shown_before]
        self._held = kept + text[undecided:]
        self._hidden = {place - undecided + len(kept) for place in self._hidden if place >= undecided}
        return shown[:released]

    def _stop(self, text: str, match: str) -> str:
        self.match, self._held, self._hidden = match, "", set()
        return text + match if self._include_match else text


class ReasoningStopScanner:
    """A StopScanner for a reply that may open with reasoning, which has stop strings of its own.

    The content begins where ReplyParser says that it does: after the closing tag, and the blank line or
    the header that follows it.
    """

    def __init__(
        self,
        stops: StopStrings,
        reasoning_stops: StopStrings,
        include_match: bool,
        thinking: Thinking,
        reasoning: ReasoningFormat = THINK,
    ) -> None:
        self._opening, self._closing = reasoning.opening.strip(), reasoning.closing
        self._gap = reasoning.content_opening or "\n\n"
        self._content = StopScanner(stops, include_match)
        self._reasoning = StopScanner(reasoning_stops, include_match)
        self._state = thinking
        # The reply so far, while it may still turn out to be the opening tag.
        self._undecided = ""
        # The end of the reasoning so far, which may be part of the closing tag.
        self._tail = ""
        # The part of the blank line or header that may still come. None until the closing tag.
        self._gap_left: str | None = None

    @property
    def match(self) -> str | None:
        return self._reasoning.match or self._content.match

    def add(self, new_text: str, may_stop: bool = True, is_hidden: bool = False) -> str:
        if self._state is Thinking.OFF:
            return self._content.add(new_text, may_stop, is_hidden)
        if is_hidden:
            is_reasoning = self._state is Thinking.OPEN and self._gap_left is None
            text = (self._reasoning if is_reasoning else self._content).add(new_text, may_stop, is_hidden)
            return text if self.match is None else self._undecided + self._reasoning.flush() + text
        if self._state is Thinking.MAY_OPEN:
            self._undecided += new_text
            opening = self._undecided.lstrip(" \t\r\n")
            if len(opening) < len(self._opening) and self._opening.startswith(opening):
                return ""
            new_text, self._undecided = self._undecided, ""
            self._state = Thinking.OPEN if opening.startswith(self._opening) else Thinking.OFF
            return self.add(new_text, may_stop)
        end = self._reasoning_length(new_text)
        text = self._reasoning.add(new_text[:end], may_stop)
        if self._state is Thinking.OPEN or self.match is not None:
            return text
        return text + self._reasoning.flush() + self._content.add(new_text[end:], may_stop)

    def flush(self, may_stop: bool = True) -> str:
        undecided, self._undecided = self._undecided, ""
        return self._reasoning.flush() + self._content.add(undecided, may_stop) + self._content.flush()

    def _reasoning_length(self, text: str) -> int:
        end = 0
        if self._gap_left is None:
            searched = self._tail + text
            if (place := searched.find(self._closing)) < 0:
                self._tail = searched[-len(self._closing) :]
                return len(text)
            end, self._gap_left = place + len(self._closing) - len(self._tail), self._gap
        while self._gap_left and text.startswith(self._gap_left[0], end):
            end, self._gap_left = end + 1, self._gap_left[1:]
        if end < len(text) or not self._gap_left:
            self._state = Thinking.OFF
        return end


class ReasoningCounter:
    """Counts the tokens of the reasoning that opens a reply, with those of its tags."""

    __slots__ = ("_closing", "_is_open", "_opening", "_tail", "is_done", "tokens")

    def __init__(self, thinking: Thinking, reasoning: ReasoningFormat) -> None:
        self._opening, self._closing = reasoning.opening.strip(), reasoning.closing
        self._is_open = thinking is Thinking.OPEN
        self._tail = ""
        self.is_done = thinking is Thinking.OFF
        self.tokens = 0

    def add(self, text: str, length: int) -> None:
        """`length` is the number of the reply's tokens so far."""
        text = self._tail + text
        if not self._is_open:
            self._tail = text = text.lstrip(" \t\r\n")
            self._is_open = text.startswith(self._opening)
            self.is_done = not (self._is_open or self._opening.startswith(text))
        if self._is_open:
            self.tokens, self._tail = length, text[-len(self._closing) :]
            self.is_done = self._closing in text
