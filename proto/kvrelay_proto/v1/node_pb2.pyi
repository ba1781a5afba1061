from kvrelay_proto.v1 import common_pb2 as _common_pb2
from kvrelay_proto.v1 import lora_pb2 as _lora_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Finish(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FINISH_NONE: _ClassVar[Finish]
    FINISH_STOP: _ClassVar[Finish]
    FINISH_LENGTH: _ClassVar[Finish]
FINISH_NONE: Finish
FINISH_STOP: Finish
FINISH_LENGTH: Finish

class Ticket(_message.Message):
    __slots__ = ("owner", "node_epoch", "request_id", "attempt", "traceparent", "label")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    NODE_EPOCH_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    TRACEPARENT_FIELD_NUMBER: _ClassVar[int]
    LABEL_FIELD_NUMBER: _ClassVar[int]
    owner: int
    node_epoch: int
    request_id: int
    attempt: int
    traceparent: str
    label: str
    def __init__(self, owner: _Optional[int] = ..., node_epoch: _Optional[int] = ..., request_id: _Optional[int] = ..., attempt: _Optional[int] = ..., traceparent: _Optional[str] = ..., label: _Optional[str] = ...) -> None: ...

class KvLayout(_message.Message):
    __slots__ = ("version", "model_fingerprint", "layers", "kv_heads", "head_dim", "dtype", "block_size", "rank", "width", "first_head", "head_count", "page_order", "quantization", "kv_scales", "compute_dtype", "groups", "planes", "page_bytes", "is_stage")
    VERSION_FIELD_NUMBER: _ClassVar[int]
    MODEL_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    KV_HEADS_FIELD_NUMBER: _ClassVar[int]
    HEAD_DIM_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    BLOCK_SIZE_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WIDTH_FIELD_NUMBER: _ClassVar[int]
    FIRST_HEAD_FIELD_NUMBER: _ClassVar[int]
    HEAD_COUNT_FIELD_NUMBER: _ClassVar[int]
    PAGE_ORDER_FIELD_NUMBER: _ClassVar[int]
    QUANTIZATION_FIELD_NUMBER: _ClassVar[int]
    KV_SCALES_FIELD_NUMBER: _ClassVar[int]
    COMPUTE_DTYPE_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    PLANES_FIELD_NUMBER: _ClassVar[int]
    PAGE_BYTES_FIELD_NUMBER: _ClassVar[int]
    IS_STAGE_FIELD_NUMBER: _ClassVar[int]
    version: int
    model_fingerprint: str
    layers: int
    kv_heads: int
    head_dim: int
    dtype: str
    block_size: int
    rank: int
    width: int
    first_head: int
    head_count: int
    page_order: str
    quantization: str
    kv_scales: bytes
    compute_dtype: str
    groups: _containers.RepeatedCompositeFieldContainer[GroupLayout]
    planes: int
    page_bytes: int
    is_stage: bool
    def __init__(self, version: _Optional[int] = ..., model_fingerprint: _Optional[str] = ..., layers: _Optional[int] = ..., kv_heads: _Optional[int] = ..., head_dim: _Optional[int] = ..., dtype: _Optional[str] = ..., block_size: _Optional[int] = ..., rank: _Optional[int] = ..., width: _Optional[int] = ..., first_head: _Optional[int] = ..., head_count: _Optional[int] = ..., page_order: _Optional[str] = ..., quantization: _Optional[str] = ..., kv_scales: _Optional[bytes] = ..., compute_dtype: _Optional[str] = ..., groups: _Optional[_Iterable[_Union[GroupLayout, _Mapping]]] = ..., planes: _Optional[int] = ..., page_bytes: _Optional[int] = ..., is_stage: bool = ...) -> None: ...

class GroupLayout(_message.Message):
    __slots__ = ("tensors", "window", "state_blocks")
    TENSORS_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FIELD_NUMBER: _ClassVar[int]
    STATE_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    tensors: _containers.RepeatedCompositeFieldContainer[TensorLayout]
    window: int
    state_blocks: int
    def __init__(self, tensors: _Optional[_Iterable[_Union[TensorLayout, _Mapping]]] = ..., window: _Optional[int] = ..., state_blocks: _Optional[int] = ...) -> None: ...

class TensorLayout(_message.Message):
    __slots__ = ("layer", "name", "dtype", "offset", "parts", "row_bytes", "rows", "top_k")
    LAYER_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    ROW_BYTES_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    layer: int
    name: str
    dtype: str
    offset: int
    parts: int
    row_bytes: int
    rows: _containers.RepeatedScalarFieldContainer[int]
    top_k: int
    def __init__(self, layer: _Optional[int] = ..., name: _Optional[str] = ..., dtype: _Optional[str] = ..., offset: _Optional[int] = ..., parts: _Optional[int] = ..., row_bytes: _Optional[int] = ..., rows: _Optional[_Iterable[int]] = ..., top_k: _Optional[int] = ...) -> None: ...

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class NodeInfo(_message.Message):
    __slots__ = ("id", "cluster_id", "epoch", "role", "host", "port", "pid", "protocol_version", "version", "layout", "tokenizer_fingerprint", "config_fingerprint", "device", "max_model_len", "max_num_seqs", "prefixes", "manual_cluster_ids", "backend", "unsupported", "ranks", "parallel", "hardware", "device_id", "device_share", "max_num_batched_tokens", "pipeline_depth", "padded_sizes", "has_served", "lora")
    ID_FIELD_NUMBER: _ClassVar[int]
    CLUSTER_ID_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    PORT_FIELD_NUMBER: _ClassVar[int]
    PID_FIELD_NUMBER: _ClassVar[int]
    PROTOCOL_VERSION_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    TOKENIZER_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    CONFIG_FINGERPRINT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    MAX_MODEL_LEN_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_SEQS_FIELD_NUMBER: _ClassVar[int]
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    MANUAL_CLUSTER_IDS_FIELD_NUMBER: _ClassVar[int]
    BACKEND_FIELD_NUMBER: _ClassVar[int]
    UNSUPPORTED_FIELD_NUMBER: _ClassVar[int]
    RANKS_FIELD_NUMBER: _ClassVar[int]
    PARALLEL_FIELD_NUMBER: _ClassVar[int]
    HARDWARE_FIELD_NUMBER: _ClassVar[int]
    DEVICE_ID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_SHARE_FIELD_NUMBER: _ClassVar[int]
    MAX_NUM_BATCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_DEPTH_FIELD_NUMBER: _ClassVar[int]
    PADDED_SIZES_FIELD_NUMBER: _ClassVar[int]
    HAS_SERVED_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    id: str
    cluster_id: int
    epoch: int
    role: _common_pb2.Role
    host: str
    port: int
    pid: int
    protocol_version: int
    version: str
    layout: KvLayout
    tokenizer_fingerprint: str
    config_fingerprint: str
    device: str
    max_model_len: int
    max_num_seqs: int
    prefixes: _containers.RepeatedCompositeFieldContainer[Prefix]
    manual_cluster_ids: _containers.RepeatedScalarFieldContainer[int]
    backend: str
    unsupported: _containers.RepeatedScalarFieldContainer[str]
    ranks: _containers.RepeatedCompositeFieldContainer[Rank]
    parallel: ParallelLayout
    hardware: str
    device_id: str
    device_share: float
    max_num_batched_tokens: int
    pipeline_depth: int
    padded_sizes: _containers.RepeatedScalarFieldContainer[int]
    has_served: bool
    lora: _lora_pb2.LoraSupport
    def __init__(self, id: _Optional[str] = ..., cluster_id: _Optional[int] = ..., epoch: _Optional[int] = ..., role: _Optional[_Union[_common_pb2.Role, str]] = ..., host: _Optional[str] = ..., port: _Optional[int] = ..., pid: _Optional[int] = ..., protocol_version: _Optional[int] = ..., version: _Optional[str] = ..., layout: _Optional[_Union[KvLayout, _Mapping]] = ..., tokenizer_fingerprint: _Optional[str] = ..., config_fingerprint: _Optional[str] = ..., device: _Optional[str] = ..., max_model_len: _Optional[int] = ..., max_num_seqs: _Optional[int] = ..., prefixes: _Optional[_Iterable[_Union[Prefix, _Mapping]]] = ..., manual_cluster_ids: _Optional[_Iterable[int]] = ..., backend: _Optional[str] = ..., unsupported: _Optional[_Iterable[str]] = ..., ranks: _Optional[_Iterable[_Union[Rank, _Mapping]]] = ..., parallel: _Optional[_Union[ParallelLayout, _Mapping]] = ..., hardware: _Optional[str] = ..., device_id: _Optional[str] = ..., device_share: _Optional[float] = ..., max_num_batched_tokens: _Optional[int] = ..., pipeline_depth: _Optional[int] = ..., padded_sizes: _Optional[_Iterable[int]] = ..., has_served: bool = ..., lora: _Optional[_Union[_lora_pb2.LoraSupport, _Mapping]] = ...) -> None: ...

class Rank(_message.Message):
    __slots__ = ("pid", "device", "host")
    PID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    pid: int
    device: str
    host: str
    def __init__(self, pid: _Optional[int] = ..., device: _Optional[str] = ..., host: _Optional[str] = ...) -> None: ...

class ParallelLayout(_message.Message):
    __slots__ = ("tensor", "pipeline", "data", "expert_parallel", "hosts", "replica", "node_key")
    TENSOR_FIELD_NUMBER: _ClassVar[int]
    PIPELINE_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    EXPERT_PARALLEL_FIELD_NUMBER: _ClassVar[int]
    HOSTS_FIELD_NUMBER: _ClassVar[int]
    REPLICA_FIELD_NUMBER: _ClassVar[int]
    NODE_KEY_FIELD_NUMBER: _ClassVar[int]
    tensor: int
    pipeline: int
    data: int
    expert_parallel: bool
    hosts: int
    replica: int
    node_key: int
    def __init__(self, tensor: _Optional[int] = ..., pipeline: _Optional[int] = ..., data: _Optional[int] = ..., expert_parallel: bool = ..., hosts: _Optional[int] = ..., replica: _Optional[int] = ..., node_key: _Optional[int] = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class AttachRequest(_message.Message):
    __slots__ = ("owner", "node_epoch", "manual", "itl_slo_ms")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    NODE_EPOCH_FIELD_NUMBER: _ClassVar[int]
    MANUAL_FIELD_NUMBER: _ClassVar[int]
    ITL_SLO_MS_FIELD_NUMBER: _ClassVar[int]
    owner: int
    node_epoch: int
    manual: ManualClient
    itl_slo_ms: float
    def __init__(self, owner: _Optional[int] = ..., node_epoch: _Optional[int] = ..., manual: _Optional[_Union[ManualClient, _Mapping]] = ..., itl_slo_ms: _Optional[float] = ...) -> None: ...

class ManualClient(_message.Message):
    __slots__ = ("cluster_id", "blocks", "slots")
    CLUSTER_ID_FIELD_NUMBER: _ClassVar[int]
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    SLOTS_FIELD_NUMBER: _ClassVar[int]
    cluster_id: int
    blocks: int
    slots: int
    def __init__(self, cluster_id: _Optional[int] = ..., blocks: _Optional[int] = ..., slots: _Optional[int] = ...) -> None: ...

class NodeEvent(_message.Message):
    __slots__ = ("tokens", "prefills", "prompt_scores", "drafts", "failures", "load", "cached_keys", "evicted_keys", "prefixes", "costs", "inventory", "host_cache", "disk_cache")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFILLS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_SCORES_FIELD_NUMBER: _ClassVar[int]
    DRAFTS_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    CACHED_KEYS_FIELD_NUMBER: _ClassVar[int]
    EVICTED_KEYS_FIELD_NUMBER: _ClassVar[int]
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    COSTS_FIELD_NUMBER: _ClassVar[int]
    INVENTORY_FIELD_NUMBER: _ClassVar[int]
    HOST_CACHE_FIELD_NUMBER: _ClassVar[int]
    DISK_CACHE_FIELD_NUMBER: _ClassVar[int]
    tokens: TokenBatch
    prefills: _containers.RepeatedCompositeFieldContainer[PrefillReport]
    prompt_scores: _containers.RepeatedCompositeFieldContainer[PromptScores]
    drafts: _containers.RepeatedCompositeFieldContainer[VerifiedDrafts]
    failures: _containers.RepeatedCompositeFieldContainer[RequestFailure]
    load: NodeLoad
    cached_keys: _containers.RepeatedScalarFieldContainer[int]
    evicted_keys: _containers.RepeatedScalarFieldContainer[int]
    prefixes: PrefixList
    costs: StepCosts
    inventory: Inventory
    host_cache: TierKeys
    disk_cache: TierKeys
    def __init__(self, tokens: _Optional[_Union[TokenBatch, _Mapping]] = ..., prefills: _Optional[_Iterable[_Union[PrefillReport, _Mapping]]] = ..., prompt_scores: _Optional[_Iterable[_Union[PromptScores, _Mapping]]] = ..., drafts: _Optional[_Iterable[_Union[VerifiedDrafts, _Mapping]]] = ..., failures: _Optional[_Iterable[_Union[RequestFailure, _Mapping]]] = ..., load: _Optional[_Union[NodeLoad, _Mapping]] = ..., cached_keys: _Optional[_Iterable[int]] = ..., evicted_keys: _Optional[_Iterable[int]] = ..., prefixes: _Optional[_Union[PrefixList, _Mapping]] = ..., costs: _Optional[_Union[StepCosts, _Mapping]] = ..., inventory: _Optional[_Union[Inventory, _Mapping]] = ..., host_cache: _Optional[_Union[TierKeys, _Mapping]] = ..., disk_cache: _Optional[_Union[TierKeys, _Mapping]] = ...) -> None: ...

class TierKeys(_message.Message):
    __slots__ = ("cached_keys", "evicted_keys")
    CACHED_KEYS_FIELD_NUMBER: _ClassVar[int]
    EVICTED_KEYS_FIELD_NUMBER: _ClassVar[int]
    cached_keys: _containers.RepeatedScalarFieldContainer[int]
    evicted_keys: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, cached_keys: _Optional[_Iterable[int]] = ..., evicted_keys: _Optional[_Iterable[int]] = ...) -> None: ...

class ReconcileRequest(_message.Message):
    __slots__ = ("owner", "node_epoch", "completions", "inventory")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    NODE_EPOCH_FIELD_NUMBER: _ClassVar[int]
    COMPLETIONS_FIELD_NUMBER: _ClassVar[int]
    INVENTORY_FIELD_NUMBER: _ClassVar[int]
    owner: int
    node_epoch: int
    completions: _containers.RepeatedCompositeFieldContainer[Completion]
    inventory: bool
    def __init__(self, owner: _Optional[int] = ..., node_epoch: _Optional[int] = ..., completions: _Optional[_Iterable[_Union[Completion, _Mapping]]] = ..., inventory: bool = ...) -> None: ...

class ReconcileReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Completion(_message.Message):
    __slots__ = ("request_id", "attempt", "choice")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    attempt: int
    choice: int
    def __init__(self, request_id: _Optional[int] = ..., attempt: _Optional[int] = ..., choice: _Optional[int] = ...) -> None: ...

class Inventory(_message.Message):
    __slots__ = ("tickets",)
    TICKETS_FIELD_NUMBER: _ClassVar[int]
    tickets: _containers.RepeatedCompositeFieldContainer[InventoryEntry]
    def __init__(self, tickets: _Optional[_Iterable[_Union[InventoryEntry, _Mapping]]] = ...) -> None: ...

class InventoryEntry(_message.Message):
    __slots__ = ("request_id", "attempt", "calls")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    attempt: int
    calls: int
    def __init__(self, request_id: _Optional[int] = ..., attempt: _Optional[int] = ..., calls: _Optional[int] = ...) -> None: ...

class StepCosts(_message.Message):
    __slots__ = ("curve_tokens", "curve_seconds", "row_seconds", "context_seconds", "pair_seconds", "target_seconds", "margin", "expert_seconds", "expert_share", "read_limits")
    CURVE_TOKENS_FIELD_NUMBER: _ClassVar[int]
    CURVE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ROW_SECONDS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    PAIR_SECONDS_FIELD_NUMBER: _ClassVar[int]
    TARGET_SECONDS_FIELD_NUMBER: _ClassVar[int]
    MARGIN_FIELD_NUMBER: _ClassVar[int]
    EXPERT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    EXPERT_SHARE_FIELD_NUMBER: _ClassVar[int]
    READ_LIMITS_FIELD_NUMBER: _ClassVar[int]
    curve_tokens: _containers.RepeatedScalarFieldContainer[int]
    curve_seconds: _containers.RepeatedScalarFieldContainer[float]
    row_seconds: float
    context_seconds: float
    pair_seconds: float
    target_seconds: float
    margin: float
    expert_seconds: float
    expert_share: float
    read_limits: _containers.RepeatedCompositeFieldContainer[ReadLimit]
    def __init__(self, curve_tokens: _Optional[_Iterable[int]] = ..., curve_seconds: _Optional[_Iterable[float]] = ..., row_seconds: _Optional[float] = ..., context_seconds: _Optional[float] = ..., pair_seconds: _Optional[float] = ..., target_seconds: _Optional[float] = ..., margin: _Optional[float] = ..., expert_seconds: _Optional[float] = ..., expert_share: _Optional[float] = ..., read_limits: _Optional[_Iterable[_Union[ReadLimit, _Mapping]]] = ...) -> None: ...

class ReadLimit(_message.Message):
    __slots__ = ("tokens", "share")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    share: float
    def __init__(self, tokens: _Optional[int] = ..., share: _Optional[float] = ...) -> None: ...

class GetStepCostsRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetStepCostsReply(_message.Message):
    __slots__ = ("costs", "steps", "timed_steps", "turnaround_seconds")
    COSTS_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    TIMED_STEPS_FIELD_NUMBER: _ClassVar[int]
    TURNAROUND_SECONDS_FIELD_NUMBER: _ClassVar[int]
    costs: StepCosts
    steps: _containers.RepeatedCompositeFieldContainer[TimedStep]
    timed_steps: int
    turnaround_seconds: float
    def __init__(self, costs: _Optional[_Union[StepCosts, _Mapping]] = ..., steps: _Optional[_Iterable[_Union[TimedStep, _Mapping]]] = ..., timed_steps: _Optional[int] = ..., turnaround_seconds: _Optional[float] = ...) -> None: ...

class TimedStep(_message.Message):
    __slots__ = ("tokens", "rows", "context", "pairs", "seconds")
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    CONTEXT_FIELD_NUMBER: _ClassVar[int]
    PAIRS_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    rows: int
    context: int
    pairs: float
    seconds: float
    def __init__(self, tokens: _Optional[int] = ..., rows: _Optional[int] = ..., context: _Optional[int] = ..., pairs: _Optional[float] = ..., seconds: _Optional[float] = ...) -> None: ...

class PrefixList(_message.Message):
    __slots__ = ("prefixes",)
    PREFIXES_FIELD_NUMBER: _ClassVar[int]
    prefixes: _containers.RepeatedCompositeFieldContainer[Prefix]
    def __init__(self, prefixes: _Optional[_Iterable[_Union[Prefix, _Mapping]]] = ...) -> None: ...

class TokenBatch(_message.Message):
    __slots__ = ("request_ids", "attempts", "choices", "indices", "token_ids", "finishes", "logprobs", "logits")
    class LogprobsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: _common_pb2.TokenLogprob
        def __init__(self, key: _Optional[int] = ..., value: _Optional[_Union[_common_pb2.TokenLogprob, _Mapping]] = ...) -> None: ...
    class LogitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: bytes
        def __init__(self, key: _Optional[int] = ..., value: _Optional[bytes] = ...) -> None: ...
    REQUEST_IDS_FIELD_NUMBER: _ClassVar[int]
    ATTEMPTS_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    INDICES_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    FINISHES_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    request_ids: _containers.RepeatedScalarFieldContainer[int]
    attempts: _containers.RepeatedScalarFieldContainer[int]
    choices: _containers.RepeatedScalarFieldContainer[int]
    indices: _containers.RepeatedScalarFieldContainer[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    finishes: _containers.RepeatedScalarFieldContainer[Finish]
    logprobs: _containers.MessageMap[int, _common_pb2.TokenLogprob]
    logits: _containers.ScalarMap[int, bytes]
    def __init__(self, request_ids: _Optional[_Iterable[int]] = ..., attempts: _Optional[_Iterable[int]] = ..., choices: _Optional[_Iterable[int]] = ..., indices: _Optional[_Iterable[int]] = ..., token_ids: _Optional[_Iterable[int]] = ..., finishes: _Optional[_Iterable[_Union[Finish, str]]] = ..., logprobs: _Optional[_Mapping[int, _common_pb2.TokenLogprob]] = ..., logits: _Optional[_Mapping[int, bytes]] = ...) -> None: ...

class VerifiedDrafts(_message.Message):
    __slots__ = ("request_id", "attempt", "drafted", "accepted")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    attempt: int
    drafted: int
    accepted: int
    def __init__(self, request_id: _Optional[int] = ..., attempt: _Optional[int] = ..., drafted: _Optional[int] = ..., accepted: _Optional[int] = ...) -> None: ...

class PrefillReport(_message.Message):
    __slots__ = ("request_id", "attempt", "cached_tokens", "computed_tokens", "prefill_ms", "ended_at", "host_tokens", "disk_tokens")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    COMPUTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREFILL_MS_FIELD_NUMBER: _ClassVar[int]
    ENDED_AT_FIELD_NUMBER: _ClassVar[int]
    HOST_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DISK_TOKENS_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    attempt: int
    cached_tokens: int
    computed_tokens: int
    prefill_ms: float
    ended_at: float
    host_tokens: int
    disk_tokens: int
    def __init__(self, request_id: _Optional[int] = ..., attempt: _Optional[int] = ..., cached_tokens: _Optional[int] = ..., computed_tokens: _Optional[int] = ..., prefill_ms: _Optional[float] = ..., ended_at: _Optional[float] = ..., host_tokens: _Optional[int] = ..., disk_tokens: _Optional[int] = ...) -> None: ...

class PromptScores(_message.Message):
    __slots__ = ("request_id", "attempt", "position", "logprobs")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    attempt: int
    position: int
    logprobs: _containers.RepeatedCompositeFieldContainer[_common_pb2.TokenLogprob]
    def __init__(self, request_id: _Optional[int] = ..., attempt: _Optional[int] = ..., position: _Optional[int] = ..., logprobs: _Optional[_Iterable[_Union[_common_pb2.TokenLogprob, _Mapping]]] = ...) -> None: ...

class RequestFailure(_message.Message):
    __slots__ = ("request_id", "attempt", "reason", "message")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    attempt: int
    reason: _common_pb2.Reason
    message: str
    def __init__(self, request_id: _Optional[int] = ..., attempt: _Optional[int] = ..., reason: _Optional[_Union[_common_pb2.Reason, str]] = ..., message: _Optional[str] = ...) -> None: ...

class NodeLoad(_message.Message):
    __slots__ = ("blocks", "running", "waiting", "steps", "kv_bytes_sent", "kv_bytes_received", "prefill_tokens", "generated_tokens", "preemptions", "memory", "manual_blocks", "manual_slots", "quota", "draining", "stalled_seconds", "role", "expert_use", "cost_error", "cached_tokens", "host_cache", "disk_cache", "fetched_tokens", "drafted_tokens", "accepted_tokens", "lora")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    RUNNING_FIELD_NUMBER: _ClassVar[int]
    WAITING_FIELD_NUMBER: _ClassVar[int]
    STEPS_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_SENT_FIELD_NUMBER: _ClassVar[int]
    KV_BYTES_RECEIVED_FIELD_NUMBER: _ClassVar[int]
    PREFILL_TOKENS_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    PREEMPTIONS_FIELD_NUMBER: _ClassVar[int]
    MEMORY_FIELD_NUMBER: _ClassVar[int]
    MANUAL_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    MANUAL_SLOTS_FIELD_NUMBER: _ClassVar[int]
    QUOTA_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    STALLED_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    EXPERT_USE_FIELD_NUMBER: _ClassVar[int]
    COST_ERROR_FIELD_NUMBER: _ClassVar[int]
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    HOST_CACHE_FIELD_NUMBER: _ClassVar[int]
    DISK_CACHE_FIELD_NUMBER: _ClassVar[int]
    FETCHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    DRAFTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LORA_FIELD_NUMBER: _ClassVar[int]
    blocks: _common_pb2.BlockCounts
    running: int
    waiting: int
    steps: int
    kv_bytes_sent: int
    kv_bytes_received: int
    prefill_tokens: int
    generated_tokens: int
    preemptions: int
    memory: MemoryUse
    manual_blocks: int
    manual_slots: int
    quota: _common_pb2.BlockCounts
    draining: bool
    stalled_seconds: float
    role: _common_pb2.Role
    expert_use: ExpertUse
    cost_error: float
    cached_tokens: int
    host_cache: _common_pb2.TierUse
    disk_cache: _common_pb2.TierUse
    fetched_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    lora: _lora_pb2.LoraLoad
    def __init__(self, blocks: _Optional[_Union[_common_pb2.BlockCounts, _Mapping]] = ..., running: _Optional[int] = ..., waiting: _Optional[int] = ..., steps: _Optional[int] = ..., kv_bytes_sent: _Optional[int] = ..., kv_bytes_received: _Optional[int] = ..., prefill_tokens: _Optional[int] = ..., generated_tokens: _Optional[int] = ..., preemptions: _Optional[int] = ..., memory: _Optional[_Union[MemoryUse, _Mapping]] = ..., manual_blocks: _Optional[int] = ..., manual_slots: _Optional[int] = ..., quota: _Optional[_Union[_common_pb2.BlockCounts, _Mapping]] = ..., draining: bool = ..., stalled_seconds: _Optional[float] = ..., role: _Optional[_Union[_common_pb2.Role, str]] = ..., expert_use: _Optional[_Union[ExpertUse, _Mapping]] = ..., cost_error: _Optional[float] = ..., cached_tokens: _Optional[int] = ..., host_cache: _Optional[_Union[_common_pb2.TierUse, _Mapping]] = ..., disk_cache: _Optional[_Union[_common_pb2.TierUse, _Mapping]] = ..., fetched_tokens: _Optional[int] = ..., drafted_tokens: _Optional[int] = ..., accepted_tokens: _Optional[int] = ..., lora: _Optional[_Union[_lora_pb2.LoraLoad, _Mapping]] = ...) -> None: ...

class ExpertUse(_message.Message):
    __slots__ = ("layers_run", "experts_read")
    LAYERS_RUN_FIELD_NUMBER: _ClassVar[int]
    EXPERTS_READ_FIELD_NUMBER: _ClassVar[int]
    layers_run: int
    experts_read: int
    def __init__(self, layers_run: _Optional[int] = ..., experts_read: _Optional[int] = ...) -> None: ...

class MemoryUse(_message.Message):
    __slots__ = ("total", "weights", "kv_pool", "held", "loading_peak")
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    KV_POOL_FIELD_NUMBER: _ClassVar[int]
    HELD_FIELD_NUMBER: _ClassVar[int]
    LOADING_PEAK_FIELD_NUMBER: _ClassVar[int]
    total: int
    weights: int
    kv_pool: int
    held: int
    loading_peak: int
    def __init__(self, total: _Optional[int] = ..., weights: _Optional[int] = ..., kv_pool: _Optional[int] = ..., held: _Optional[int] = ..., loading_peak: _Optional[int] = ...) -> None: ...

class LinkRequest(_message.Message):
    __slots__ = ("owner", "peer_address", "peer_epoch")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    PEER_ADDRESS_FIELD_NUMBER: _ClassVar[int]
    PEER_EPOCH_FIELD_NUMBER: _ClassVar[int]
    owner: int
    peer_address: str
    peer_epoch: int
    def __init__(self, owner: _Optional[int] = ..., peer_address: _Optional[str] = ..., peer_epoch: _Optional[int] = ...) -> None: ...

class LinkReply(_message.Message):
    __slots__ = ("transport", "already_linked")
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    ALREADY_LINKED_FIELD_NUMBER: _ClassVar[int]
    transport: str
    already_linked: bool
    def __init__(self, transport: _Optional[str] = ..., already_linked: bool = ...) -> None: ...

class UnlinkRequest(_message.Message):
    __slots__ = ("owner", "peer_epoch")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    PEER_EPOCH_FIELD_NUMBER: _ClassVar[int]
    owner: int
    peer_epoch: int
    def __init__(self, owner: _Optional[int] = ..., peer_epoch: _Optional[int] = ...) -> None: ...

class UnlinkReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class Prompt(_message.Message):
    __slots__ = ("token_ids", "cache_salt", "priority", "team", "team_weight", "adapter")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    TEAM_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    ADAPTER_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    cache_salt: str
    priority: int
    team: str
    team_weight: float
    adapter: _lora_pb2.AdapterRef
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., cache_salt: _Optional[str] = ..., priority: _Optional[int] = ..., team: _Optional[str] = ..., team_weight: _Optional[float] = ..., adapter: _Optional[_Union[_lora_pb2.AdapterRef, _Mapping]] = ...) -> None: ...

class SamplingSpec(_message.Message):
    __slots__ = ("max_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "stop_token_ids", "min_tokens", "logprobs", "prompt_logprobs", "grammar", "return_logits", "allowed_token_ids", "bad_words")
    class LogitBiasEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: float
        def __init__(self, key: _Optional[int] = ..., value: _Optional[float] = ...) -> None: ...
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    TEMPERATURE_FIELD_NUMBER: _ClassVar[int]
    TOP_K_FIELD_NUMBER: _ClassVar[int]
    TOP_P_FIELD_NUMBER: _ClassVar[int]
    MIN_P_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    REPETITION_PENALTY_FIELD_NUMBER: _ClassVar[int]
    PRESENCE_PENALTY_FIELD_NUMBER: _ClassVar[int]
    FREQUENCY_PENALTY_FIELD_NUMBER: _ClassVar[int]
    LOGIT_BIAS_FIELD_NUMBER: _ClassVar[int]
    STOP_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    MIN_TOKENS_FIELD_NUMBER: _ClassVar[int]
    LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    PROMPT_LOGPROBS_FIELD_NUMBER: _ClassVar[int]
    GRAMMAR_FIELD_NUMBER: _ClassVar[int]
    RETURN_LOGITS_FIELD_NUMBER: _ClassVar[int]
    ALLOWED_TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    BAD_WORDS_FIELD_NUMBER: _ClassVar[int]
    max_tokens: int
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    logit_bias: _containers.ScalarMap[int, float]
    stop_token_ids: _containers.RepeatedScalarFieldContainer[int]
    min_tokens: int
    logprobs: int
    prompt_logprobs: int
    grammar: str
    return_logits: bool
    allowed_token_ids: _containers.RepeatedScalarFieldContainer[int]
    bad_words: _containers.RepeatedCompositeFieldContainer[BadWord]
    def __init__(self, max_tokens: _Optional[int] = ..., temperature: _Optional[float] = ..., top_k: _Optional[int] = ..., top_p: _Optional[float] = ..., min_p: _Optional[float] = ..., seed: _Optional[int] = ..., repetition_penalty: _Optional[float] = ..., presence_penalty: _Optional[float] = ..., frequency_penalty: _Optional[float] = ..., logit_bias: _Optional[_Mapping[int, float]] = ..., stop_token_ids: _Optional[_Iterable[int]] = ..., min_tokens: _Optional[int] = ..., logprobs: _Optional[int] = ..., prompt_logprobs: _Optional[int] = ..., grammar: _Optional[str] = ..., return_logits: bool = ..., allowed_token_ids: _Optional[_Iterable[int]] = ..., bad_words: _Optional[_Iterable[_Union[BadWord, _Mapping]]] = ...) -> None: ...

class BadWord(_message.Message):
    __slots__ = ("token_ids",)
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ...) -> None: ...

class RunPromptRequest(_message.Message):
    __slots__ = ("ticket", "prompt", "sampling", "choices", "lend")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    LEND_FIELD_NUMBER: _ClassVar[int]
    ticket: Ticket
    prompt: Prompt
    sampling: SamplingSpec
    choices: int
    lend: bool
    def __init__(self, ticket: _Optional[_Union[Ticket, _Mapping]] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ..., sampling: _Optional[_Union[SamplingSpec, _Mapping]] = ..., choices: _Optional[int] = ..., lend: bool = ...) -> None: ...

class RunPromptReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ReserveKvRequest(_message.Message):
    __slots__ = ("ticket", "prompt", "choices", "max_tokens")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    CHOICES_FIELD_NUMBER: _ClassVar[int]
    MAX_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ticket: Ticket
    prompt: Prompt
    choices: int
    max_tokens: int
    def __init__(self, ticket: _Optional[_Union[Ticket, _Mapping]] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ..., choices: _Optional[int] = ..., max_tokens: _Optional[int] = ...) -> None: ...

class ReserveKvReply(_message.Message):
    __slots__ = ("cached_tokens",)
    CACHED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    cached_tokens: int
    def __init__(self, cached_tokens: _Optional[int] = ...) -> None: ...

class PullKvRequest(_message.Message):
    __slots__ = ("ticket", "source")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    ticket: Ticket
    source: Ticket
    def __init__(self, ticket: _Optional[_Union[Ticket, _Mapping]] = ..., source: _Optional[_Union[Ticket, _Mapping]] = ...) -> None: ...

class PullKvReply(_message.Message):
    __slots__ = ("kv_bytes", "transport", "transfer_ms")
    KV_BYTES_FIELD_NUMBER: _ClassVar[int]
    TRANSPORT_FIELD_NUMBER: _ClassVar[int]
    TRANSFER_MS_FIELD_NUMBER: _ClassVar[int]
    kv_bytes: int
    transport: str
    transfer_ms: float
    def __init__(self, kv_bytes: _Optional[int] = ..., transport: _Optional[str] = ..., transfer_ms: _Optional[float] = ...) -> None: ...

class MergeKvRequest(_message.Message):
    __slots__ = ("ticket", "after_pull")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    AFTER_PULL_FIELD_NUMBER: _ClassVar[int]
    ticket: Ticket
    after_pull: bool
    def __init__(self, ticket: _Optional[_Union[Ticket, _Mapping]] = ..., after_pull: bool = ...) -> None: ...

class MergeKvReply(_message.Message):
    __slots__ = ("merged_at",)
    MERGED_AT_FIELD_NUMBER: _ClassVar[int]
    merged_at: float
    def __init__(self, merged_at: _Optional[float] = ...) -> None: ...

class Continuation(_message.Message):
    __slots__ = ("choice", "token_ids", "staged_request_id")
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    STAGED_REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    choice: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    staged_request_id: int
    def __init__(self, choice: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., staged_request_id: _Optional[int] = ...) -> None: ...

class LendKvRequest(_message.Message):
    __slots__ = ("ticket", "loan_ids")
    class LoanIdsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: int
        def __init__(self, key: _Optional[int] = ..., value: _Optional[int] = ...) -> None: ...
    TICKET_FIELD_NUMBER: _ClassVar[int]
    LOAN_IDS_FIELD_NUMBER: _ClassVar[int]
    ticket: Ticket
    loan_ids: _containers.ScalarMap[int, int]
    def __init__(self, ticket: _Optional[_Union[Ticket, _Mapping]] = ..., loan_ids: _Optional[_Mapping[int, int]] = ...) -> None: ...

class LendKvReply(_message.Message):
    __slots__ = ("loans",)
    LOANS_FIELD_NUMBER: _ClassVar[int]
    loans: _containers.RepeatedCompositeFieldContainer[Loan]
    def __init__(self, loans: _Optional[_Iterable[_Union[Loan, _Mapping]]] = ...) -> None: ...

class Loan(_message.Message):
    __slots__ = ("choice", "generated_tokens", "kv_tokens")
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    GENERATED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    KV_TOKENS_FIELD_NUMBER: _ClassVar[int]
    choice: int
    generated_tokens: int
    kv_tokens: int
    def __init__(self, choice: _Optional[int] = ..., generated_tokens: _Optional[int] = ..., kv_tokens: _Optional[int] = ...) -> None: ...

class DrainRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DrainReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class SetRoleRequest(_message.Message):
    __slots__ = ("role",)
    ROLE_FIELD_NUMBER: _ClassVar[int]
    role: _common_pb2.Role
    def __init__(self, role: _Optional[_Union[_common_pb2.Role, str]] = ...) -> None: ...

class SetRoleReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class RunDecoderRequest(_message.Message):
    __slots__ = ("ticket", "prompt", "sampling", "continuations", "any_role")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    CONTINUATIONS_FIELD_NUMBER: _ClassVar[int]
    ANY_ROLE_FIELD_NUMBER: _ClassVar[int]
    ticket: Ticket
    prompt: Prompt
    sampling: SamplingSpec
    continuations: _containers.RepeatedCompositeFieldContainer[Continuation]
    any_role: bool
    def __init__(self, ticket: _Optional[_Union[Ticket, _Mapping]] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ..., sampling: _Optional[_Union[SamplingSpec, _Mapping]] = ..., continuations: _Optional[_Iterable[_Union[Continuation, _Mapping]]] = ..., any_role: bool = ...) -> None: ...

class RunDecoderReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StepDecoderRequest(_message.Message):
    __slots__ = ("owner", "rows", "sampling")
    OWNER_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    owner: int
    rows: _containers.RepeatedCompositeFieldContainer[StepRow]
    sampling: SamplingSpec
    def __init__(self, owner: _Optional[int] = ..., rows: _Optional[_Iterable[_Union[StepRow, _Mapping]]] = ..., sampling: _Optional[_Union[SamplingSpec, _Mapping]] = ...) -> None: ...

class StepRow(_message.Message):
    __slots__ = ("request_id", "token_id", "seed")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_ID_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    request_id: int
    token_id: int
    seed: int
    def __init__(self, request_id: _Optional[int] = ..., token_id: _Optional[int] = ..., seed: _Optional[int] = ...) -> None: ...

class StepDecoderReply(_message.Message):
    __slots__ = ("token_ids", "logits")
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    logits: _containers.RepeatedScalarFieldContainer[bytes]
    def __init__(self, token_ids: _Optional[_Iterable[int]] = ..., logits: _Optional[_Iterable[bytes]] = ...) -> None: ...

class FindPromptRequest(_message.Message):
    __slots__ = ("cluster_id", "request_id")
    CLUSTER_ID_FIELD_NUMBER: _ClassVar[int]
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    cluster_id: int
    request_id: int
    def __init__(self, cluster_id: _Optional[int] = ..., request_id: _Optional[int] = ...) -> None: ...

class LentPrompt(_message.Message):
    __slots__ = ("ticket", "prompt")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    ticket: Ticket
    prompt: Prompt
    def __init__(self, ticket: _Optional[_Union[Ticket, _Mapping]] = ..., prompt: _Optional[_Union[Prompt, _Mapping]] = ...) -> None: ...

class CompleteRequestRequest(_message.Message):
    __slots__ = ("ticket", "choice")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    CHOICE_FIELD_NUMBER: _ClassVar[int]
    ticket: Ticket
    choice: int
    def __init__(self, ticket: _Optional[_Union[Ticket, _Mapping]] = ..., choice: _Optional[int] = ...) -> None: ...

class CompleteRequestReply(_message.Message):
    __slots__ = ("found",)
    FOUND_FIELD_NUMBER: _ClassVar[int]
    found: bool
    def __init__(self, found: bool = ...) -> None: ...

class Prefix(_message.Message):
    __slots__ = ("prefix_id", "token_ids", "cache_salt", "owner")
    PREFIX_ID_FIELD_NUMBER: _ClassVar[int]
    TOKEN_IDS_FIELD_NUMBER: _ClassVar[int]
    CACHE_SALT_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    prefix_id: int
    token_ids: _containers.RepeatedScalarFieldContainer[int]
    cache_salt: str
    owner: int
    def __init__(self, prefix_id: _Optional[int] = ..., token_ids: _Optional[_Iterable[int]] = ..., cache_salt: _Optional[str] = ..., owner: _Optional[int] = ...) -> None: ...

class PreloadPrefixReply(_message.Message):
    __slots__ = ("pinned_blocks",)
    PINNED_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    pinned_blocks: int
    def __init__(self, pinned_blocks: _Optional[int] = ...) -> None: ...

class ReleasePrefixRequest(_message.Message):
    __slots__ = ("prefix_id", "owner")
    PREFIX_ID_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    prefix_id: int
    owner: int
    def __init__(self, prefix_id: _Optional[int] = ..., owner: _Optional[int] = ...) -> None: ...

class ReleasePrefixReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetBlockStatusRequest(_message.Message):
    __slots__ = ("owner",)
    OWNER_FIELD_NUMBER: _ClassVar[int]
    owner: int
    def __init__(self, owner: _Optional[int] = ...) -> None: ...

class OpenExportRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ExportedPool(_message.Message):
    __slots__ = ("epoch", "layout", "array_blocks", "endpoints", "lease_socket", "other_ranks", "host")
    class EndpointsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bytes
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bytes] = ...) -> None: ...
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    ARRAY_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    ENDPOINTS_FIELD_NUMBER: _ClassVar[int]
    LEASE_SOCKET_FIELD_NUMBER: _ClassVar[int]
    OTHER_RANKS_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    epoch: int
    layout: KvLayout
    array_blocks: int
    endpoints: _containers.ScalarMap[str, bytes]
    lease_socket: LeaseSocket
    other_ranks: _containers.RepeatedCompositeFieldContainer[ExportedPool]
    host: str
    def __init__(self, epoch: _Optional[int] = ..., layout: _Optional[_Union[KvLayout, _Mapping]] = ..., array_blocks: _Optional[int] = ..., endpoints: _Optional[_Mapping[str, bytes]] = ..., lease_socket: _Optional[_Union[LeaseSocket, _Mapping]] = ..., other_ranks: _Optional[_Iterable[_Union[ExportedPool, _Mapping]]] = ..., host: _Optional[str] = ...) -> None: ...

class LeaseSocket(_message.Message):
    __slots__ = ("path", "secret")
    PATH_FIELD_NUMBER: _ClassVar[int]
    SECRET_FIELD_NUMBER: _ClassVar[int]
    path: bytes
    secret: bytes
    def __init__(self, path: _Optional[bytes] = ..., secret: _Optional[bytes] = ...) -> None: ...

class ReaderMessage(_message.Message):
    __slots__ = ("claim", "renew", "confirm")
    CLAIM_FIELD_NUMBER: _ClassVar[int]
    RENEW_FIELD_NUMBER: _ClassVar[int]
    CONFIRM_FIELD_NUMBER: _ClassVar[int]
    claim: Claim
    renew: int
    confirm: int
    def __init__(self, claim: _Optional[_Union[Claim, _Mapping]] = ..., renew: _Optional[int] = ..., confirm: _Optional[int] = ...) -> None: ...

class Claim(_message.Message):
    __slots__ = ("ticket", "first_block", "prompt_digest")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    FIRST_BLOCK_FIELD_NUMBER: _ClassVar[int]
    PROMPT_DIGEST_FIELD_NUMBER: _ClassVar[int]
    ticket: Ticket
    first_block: int
    prompt_digest: bytes
    def __init__(self, ticket: _Optional[_Union[Ticket, _Mapping]] = ..., first_block: _Optional[int] = ..., prompt_digest: _Optional[bytes] = ...) -> None: ...

class LenderMessage(_message.Message):
    __slots__ = ("blocks", "complete", "confirmed", "lease_seconds", "ended", "group_blocks")
    BLOCKS_FIELD_NUMBER: _ClassVar[int]
    COMPLETE_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    LEASE_SECONDS_FIELD_NUMBER: _ClassVar[int]
    ENDED_FIELD_NUMBER: _ClassVar[int]
    GROUP_BLOCKS_FIELD_NUMBER: _ClassVar[int]
    blocks: _containers.RepeatedScalarFieldContainer[int]
    complete: bool
    confirmed: bool
    lease_seconds: float
    ended: bool
    group_blocks: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, blocks: _Optional[_Iterable[int]] = ..., complete: bool = ..., confirmed: bool = ..., lease_seconds: _Optional[float] = ..., ended: bool = ..., group_blocks: _Optional[_Iterable[int]] = ...) -> None: ...
