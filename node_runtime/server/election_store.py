"""The NodeBoard service: a small store on each node, through which coordinators elect a leader."""

from __future__ import annotations

import time

from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import autoscaling_pb2
from kvrelay_proto.v1.autoscaling_pb2 import BoardNote, ExchangeNotesReply

ELECTION_SERVICE = autoscaling_pb2.DESCRIPTOR.services_by_name["NodeBoard"]
_KEPT_NOTES = 128
_NOTE_BYTES = 64 * 1024


class ElectionStore:
    def __init__(self) -> None:
        self._notes: dict[int, tuple[bytes, float]] = {}  # by author, oldest first

    async def exchange_notes(self, note: BoardNote) -> ExchangeNotesReply:
        if len(note.content) > _NOTE_BYTES:
            message = f"the note has {len(note.content)} bytes. It may have {_NOTE_BYTES}."
            raise RelayError(Reason.BAD_REQUEST, message, "content")
        now = time.monotonic()
        self._notes.pop(note.author, None)
        if len(self._notes) >= _KEPT_NOTES:
            del self._notes[next(iter(self._notes))]
        reply = ExchangeNotesReply(
            notes=[
                BoardNote(author=author, content=content, age_seconds=now - posted_at)
                for author, (content, posted_at) in self._notes.items()
            ]
        )
        self._notes[note.author] = note.content, now
        return reply
