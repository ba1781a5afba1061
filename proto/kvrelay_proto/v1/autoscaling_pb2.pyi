from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class BoardNote(_message.Message):
    __slots__ = ("author", "content", "age_seconds")
    AUTHOR_FIELD_NUMBER: _ClassVar[int]
    CONTENT_FIELD_NUMBER: _ClassVar[int]
    AGE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    author: int
    content: bytes
    age_seconds: float
    def __init__(self, author: _Optional[int] = ..., content: _Optional[bytes] = ..., age_seconds: _Optional[float] = ...) -> None: ...

class ExchangeNotesReply(_message.Message):
    __slots__ = ("notes",)
    NOTES_FIELD_NUMBER: _ClassVar[int]
    notes: _containers.RepeatedCompositeFieldContainer[BoardNote]
    def __init__(self, notes: _Optional[_Iterable[_Union[BoardNote, _Mapping]]] = ...) -> None: ...

class AutoscalerStatus(_message.Message):
    __slots__ = ("state", "summary", "prompt", "decode", "decisions")
    STATE_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    DECISIONS_FIELD_NUMBER: _ClassVar[int]
    state: str
    summary: str
    prompt: PoolBounds
    decode: PoolBounds
    decisions: _containers.RepeatedCompositeFieldContainer[AutoscalerDecision]
    def __init__(self, state: _Optional[str] = ..., summary: _Optional[str] = ..., prompt: _Optional[_Union[PoolBounds, _Mapping]] = ..., decode: _Optional[_Union[PoolBounds, _Mapping]] = ..., decisions: _Optional[_Iterable[_Union[AutoscalerDecision, _Mapping]]] = ...) -> None: ...

class PoolBounds(_message.Message):
    __slots__ = ("min_nodes", "max_nodes")
    MIN_NODES_FIELD_NUMBER: _ClassVar[int]
    MAX_NODES_FIELD_NUMBER: _ClassVar[int]
    min_nodes: int
    max_nodes: int
    def __init__(self, min_nodes: _Optional[int] = ..., max_nodes: _Optional[int] = ...) -> None: ...

class AutoscalerDecision(_message.Message):
    __slots__ = ("time", "action", "pool", "nodes", "text", "dry_run", "coordinator")
    TIME_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    COORDINATOR_FIELD_NUMBER: _ClassVar[int]
    time: float
    action: str
    pool: str
    nodes: int
    text: str
    dry_run: bool
    coordinator: str
    def __init__(self, time: _Optional[float] = ..., action: _Optional[str] = ..., pool: _Optional[str] = ..., nodes: _Optional[int] = ..., text: _Optional[str] = ..., dry_run: bool = ..., coordinator: _Optional[str] = ...) -> None: ...
