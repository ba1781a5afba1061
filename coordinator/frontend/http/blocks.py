"""Turns a chat's output into ordered blocks of reasoning, text and calls, for the protocols that send those.

A whole reply is read in the same way as a stream, so the two have the same blocks.
"""

from __future__ import annotations

import abc
import enum
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic_core import to_json

from coordinator.frontend.chat.reply_parser import ReplyParser, TextPiece
from coordinator.frontend.output_processor import Delta
from coordinator.frontend.output_stream import OutputStream

Json = dict[str, Any]

# Parsing this many characters takes about a millisecond.
_CHARS_IN_PIECE = 2048


class Kind(enum.Enum):
    REASONING = enum.auto()
    TEXT = enum.auto()
    CALL = enum.auto()


class Step(enum.Enum):
    START = enum.auto()
    DELTA = enum.auto()
    STOP = enum.auto()


class Ending(enum.Enum):
    TURN = enum.auto()
    CALLS = enum.auto()
    LENGTH = enum.auto()
    STOP_STRING = enum.auto()


def new_id() -> str:
    """Not the request's id, which a proxy may repeat. Clients merge the messages that share an id."""
    return secrets.token_hex(12)


@dataclass(slots=True)
class Block:
    kind: Kind
    index: int
    # The tool's, in a call.
    name: str = ""
    id: str = field(default_factory=new_id)
    pieces: list[str] = field(default_factory=list)
    # False while it is open, and for good if the output was cut short inside it.
    is_complete: bool = False

    @property
    def text(self) -> str:
        """A call's text is the JSON of its arguments."""
        return "".join(self.pieces)


# The text is that of a DELTA.
BlockEvent = tuple[Step, Block, str]


class BlockReader:
    """One block is open at a time, and each has a START, any number of DELTAs and a STOP."""

    def __init__(self, stream: OutputStream) -> None:
        self.blocks: list[Block] = []
        self.ending: Ending | None = None
        self.stop_string: str | None = None
        self._parser = ReplyParser(stream.reply_format)
        self._open: Block | None = None
        # White space begins a text block only if text follows it.
        self._blank = ""

    def read(self, delta: Delta) -> Iterator[BlockEvent]:
        starts = range(0, len(delta.text) or 1, _CHARS_IN_PIECE)
        for start in starts:
            is_last = delta.finish_reason is not None and start == starts[-1]
            parsed = self._parser.add(delta.text[start : start + _CHARS_IN_PIECE], is_last)
            for piece in parsed.pieces:
                if isinstance(piece, TextPiece):
                    yield from self._add(Kind.REASONING if piece.is_reasoning else Kind.TEXT, piece.text)
                    continue
                if piece.name is not None:
                    yield from self._start(Kind.CALL, piece.name)
                yield from self._add(Kind.CALL, piece.arguments)
        if delta.finish_reason is not None:
            yield from self._finish(delta)

    def _add(self, kind: Kind, text: str) -> Iterator[BlockEvent]:
        if not text:
            return
        if self._open is None or self._open.kind is not kind:
            if kind is Kind.TEXT:
                text = self._blank = self._blank + text
                if text.isspace():
                    return
            yield from self._start(kind)
        yield from self._extend(text)

    def _start(self, kind: Kind, name: str = "") -> Iterator[BlockEvent]:
        yield from self._stop(is_complete=True)
        self._blank = ""
        self._open = Block(kind, len(self.blocks), name)
        self.blocks.append(self._open)
        yield Step.START, self._open, ""

    def _extend(self, text: str) -> Iterator[BlockEvent]:
        if text:
            self.blocks[-1].pieces.append(text)
            yield Step.DELTA, self.blocks[-1], text

    def _stop(self, is_complete: bool) -> Iterator[BlockEvent]:
        if (block := self._open) is not None:
            self._open, block.is_complete = None, is_complete
            yield Step.STOP, block, ""

    def _finish(self, delta: Delta) -> Iterator[BlockEvent]:
        kinds = {block.kind for block in self.blocks}
        is_call_cut = self._parser.is_inside_call and delta.stop_reason is not None
        if delta.finish_reason == "length":
            self.ending = Ending.LENGTH
        elif Kind.CALL in kinds and not is_call_cut:
            self.ending = Ending.CALLS
        elif isinstance(delta.stop_reason, str):
            self.ending, self.stop_string = Ending.STOP_STRING, delta.stop_reason
        else:
            self.ending = Ending.TURN
        # Clients take a finished turn to have text or a call, and some would ask again without end.
        if kinds <= {Kind.REASONING} and (self._blank or self.ending is not Ending.LENGTH):
            blank = self._blank
            yield from self._start(Kind.TEXT)
            yield from self._extend(blank)
        is_in_call = self._open is not None and self._open.kind is Kind.CALL
        is_cut = self.ending is Ending.LENGTH and (self._parser.is_inside_call or not is_in_call)
        yield from self._stop(is_complete=not (is_cut or is_call_cut))


class BlockWriter(abc.ABC):
    """The ReplyEncoder of a protocol of blocks. Each server-sent event is named after its type."""

    repeats_prompt = False
    end_of_stream = b""

    def __init__(self, stream: OutputStream) -> None:
        self._stream = stream
        self._reader = BlockReader(stream)
        self._has_begun = False

    @abc.abstractmethod
    def whole_reply(self) -> Json: ...

    @abc.abstractmethod
    def first_events(self) -> list[Json]: ...

    @abc.abstractmethod
    def block_events(self, step: Step, block: Block, text: str) -> list[Json]: ...

    @abc.abstractmethod
    def last_events(self) -> list[Json]: ...

    @abc.abstractmethod
    def ping_event(self) -> Json: ...

    def encode(self, events: list[Json]) -> bytes:
        return b"".join(map(named_event, events))

    def whole(self, choices: Sequence[Delta]) -> bytes:
        return b"".join(self.whole_pieces(choices))

    def whole_pieces(self, choices: Sequence[Delta]) -> Iterator[bytes]:
        for _ in self._reader.read(choices[0]):
            yield b""  # lets other streams run while a long reply is parsed
        yield to_json(self.whole_reply(), inf_nan_mode="null")

    def events(self, deltas: Sequence[Delta], is_last: bool) -> bytes:
        return b"".join(self.event_pieces(deltas, is_last))

    def event_pieces(self, deltas: Sequence[Delta], is_last: bool) -> Iterator[bytes]:
        for delta in deltas:
            yield self._begin()
            for event in self._reader.read(delta):
                yield self.encode(self.block_events(*event))
        if is_last:
            yield self.encode(self.last_events())

    def ping(self) -> bytes:
        return self._begin() + self.encode([self.ping_event()])

    def _begin(self) -> bytes:
        """Waits for the first token or ping, because benchmarks time the first event."""
        if self._has_begun:
            return b""
        self._has_begun = True
        return self.encode(self.first_events())


def named_event(event: Json) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (event["type"].encode(), to_json(event, inf_nan_mode="null"))
