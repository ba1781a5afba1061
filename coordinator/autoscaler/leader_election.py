"""Leader election: the coordinators of a cluster share their traffic, and agree on which of them scales it.

Every second, each stores its candidacy on the same few nodes and reads the others' in the same call. Of any
two, at least one therefore sees the other. A dead coordinator's last candidacy passes its history on.
"""

from __future__ import annotations

import asyncio
import time
from dataclasses import dataclass, field

from pydantic import TypeAdapter, ValidationError

from coordinator.autoscaler.decision_log import LoggedDecision
from coordinator.autoscaler.policy import ScalingHistory
from coordinator.cluster.node_client import NodeClient
from coordinator.cluster.registry import NodeRegistry
from coordinator.observability.load import Traffic
from kvrelay_proto.epochs import new_epoch
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1.autoscaling_pb2 import BoardNote
from kvrelay_proto.v1.autoscaling_pb2_grpc import NodeBoardStub

# A coordinator whose election record is older than this has gone.
SILENCE_SECONDS = 5.0
_ANSWER_SECONDS = 2.0
_WITNESSES = 3
_VERSION = 1


@dataclass(slots=True)
class Candidacy:
    coordinator: str
    # The lowest leads: whether it is a dry run, whether it lacks a launcher, and when it started.
    rank: tuple[bool, bool, float]
    clock: float = 0.0  # the author's clock when it was written
    traffic: Traffic = field(default_factory=Traffic)
    history: ScalingHistory = field(default_factory=ScalingHistory)
    entries: list[LoggedDecision] = field(default_factory=list)
    summary: str = ""
    is_changing: bool = False  # a change to the pools is in progress, whoever asked for it
    command: str = ""  # the last command from an operator
    paused_until: float = 0.0
    version: int = _VERSION


_NOTES = TypeAdapter(Candidacy)


@dataclass(frozen=True, slots=True)
class ElectionResult:
    """The other coordinators' records, with their times on this coordinator's clock."""

    present: list[Candidacy]
    departed: list[Candidacy]
    leader: Candidacy | None  # None if this coordinator is the one to act


class LeaderElection:
    def __init__(self, registry: NodeRegistry) -> None:
        self._registry = registry
        self._author = new_epoch()

    async def exchange(self, own: Candidacy) -> ElectionResult:
        """Raises RelayError unless every witness node has stored the record."""
        clients = (each for each in self._registry.clients.values() if each.attached.is_set())
        witnesses = sorted(clients, key=lambda each: each.info.epoch)[:_WITNESSES]
        if not witnesses:
            raise RelayError(Reason.NOT_SERVING, "no node has joined")
        own.clock = time.monotonic()
        posted = BoardNote(author=self._author, content=_NOTES.dump_json(own))
        boards = await asyncio.gather(*(_exchange(each, posted) for each in witnesses))
        now = time.monotonic()
        if now - own.clock > SILENCE_SECONDS / 2:
            raise RelayError(Reason.NOT_SERVING, "this coordinator has stalled")
        oldest_first = sorted(
            (note for board in boards for note in board), key=lambda each: -each.age_seconds
        )
        present, departed = {}, []
        for author, found in {each.author: each for each in oldest_first}.items():
            note, is_present = _read(found, now), found.age_seconds < SILENCE_SECONDS
            if note and is_present:
                present[note.rank, author] = note
            elif note:
                departed.append(note)
            elif is_present:
                raise RelayError(
                    Reason.INCOMPATIBLE, "another coordinator runs a release that it cannot read"
                )
        first = min([*present, (own.rank, self._author)])
        return ElectionResult(list(present.values()), departed, present.get(first))


async def _exchange(witness: NodeClient, note: BoardNote) -> list[BoardNote]:
    try:
        reply = await witness.ask("ExchangeNotes", note, _ANSWER_SECONDS, NodeBoardStub)
    except RelayError as error:
        raise RelayError(error.reason, f"{witness.id} did not take its note ({error.message})") from None
    return list(reply.notes)


def _read(found: BoardNote, now: float) -> Candidacy | None:
    try:
        note = _NOTES.validate_json(found.content)
    except ValidationError:
        return None
    if note.version != _VERSION:
        return None
    offset = now - found.age_seconds - note.clock
    note.history = note.history.on_clock(offset)
    note.paused_until += offset
    return note
