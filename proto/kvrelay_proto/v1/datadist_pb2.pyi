from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DataDistMessage(_message.Message):
    __slots__ = ("call_id", "is_reply", "hello", "lookup", "confirm", "push", "unmap", "unlink", "ping", "offer", "failure")
    class Hello(_message.Message):
        __slots__ = ("cluster_id", "expected_cluster_id", "host")
        CLUSTER_ID_FIELD_NUMBER: _ClassVar[int]
        EXPECTED_CLUSTER_ID_FIELD_NUMBER: _ClassVar[int]
        HOST_FIELD_NUMBER: _ClassVar[int]
        cluster_id: int
        expected_cluster_id: int
        host: str
        def __init__(self, cluster_id: _Optional[int] = ..., expected_cluster_id: _Optional[int] = ..., host: _Optional[str] = ...) -> None: ...
    class Confirm(_message.Message):
        __slots__ = ("lookup", "cache_id", "tensors")
        LOOKUP_FIELD_NUMBER: _ClassVar[int]
        CACHE_ID_FIELD_NUMBER: _ClassVar[int]
        TENSORS_FIELD_NUMBER: _ClassVar[int]
        lookup: CacheLookup
        cache_id: int
        tensors: _containers.RepeatedScalarFieldContainer[int]
        def __init__(self, lookup: _Optional[_Union[CacheLookup, _Mapping]] = ..., cache_id: _Optional[int] = ..., tensors: _Optional[_Iterable[int]] = ...) -> None: ...
    class Push(_message.Message):
        __slots__ = ("push_id", "target", "selection", "only_check")
        PUSH_ID_FIELD_NUMBER: _ClassVar[int]
        TARGET_FIELD_NUMBER: _ClassVar[int]
        SELECTION_FIELD_NUMBER: _ClassVar[int]
        ONLY_CHECK_FIELD_NUMBER: _ClassVar[int]
        push_id: int
        target: CacheLookup
        selection: CacheSelection
        only_check: bool
        def __init__(self, push_id: _Optional[int] = ..., target: _Optional[_Union[CacheLookup, _Mapping]] = ..., selection: _Optional[_Union[CacheSelection, _Mapping]] = ..., only_check: bool = ...) -> None: ...
    class Failure(_message.Message):
        __slots__ = ("status", "message")
        STATUS_FIELD_NUMBER: _ClassVar[int]
        MESSAGE_FIELD_NUMBER: _ClassVar[int]
        status: int
        message: str
        def __init__(self, status: _Optional[int] = ..., message: _Optional[str] = ...) -> None: ...
    CALL_ID_FIELD_NUMBER: _ClassVar[int]
    IS_REPLY_FIELD_NUMBER: _ClassVar[int]
    HELLO_FIELD_NUMBER: _ClassVar[int]
    LOOKUP_FIELD_NUMBER: _ClassVar[int]
    CONFIRM_FIELD_NUMBER: _ClassVar[int]
    PUSH_FIELD_NUMBER: _ClassVar[int]
    UNMAP_FIELD_NUMBER: _ClassVar[int]
    UNLINK_FIELD_NUMBER: _ClassVar[int]
    PING_FIELD_NUMBER: _ClassVar[int]
    OFFER_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    call_id: int
    is_reply: bool
    hello: DataDistMessage.Hello
    lookup: CacheLookup
    confirm: DataDistMessage.Confirm
    push: DataDistMessage.Push
    unmap: int
    unlink: bool
    ping: bool
    offer: CacheOffer
    failure: DataDistMessage.Failure
    def __init__(self, call_id: _Optional[int] = ..., is_reply: bool = ..., hello: _Optional[_Union[DataDistMessage.Hello, _Mapping]] = ..., lookup: _Optional[_Union[CacheLookup, _Mapping]] = ..., confirm: _Optional[_Union[DataDistMessage.Confirm, _Mapping]] = ..., push: _Optional[_Union[DataDistMessage.Push, _Mapping]] = ..., unmap: _Optional[int] = ..., unlink: bool = ..., ping: bool = ..., offer: _Optional[_Union[CacheOffer, _Mapping]] = ..., failure: _Optional[_Union[DataDistMessage.Failure, _Mapping]] = ...) -> None: ...

class CacheLookup(_message.Message):
    __slots__ = ("by", "id", "model_id", "row", "addresses")
    class By(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        BY_UNSPECIFIED: _ClassVar[CacheLookup.By]
        BY_REQUEST: _ClassVar[CacheLookup.By]
        BY_PREFIX: _ClassVar[CacheLookup.By]
        BY_MODEL: _ClassVar[CacheLookup.By]
        BY_CACHE: _ClassVar[CacheLookup.By]
        BY_ADDRESS: _ClassVar[CacheLookup.By]
        BY_PUSH: _ClassVar[CacheLookup.By]
    BY_UNSPECIFIED: CacheLookup.By
    BY_REQUEST: CacheLookup.By
    BY_PREFIX: CacheLookup.By
    BY_MODEL: CacheLookup.By
    BY_CACHE: CacheLookup.By
    BY_ADDRESS: CacheLookup.By
    BY_PUSH: CacheLookup.By
    BY_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    MODEL_ID_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    ADDRESSES_FIELD_NUMBER: _ClassVar[int]
    by: CacheLookup.By
    id: int
    model_id: int
    row: int
    addresses: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, by: _Optional[_Union[CacheLookup.By, str]] = ..., id: _Optional[int] = ..., model_id: _Optional[int] = ..., row: _Optional[int] = ..., addresses: _Optional[_Iterable[int]] = ...) -> None: ...

class CacheOffer(_message.Message):
    __slots__ = ("cache_id", "row", "is_blocks", "num_tensors", "shape", "data_type", "tokens_are_outermost", "endpoints")
    class EndpointsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    CACHE_ID_FIELD_NUMBER: _ClassVar[int]
    ROW_FIELD_NUMBER: _ClassVar[int]
    IS_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    NUM_TENSORS_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DATA_TYPE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_ARE_OUTERMOST_FIELD_NUMBER: _ClassVar[int]
    ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    cache_id: int
    row: int
    is_blocks: bool
    num_tensors: int
    shape: _containers.RepeatedScalarFieldContainer[int]
    data_type: str
    tokens_are_outermost: bool
    endpoints: _containers.ScalarMap[str, bytes]
    def __init__(self, cache_id: _Optional[int] = ..., row: _Optional[int] = ..., is_blocks: bool = ..., num_tensors: _Optional[int] = ..., shape: _Optional[_Iterable[int]] = ..., data_type: _Optional[str] = ..., tokens_are_outermost: bool = ..., endpoints: _Optional[_Mapping[str, bytes]] = ...) -> None: ...

class CacheSelection(_message.Message):
    __slots__ = ("source_tensors", "target_tensors", "source_blocks", "target_blocks", "offset", "nbytes", "target_block_bytes")
    SOURCE_TENSORS_FIELD_NUMBER: _ClassVar[int]
    TARGET_TENSORS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    TARGET_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    NBYTES_FIELD_NUMBER: _ClassVar[int]
    TARGET_BLOCK_BYTES_FIELD_NUMBER: _ClassVar[int]
    source_tensors: _containers.RepeatedScalarFieldContainer[int]
    target_tensors: _containers.RepeatedScalarFieldContainer[int]
    source_blocks: _containers.RepeatedScalarFieldContainer[int]
    target_blocks: _containers.RepeatedScalarFieldContainer[int]
    offset: int
    nbytes: int
    target_block_bytes: int
    def __init__(self, source_tensors: _Optional[_Iterable[int]] = ..., target_tensors: _Optional[_Iterable[int]] = ..., source_blocks: _Optional[_Iterable[int]] = ..., target_blocks: _Optional[_Iterable[int]] = ..., offset: _Optional[int] = ..., nbytes: _Optional[int] = ..., target_block_bytes: _Optional[int] = ...) -> None: ...
