from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable
from typing import ClassVar as _ClassVar, Optional as _Optional

DESCRIPTOR: _descriptor.FileDescriptor

class Reason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    INTERNAL_ERROR: _ClassVar[Reason]
    BAD_REQUEST: _ClassVar[Reason]
    TOO_LONG: _ClassVar[Reason]
    UNKNOWN_MODEL: _ClassVar[Reason]
    UNKNOWN_PREFIX: _ClassVar[Reason]
    PREFIX_EXISTS: _ClassVar[Reason]
    DUPLICATE_REQUEST: _ClassVar[Reason]
    OVERLOADED: _ClassVar[Reason]
    TOO_LARGE: _ClassVar[Reason]
    NOT_SERVING: _ClassVar[Reason]
    REQUEST_CANCELLED: _ClassVar[Reason]
    TIMED_OUT: _ClassVar[Reason]
    INCOMPATIBLE: _ClassVar[Reason]
    STALE_EPOCH: _ClassVar[Reason]
    WRONG_ROLE: _ClassVar[Reason]
    NOT_LINKED: _ClassVar[Reason]
    LINK_FAILED: _ClassVar[Reason]
    KV_NOT_FOUND: _ClassVar[Reason]
    LEASE_ENDED: _ClassVar[Reason]
    NO_FREE_BLOCKS: _ClassVar[Reason]
    DUPLICATE_NODE: _ClassVar[Reason]
    UNKNOWN_NODE: _ClassVar[Reason]
    UNAUTHENTICATED: _ClassVar[Reason]
    FORBIDDEN: _ClassVar[Reason]
    CANNOT_SCALE: _ClassVar[Reason]
    GAVE_UP: _ClassVar[Reason]
    NUMERIC_OVERFLOW: _ClassVar[Reason]
    RATE_LIMITED: _ClassVar[Reason]
    DISPLACED: _ClassVar[Reason]

class Role(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ROLE_UNSPECIFIED: _ClassVar[Role]
    ROLE_PROMPT: _ClassVar[Role]
    ROLE_DECODE: _ClassVar[Role]
INTERNAL_ERROR: Reason
BAD_REQUEST: Reason
TOO_LONG: Reason
UNKNOWN_MODEL: Reason
UNKNOWN_PREFIX: Reason
PREFIX_EXISTS: Reason
DUPLICATE_REQUEST: Reason
OVERLOADED: Reason
TOO_LARGE: Reason
NOT_SERVING: Reason
REQUEST_CANCELLED: Reason
TIMED_OUT: Reason
INCOMPATIBLE: Reason
STALE_EPOCH: Reason
WRONG_ROLE: Reason
NOT_LINKED: Reason
LINK_FAILED: Reason
KV_NOT_FOUND: Reason
LEASE_ENDED: Reason
NO_FREE_BLOCKS: Reason
DUPLICATE_NODE: Reason
UNKNOWN_NODE: Reason
UNAUTHENTICATED: Reason
FORBIDDEN: Reason
CANNOT_SCALE: Reason
GAVE_UP: Reason
NUMERIC_OVERFLOW: Reason
RATE_LIMITED: Reason
DISPLACED: Reason
ROLE_UNSPECIFIED: Role
ROLE_PROMPT: Role
ROLE_DECODE: Role

class TokenLogprob(_message.Message):
    __slots__ = ("token_id", "logprob", "top_token_ids", "top_logprobs")
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    LOGPROB_FIELD_NUMBER: _ClassVar[int]
    TOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    TOP_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    token_id: int
    logprob: float
    top_token_ids: _containers.RepeatedScalarFieldContainer[int]
    top_logprobs: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, token_id: _Optional[int] = ..., logprob: _Optional[float] = ..., top_token_ids: _Optional[_Iterable[int]] = ..., top_logprobs: _Optional[_Iterable[float]] = ...) -> None: ...

class BlockCounts(_message.Message):
    __slots__ = ("size", "total", "free", "cached", "pinned", "in_use")
    SIZE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    FREE_FIELD_NUMBER: _ClassVar[int]
    CACHED_FIELD_NUMBER: _ClassVar[int]
    PINNED_FIELD_NUMBER: _ClassVar[int]
    IN_USE_FIELD_NUMBER: _ClassVar[int]
    size: int
    total: int
    free: int
    cached: int
    pinned: int
    in_use: int
    def __init__(self, size: _Optional[int] = ..., total: _Optional[int] = ..., free: _Optional[int] = ..., cached: _Optional[int] = ..., pinned: _Optional[int] = ..., in_use: _Optional[int] = ...) -> None: ...

class TierUse(_message.Message):
    __slots__ = ("total_bytes", "used_bytes", "hit_tokens", "saved_bytes", "loaded_bytes", "failed_blocks", "load_bytes_per_second", "allocated_bytes")
    TOTAL_BYTES_FIELD_NUMBER: _ClassVar[int]
    USED_BYTES_FIELD_NUMBER: _ClassVar[int]
    HIT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    SAVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    LOADED_BYTES_FIELD_NUMBER: _ClassVar[int]
    FAILED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    LOAD_BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    ALLOCATED_BYTES_FIELD_NUMBER: _ClassVar[int]
    total_bytes: int
    used_bytes: int
    hit_tokens: int
    saved_bytes: int
    loaded_bytes: int
    failed_blocks: int
    load_bytes_per_second: float
    allocated_bytes: int
    def __init__(self, total_bytes: _Optional[int] = ..., used_bytes: _Optional[int] = ..., hit_tokens: _Optional[int] = ..., saved_bytes: _Optional[int] = ..., loaded_bytes: _Optional[int] = ..., failed_blocks: _Optional[int] = ..., load_bytes_per_second: _Optional[float] = ..., allocated_bytes: _Optional[int] = ...) -> None: ...
