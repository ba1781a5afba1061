"""The bytes of the messages between the coordinator and its API servers: msgpack, with the types named here.

An API server parses what clients send, so nothing that it says may make the coordinator run code.
"""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import msgpack
from google.protobuf.message import Message

from coordinator.job import AbortChoice, AbortJob, Ack, Job, JobEnd, Origin, PromptResult
from coordinator.live_requests import Opened, Opening
from coordinator.snapshots import Topic
from kvrelay_common.settings.cluster import ClusterSettings
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1.common_pb2 import TokenLogprob
from kvrelay_proto.v1.inference_pb2 import Route
from kvrelay_proto.v1.lora_pb2 import Adapter
from kvrelay_proto.v1.node_pb2 import Prefix, Prompt, SamplingSpec


class Assignment(NamedTuple):
    """The first message to an API server."""

    folder: Path
    settings: ClusterSettings
    place: int  # among the servers
    # Of its requests and jobs. No other front end uses these numbers.
    first_number: int
    # Inherited, with these numbers.
    http_descriptor: int
    tally_descriptor: int
    grpc_port: int


class _Form(NamedTuple):
    fields_of: Callable[[Any], list[Any]]
    make: Callable[..., object]


def _settings_fields(settings: ClusterSettings) -> list[Any]:
    return [settings.model_dump(mode="json", include=set(ClusterSettings.model_fields), exclude_unset=True)]


_TUPLES = (Job, Origin, AbortJob, AbortChoice, PromptResult, JobEnd, Opening, Opened, Assignment)
_PROTOS: tuple[type[Message], ...] = (Prompt, SamplingSpec, Prefix, Route, TokenLogprob, Adapter)
_FORMS: dict[type, _Form] = {
    **{kind: _Form(list, kind) for kind in _TUPLES},
    **{kind: _Form(lambda message: [message.SerializeToString()], kind.FromString) for kind in _PROTOS},
    tuple: _Form(list, lambda *items: items),
    Ack: _Form(lambda _: [], Ack),
    Topic: _Form(lambda topic: [topic.name], Topic),
    Path: _Form(lambda path: [str(path)], Path),
    ClusterSettings: _Form(_settings_fields, lambda values: ClusterSettings(**values)),
    RelayError: _Form(
        lambda error: [error.reason.name, error.message, error.field, error.retry_after],
        lambda reason, *rest: RelayError(Reason[reason], *rest),
    ),
}
_NUMBERS = {kind: number for number, kind in enumerate(_FORMS)}
_BY_NUMBER = list(_FORMS.values())
# Text from a client may hold half of a surrogate pair.
_TEXT_ERRORS = "surrogatepass"


def encode(value: object) -> bytes:
    return msgpack.packb(value, default=_as_map, strict_types=True, unicode_errors=_TEXT_ERRORS)


def decode(data: bytes | bytearray) -> Any:
    return msgpack.unpackb(data, object_hook=_from_map, strict_map_key=False, unicode_errors=_TEXT_ERRORS)


def _as_map(value: object) -> dict[None, list[Any]]:
    """No other map has the key None."""
    for kind in type(value).__mro__:
        if form := _FORMS.get(kind):
            return {None: [_NUMBERS[kind], *form.fields_of(value)]}
    raise TypeError(f"{type(value)} cannot be sent to or from an API server. Give it a form here.")


def _from_map(entries: dict[Any, Any]) -> object:
    if None not in entries:
        return entries
    number, *fields = entries[None]
    return _BY_NUMBER[number].make(*fields)
