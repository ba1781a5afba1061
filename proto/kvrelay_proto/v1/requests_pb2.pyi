from kvrelay_proto.v1 import common_pb2 as _common_pb2
from kvrelay_proto.v1 import inference_pb2 as _inference_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ListRequestsRequest(_message.Message):
    __slots__ = ("limit",)
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    limit: int
    def __init__(self, limit: _Optional[int] = ...) -> None: ...

class ListRequestsReply(_message.Message):
    __slots__ = ("live", "recent", "live_count")
    LIVE_FIELD_NUMBER: _ClassVar[int]
    RECENT_FIELD_NUMBER: _ClassVar[int]
    LIVE_COUNT_FIELD_NUMBER: _ClassVar[int]
    live: _containers.RepeatedCompositeFieldContainer[RequestInfo]
    recent: _containers.RepeatedCompositeFieldContainer[RequestInfo]
    live_count: int
    def __init__(self, live: _Optional[_Iterable[_Union[RequestInfo, _Mapping]]] = ..., recent: _Optional[_Iterable[_Union[RequestInfo, _Mapping]]] = ..., live_count: _Optional[int] = ...) -> None: ...

class RequestInfo(_message.Message):
    __slots__ = ("request_id", "prompt_index", "trace_id", "state", "arrived_at", "age_ms", "prompt_tokens", "generated_tokens", "max_tokens", "ttft_ms", "route", "phases", "handle", "team")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PROMPT_INDEX_FIELD_NUMBER: _ClassVar[int]
    TRACE_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ARRIVED_AT_FIELD_NUMBER: _ClassVar[int]
    AGE_MS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TTFT_MS_FIELD_NUMBER: _ClassVar[int]
    ROUTE_FIELD_NUMBER: _ClassVar[int]
    PHASES_FIELD_NUMBER: _ClassVar[int]
    HANDLE_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    prompt_index: int
    trace_id: str
    state: str
    arrived_at: float
    age_ms: float
    prompt_tokens: int
    generated_tokens: int
    max_tokens: int
    ttft_ms: float
    route: _inference_pb2.Route
    phases: _containers.RepeatedCompositeFieldContainer[Phase]
    handle: str
    team: str
    def __init__(self, request_id: _Optional[str] = ..., prompt_index: _Optional[int] = ..., trace_id: _Optional[str] = ..., state: _Optional[str] = ..., arrived_at: _Optional[float] = ..., age_ms: _Optional[float] = ..., prompt_tokens: _Optional[int] = ..., generated_tokens: _Optional[int] = ..., max_tokens: _Optional[int] = ..., ttft_ms: _Optional[float] = ..., route: _Optional[_Union[_inference_pb2.Route, _Mapping]] = ..., phases: _Optional[_Iterable[_Union[Phase, _Mapping]]] = ..., handle: _Optional[str] = ..., team: _Optional[str] = ...) -> None: ...

class Phase(_message.Message):
    __slots__ = ("name", "pool", "node", "start_ms", "duration_ms")
    NAME_FIELD_NUMBER: _ClassVar[int]
    POOL_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    START_MS_FIELD_NUMBER: _ClassVar[int]
    DURATION_MS_FIELD_NUMBER: _ClassVar[int]
    name: str
    pool: str
    node: str
    start_ms: float
    duration_ms: float
    def __init__(self, name: _Optional[str] = ..., pool: _Optional[str] = ..., node: _Optional[str] = ..., start_ms: _Optional[float] = ..., duration_ms: _Optional[float] = ...) -> None: ...

class ListHoldersRequest(_message.Message):
    __slots__ = ("node_id",)
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    node_id: str
    def __init__(self, node_id: _Optional[str] = ...) -> None: ...

class ListHoldersReply(_message.Message):
    __slots__ = ("nodes",)
    NODES_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[NodeHoldings]
    def __init__(self, nodes: _Optional[_Iterable[_Union[NodeHoldings, _Mapping]]] = ...) -> None: ...

class GetHoldersRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class NodeHoldings(_message.Message):
    __slots__ = ("node_id", "error", "blocks", "holders")
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    HOLDERS_FIELD_NUMBER: _ClassVar[int]
    node_id: str
    error: str
    blocks: _common_pb2.BlockCounts
    holders: _containers.RepeatedCompositeFieldContainer[Holder]
    def __init__(self, node_id: _Optional[str] = ..., error: _Optional[str] = ..., blocks: _Optional[_Union[_common_pb2.BlockCounts, _Mapping]] = ..., holders: _Optional[_Iterable[_Union[Holder, _Mapping]]] = ...) -> None: ...

class Holder(_message.Message):
    __slots__ = ("request_id", "cluster_id", "state", "blocks", "age_ms")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_ID_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    AGE_MS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    cluster_id: int
    state: str
    blocks: int
    age_ms: float
    def __init__(self, request_id: _Optional[str] = ..., cluster_id: _Optional[int] = ..., state: _Optional[str] = ..., blocks: _Optional[int] = ..., age_ms: _Optional[float] = ...) -> None: ...
