from kvrelay_proto.v1 import node_pb2 as _node_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ClaimStateRequest(_message.Message):
    __slots__ = ("ticket", "prompt_digest")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROMPT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ticket: _node_pb2.Ticket
    prompt_digest: bytes
    def __init__(self, ticket: _Optional[_Union[_node_pb2.Ticket, _Mapping]] = ..., prompt_digest: _Optional[bytes] = ...) -> None: ...

class HandOffState(_message.Message):
    __slots__ = ("sampling", "answers")
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    ANSWERS_FIELD_NUMBER: _ClassVar[int]
    sampling: _node_pb2.SamplingSpec
    answers: _containers.RepeatedCompositeFieldContainer[AnswerState]
    def __init__(self, sampling: _Optional[_Union[_node_pb2.SamplingSpec, _Mapping]] = ..., answers: _Optional[_Iterable[_Union[AnswerState, _Mapping]]] = ...) -> None: ...

class AnswerState(_message.Message):
    __slots__ = ("choice", "first_token_id", "state", "seconds_left")
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    FIRST_TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_LEFT_FIELD_NUMBER: _ClassVar[int]
    choice: int
    first_token_id: int
    state: bytes
    seconds_left: float
    def __init__(self, choice: _Optional[int] = ..., first_token_id: _Optional[int] = ..., state: _Optional[bytes] = ..., seconds_left: _Optional[float] = ...) -> None: ...

class ConfirmStateRequest(_message.Message):
    __slots__ = ("ticket", "kv_bytes")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_FIELD_NUMBER: _ClassVar[int]
    ticket: _node_pb2.Ticket
    kv_bytes: int
    def __init__(self, ticket: _Optional[_Union[_node_pb2.Ticket, _Mapping]] = ..., kv_bytes: _Optional[int] = ...) -> None: ...

class ConfirmStateReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...
