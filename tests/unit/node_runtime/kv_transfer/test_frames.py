"""Whatever bytes arrive, the parsers give a valid result or a TransportError."""

import contextlib

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from node_runtime.kv_transfer.transports import Spans, TransportError, frames
from node_runtime.kv_transfer.transports.shm import ShmEndpoint
from node_runtime.kv_transfer.transports.spans import check_spans, pack
from node_runtime.kv_transfer.transports.tcp import parse_request
from node_runtime.memory.region import Extent

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=200)

uint64 = st.integers(0, 2**64 - 1)
messages = st.one_of(
    st.builds(frames.Hello, st.binary()),
    st.builds(frames.Request, st.binary(), st.binary(), uint64),
    st.builds(frames.Data, uint64, uint64),
)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-5, 5) | st.floats() | st.text(max_size=3) | st.binary(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.integers(0, 1), inner),
    max_leaves=4,
)


def parse(frame, expected):
    prefix = frames.parse_prefix(frame[: frames.PREFIX_BYTES], frames.SMALL_MESSAGE_BYTES)
    body = frame[frames.PREFIX_BYTES :][: prefix.message_bytes]
    if len(body) < prefix.message_bytes:
        raise TransportError("the stream ended")
    return frames.parse_message(prefix, body, expected)


@seeded
@given(messages, st.data())
def test_a_frame_survives_whole_and_is_refused_with_any_bit_flipped(message, data):
    frame = bytearray(frames.build_frame(message))
    assert parse(bytes(frame), type(message)) == message
    frame[data.draw(st.integers(0, len(frame) - 1))] ^= 1 << data.draw(st.integers(0, 7))
    with pytest.raises(TransportError):
        parse(bytes(frame), type(message))


@seeded
@given(st.binary())
def test_noise_is_refused_even_under_a_valid_checksum(noise):
    with pytest.raises(TransportError):
        parse(noise, frames.Data)
    with pytest.raises(TransportError):
        frames.decode(noise, frames.Data)


@seeded
@given(st.sampled_from(["type", "path", "secret", "part_bytes", "files"]), values)
def test_a_field_of_the_wrong_type_never_gets_through(name, value):
    valid = msgpack.unpackb(frames.encode(ShmEndpoint("host", "path", b"secret", 1, [0], [0])))
    with contextlib.suppress(TransportError):
        endpoint = frames.decode(msgpack.packb({**valid, name: value, "newer": 1}), ShmEndpoint)
        assert (type(endpoint.path), type(endpoint.secret)) == (str, bytes)
        assert all(type(number) is int and number >= 0 for number in [endpoint.part_bytes, *endpoint.files])


def test_an_oversized_message_is_refused_from_its_prefix():
    frame = frames.build_frame(frames.Hello(bytes(5000)))
    with pytest.raises(TransportError, match="limit"):
        frames.parse_prefix(frame[: frames.PREFIX_BYTES], frames.SMALL_MESSAGE_BYTES)


numbers = st.integers(-2, 310) | st.sampled_from([2**63 - 1, -(2**63), 2**62])


@seeded
@given(st.lists(st.tuples(numbers, numbers), min_size=1, max_size=2))
def test_a_request_is_accepted_exactly_when_each_span_lies_in_one_part(rows):
    request = frames.Request(
        *(column.tobytes() for column in np.array(rows, dtype="<i8").T), frames.MAX_DATA_BYTES
    )
    inside = all(0 <= start < 300 and 0 < length <= 100 - start % 100 for start, length in rows)
    with contextlib.nullcontext() if inside else pytest.raises(TransportError, match="out of range"):
        assert np.array_equal(np.column_stack(parse_request(request, Extent(3, 100))), rows)


def byte_pairs(spans):
    rows = zip(spans.sources, spans.targets, spans.lengths, strict=True)
    return [(source + step, target + step) for source, target, length in rows for step in range(length)]


@seeded
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1), st.integers(1, 12))
def test_coalescing_splitting_and_packing_keep_every_byte(pages, limit):
    sources, targets = np.array(pages).T * 4
    spans, source, target = Spans(sources, targets, np.full(len(pages), 4)), Extent(2, 8), Extent(1, 16)
    coalesced = spans.coalesced(source, target)
    check_spans(source, "source", coalesced.sources, coalesced.lengths)
    pieces = coalesced.split(limit)
    groups = [pieces[group] for group in pack(pieces.lengths, limit, 3)]
    assert all(group.lengths.sum() <= limit and len(group) <= 3 for group in groups)
    assert [pair for group in groups for pair in byte_pairs(group)] == byte_pairs(spans)


def test_neighbouring_pages_become_one_span():
    spans = Spans(np.array([0, 4, 8, 20]), np.array([8, 12, 16, 20]), np.full(4, 4))
    assert spans.coalesced(Extent(1, 24), Extent(1, 24)).lengths.tolist() == [12, 4]
