"""The wire format, with no I/O.

A frame is a fixed prefix and one msgpack message. A `Data` message is followed by its raw bytes, so that
they can be received straight into place. A checksum covers every byte.
"""

import dataclasses
import struct
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import msgpack
import xxhash

from node_runtime.kv_transfer.transports.errors import TransportError

_MAGIC = b"KVR1"
_PREFIX = struct.Struct("<4sIQ")
PREFIX_BYTES = _PREFIX.size

SMALL_MESSAGE_BYTES = 1024
MAX_REQUEST_SPANS = 16384
MAX_REQUEST_BYTES = 16 * MAX_REQUEST_SPANS + SMALL_MESSAGE_BYTES
# Both ends cut a request into data frames by these two limits, so they are part of the format.
# A request may ask for larger frames, but not for a longer span.
MAX_DATA_BYTES = 2 << 20
MAX_DATA_SPANS = 512  # one system call takes 1,024 buffers

Message = TypeVar("Message")


@dataclass(frozen=True)
class Hello:
    secret: bytes = dataclasses.field(repr=False)


@dataclass(frozen=True)
class Welcome:
    pass


@dataclass(frozen=True)
class Refusal:
    """Sent in place of any reply, before the exporter hangs up."""

    reason: str


@dataclass(frozen=True)
class Request:
    """`offsets` and `lengths` are arrays of little-endian int64."""

    offsets: bytes
    lengths: bytes
    frame_bytes: int


@dataclass(frozen=True)
class Data:
    nbytes: int
    checksum: int


class Prefix(NamedTuple):
    message_bytes: int
    checksum: int


def checksum_of(buffers: Iterable[bytes | memoryview]) -> int:
    digest = xxhash.xxh3_64()
    for buffer in buffers:
        digest.update(buffer)
    return digest.intdigest()


def encode(message: Any) -> bytes:
    """A dataclass of plain values, as msgpack."""
    return msgpack.packb({"type": type(message).__name__, **vars(message)})


def decode(encoded: bytes, expected: type[Message]) -> Message:
    """The reverse of `encode`. Unknown fields are ignored."""
    try:
        values = msgpack.unpackb(encoded)
    except (ValueError, TypeError, msgpack.UnpackException):
        raise TransportError(f"expected {expected.__name__}, but got bytes that are not msgpack") from None
    kind = values.get("type") if isinstance(values, dict) else None
    if kind == Refusal.__name__:
        raise TransportError(f"the peer refused: {_build(Refusal, values).reason}")
    if kind != expected.__name__:
        raise TransportError(f"expected {expected.__name__}, but got another message")
    return _build(expected, values)


def _build(kind: Any, values: dict[str, Any]) -> Any:
    fields = dataclasses.fields(kind)
    for field in fields:
        if not _conforms(values.get(field.name), field.type):
            raise TransportError(f"{kind.__name__} has no valid {field.name}")
    return kind(**{field.name: values[field.name] for field in fields})


def _conforms(value: object, annotation: Any) -> bool:
    if getattr(annotation, "__origin__", None) is list:
        return isinstance(value, list) and all(_conforms(item, annotation.__args__[0]) for item in value)
    return type(value) is annotation and not (isinstance(value, int) and value < 0)


def build_frame(message: object) -> bytes:
    encoded = encode(message)
    return _PREFIX.pack(_MAGIC, len(encoded), xxhash.xxh3_64_intdigest(encoded)) + encoded


def parse_prefix(prefix: bytes, max_message_bytes: int) -> Prefix:
    if len(prefix) != PREFIX_BYTES or not prefix.startswith(_MAGIC):
        raise TransportError("the peer does not speak this version of kvrelay's transport")
    _, message_bytes, checksum = _PREFIX.unpack(prefix)
    if not 0 < message_bytes <= max_message_bytes:
        raise TransportError(f"a message of {message_bytes} bytes is outside the limit, {max_message_bytes}")
    return Prefix(message_bytes, checksum)


def parse_message(prefix: Prefix, encoded: bytes, expected: type[Message]) -> Message:
    if xxhash.xxh3_64_intdigest(encoded) != prefix.checksum:
        raise TransportError("a message failed its checksum")
    return decode(encoded, expected)
