from kvrelay_proto.v1 import autoscaling_pb2 as _autoscaling_pb2
from kvrelay_proto.v1 import common_pb2 as _common_pb2
from kvrelay_proto.v1 import node_pb2 as _node_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class GetStatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DrainNodeRequest(_message.Message):
    __slots__ = ("node_id",)
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    node_id: str
    def __init__(self, node_id: _Optional[str] = ...) -> None: ...

class ScaleRequest(_message.Message):
    __slots__ = ("prompt", "decode")
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    DECODE_FIELD_NUMBER: _ClassVar[int]
    prompt: int
    decode: int
    def __init__(self, prompt: _Optional[int] = ..., decode: _Optional[int] = ...) -> None: ...

class SetNodeRoleRequest(_message.Message):
    __slots__ = ("node_id", "role")
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    node_id: str
    role: str
    def __init__(self, node_id: _Optional[str] = ..., role: _Optional[str] = ...) -> None: ...

class ReplaceNodeRequest(_message.Message):
    __slots__ = ("node_id",)
    NODE_ID_FIELD_NUMBER: _ClassVar[int]
    node_id: str
    def __init__(self, node_id: _Optional[str] = ...) -> None: ...

class ClusterStatus(_message.Message):
    __slots__ = ("model", "serving", "split", "requests", "nodes", "grpc_address", "scalable", "wanted_prompt_nodes", "wanted_decode_nodes", "version", "autoscaler", "verdict", "queued_requests", "pid", "changeable", "teams")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    SERVING_FIELD_NUMBER: _ClassVar[int]
    SPLIT_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    GRPC_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    SCALABLE_FIELD_NUMBER: _ClassVar[int]
    WANTED_PROMPT_NODES_FIELD_NUMBER: _ClassVar[int]
    WANTED_DECODE_NODES_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    AUTOSCALER_FIELD_NUMBER: _ClassVar[int]
    VERDICT_FIELD_NUMBER: _ClassVar[int]
    QUEUED_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    CHANGEABLE_FIELD_NUMBER: _ClassVar[int]
    TEAMS_FIELD_NUMBER: _ClassVar[int]
    model: str
    serving: bool
    split: str
    requests: int
    nodes: _containers.RepeatedCompositeFieldContainer[NodeStatus]
    grpc_address: str
    scalable: bool
    wanted_prompt_nodes: int
    wanted_decode_nodes: int
    version: str
    autoscaler: _autoscaling_pb2.AutoscalerStatus
    verdict: Verdict
    queued_requests: int
    pid: int
    changeable: bool
    teams: _containers.RepeatedCompositeFieldContainer[TeamStatus]
    def __init__(self, model: _Optional[str] = ..., serving: bool = ..., split: _Optional[str] = ..., requests: _Optional[int] = ..., nodes: _Optional[_Iterable[_Union[NodeStatus, _Mapping]]] = ..., grpc_address: _Optional[str] = ..., scalable: bool = ..., wanted_prompt_nodes: _Optional[int] = ..., wanted_decode_nodes: _Optional[int] = ..., version: _Optional[str] = ..., autoscaler: _Optional[_Union[_autoscaling_pb2.AutoscalerStatus, _Mapping]] = ..., verdict: _Optional[_Union[Verdict, _Mapping]] = ..., queued_requests: _Optional[int] = ..., pid: _Optional[int] = ..., changeable: bool = ..., teams: _Optional[_Iterable[_Union[TeamStatus, _Mapping]]] = ...) -> None: ...

class TeamStatus(_message.Message):
    __slots__ = ("name", "weight", "best_priority", "max_concurrent_requests", "requests_per_minute", "tokens_per_minute", "live_requests", "requests", "refused_requests", "prompt_tokens", "cached_tokens", "generated_tokens")
    NAME_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    BEST_PRIORITY_FIELD_NUMBER: _ClassVar[int]
    MAX_CONCURRENT_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_PER_MINUTE_FIELD_NUMBER: _ClassVar[int]
    TOKENS_PER_MINUTE_FIELD_NUMBER: _ClassVar[int]
    LIVE_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    REQUESTS_FIELD_NUMBER: _ClassVar[int]
    REFUSED_REQUESTS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    name: str
    weight: float
    best_priority: int
    max_concurrent_requests: int
    requests_per_minute: float
    tokens_per_minute: float
    live_requests: int
    requests: int
    refused_requests: int
    prompt_tokens: int
    cached_tokens: int
    generated_tokens: int
    def __init__(self, name: _Optional[str] = ..., weight: _Optional[float] = ..., best_priority: _Optional[int] = ..., max_concurrent_requests: _Optional[int] = ..., requests_per_minute: _Optional[float] = ..., tokens_per_minute: _Optional[float] = ..., live_requests: _Optional[int] = ..., requests: _Optional[int] = ..., refused_requests: _Optional[int] = ..., prompt_tokens: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., generated_tokens: _Optional[int] = ...) -> None: ...

class Verdict(_message.Message):
    __slots__ = ("state", "sentence", "advice")
    STATE_FIELD_NUMBER: _ClassVar[int]
    SENTENCE_FIELD_NUMBER: _ClassVar[int]
    ADVICE_FIELD_NUMBER: _ClassVar[int]
    state: str
    sentence: str
    advice: str
    def __init__(self, state: _Optional[str] = ..., sentence: _Optional[str] = ..., advice: _Optional[str] = ...) -> None: ...

class NodeStatus(_message.Message):
    __slots__ = ("id", "role", "state", "reason", "host", "port", "pid", "cluster_id", "device", "version", "running", "waiting", "kv_bytes_sent", "kv_bytes_received", "blocks", "steps", "prefill_tokens", "generated_tokens", "preemptions", "memory", "links", "manual_blocks", "manual_slots", "stalled_seconds", "backend", "unsupported", "managed", "ranks", "hardware", "cost_error", "link_speeds", "cached_tokens", "host_cache", "disk_cache", "fetched_tokens", "layout", "replica", "note")
    class LinksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class LinkSpeedsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: LinkSpeed
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[LinkSpeed, _Mapping]] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_ID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    LINKS_FIELD_NUMBER: _ClassVar[int]
    MANUAL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MANUAL_SLOTS_FIELD_NUMBER: _ClassVar[int]
    STALLED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    UNSUPPORTED_FIELD_NUMBER: _ClassVar[int]
    MANAGED_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    HARDWARE_FIELD_NUMBER: _ClassVar[int]
    COST_ERROR_FIELD_NUMBER: _ClassVar[int]
    LINK_SPEEDS_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HOST_CACHE_FIELD_NUMBER: _ClassVar[int]
    DISK_CACHE_FIELD_NUMBER: _ClassVar[int]
    FETCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    NOTE_FIELD_NUMBER: _ClassVar[int]
    id: str
    role: str
    state: str
    reason: str
    host: str
    port: int
    pid: int
    cluster_id: int
    device: str
    version: str
    running: int
    waiting: int
    kv_bytes_sent: int
    kv_bytes_received: int
    blocks: _common_pb2.BlockCounts
    steps: int
    prefill_tokens: int
    generated_tokens: int
    preemptions: int
    memory: _node_pb2.MemoryUse
    links: _containers.ScalarMap[str, str]
    manual_blocks: int
    manual_slots: int
    stalled_seconds: float
    backend: str
    unsupported: _containers.RepeatedScalarFieldContainer[str]
    managed: bool
    ranks: _containers.RepeatedCompositeFieldContainer[_node_pb2.Rank]
    hardware: str
    cost_error: float
    link_speeds: _containers.MessageMap[str, LinkSpeed]
    cached_tokens: int
    host_cache: _common_pb2.TierUse
    disk_cache: _common_pb2.TierUse
    fetched_tokens: int
    layout: str
    replica: int
    note: str
    def __init__(self, id: _Optional[str] = ..., role: _Optional[str] = ..., state: _Optional[str] = ..., reason: _Optional[str] = ..., host: _Optional[str] = ..., port: _Optional[int] = ..., pid: _Optional[int] = ..., cluster_id: _Optional[int] = ..., device: _Optional[str] = ..., version: _Optional[str] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., kv_bytes_sent: _Optional[int] = ..., kv_bytes_received: _Optional[int] = ..., blocks: _Optional[_Union[_common_pb2.BlockCounts, _Mapping]] = ..., steps: _Optional[int] = ..., prefill_tokens: _Optional[int] = ..., generated_tokens: _Optional[int] = ..., preemptions: _Optional[int] = ..., memory: _Optional[_Union[_node_pb2.MemoryUse, _Mapping]] = ..., links: _Optional[_Mapping[str, str]] = ..., manual_blocks: _Optional[int] = ..., manual_slots: _Optional[int] = ..., stalled_seconds: _Optional[float] = ..., backend: _Optional[str] = ..., unsupported: _Optional[_Iterable[str]] = ..., managed: bool = ..., ranks: _Optional[_Iterable[_Union[_node_pb2.Rank, _Mapping]]] = ..., hardware: _Optional[str] = ..., cost_error: _Optional[float] = ..., link_speeds: _Optional[_Mapping[str, LinkSpeed]] = ..., cached_tokens: _Optional[int] = ..., host_cache: _Optional[_Union[_common_pb2.TierUse, _Mapping]] = ..., disk_cache: _Optional[_Union[_common_pb2.TierUse, _Mapping]] = ..., fetched_tokens: _Optional[int] = ..., layout: _Optional[str] = ..., replica: _Optional[int] = ..., note: _Optional[str] = ...) -> None: ...

class LinkSpeed(_message.Message):
    __slots__ = ("bytes_per_second", "latency_seconds", "pulls")
    BYTES_PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    LATENCY_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PULLS_FIELD_NUMBER: _ClassVar[int]
    bytes_per_second: float
    latency_seconds: float
    pulls: int
    def __init__(self, bytes_per_second: _Optional[float] = ..., latency_seconds: _Optional[float] = ..., pulls: _Optional[int] = ...) -> None: ...

class PreloadPrefixRequest(_message.Message):
    __slots__ = ("prefix_id", "text", "token_ids", "cache_salt", "team")
    PREFIX_ID_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    prefix_id: int
    text: str
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    cache_salt: str
    team: str
    def __init__(self, prefix_id: _Optional[int] = ..., text: _Optional[str] = ..., token_ids: _Optional[_Iterable[int]] = ..., cache_salt: _Optional[str] = ..., team: _Optional[str] = ...) -> None: ...

class PrefixInfo(_message.Message):
    __slots__ = ("prefix_id", "tokens", "pinned_tokens", "nodes", "team")
    PREFIX_ID_FIELD_NUMBER: _ClassVar[int]
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PINNED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    prefix_id: int
    tokens: int
    pinned_tokens: int
    nodes: _containers.RepeatedScalarFieldContainer[str]
    team: str
    def __init__(self, prefix_id: _Optional[int] = ..., tokens: _Optional[int] = ..., pinned_tokens: _Optional[int] = ..., nodes: _Optional[_Iterable[str]] = ..., team: _Optional[str] = ...) -> None: ...

class ListPrefixesRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ListPrefixesReply(_message.Message):
    __slots__ = ("prefixes",)
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    prefixes: _containers.RepeatedCompositeFieldContainer[PrefixInfo]
    def __init__(self, prefixes: _Optional[_Iterable[_Union[PrefixInfo, _Mapping]]] = ...) -> None: ...
