from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ProfileOptions(_message.Message):
    __slots__ = ("level", "with_stack", "with_modules", "record_shapes", "profile_memory", "phase")
    LEVEL_FIELD_NUMBER: _ClassVar[int]
    WITH_STACK_FIELD_NUMBER: _ClassVar[int]
    WITH_MODULES_FIELD_NUMBER: _ClassVar[int]
    RECORD_SHAPES_FIELD_NUMBER: _ClassVar[int]
    PROFILE_MEMORY_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    level: str
    with_stack: bool
    with_modules: bool
    record_shapes: bool
    profile_memory: bool
    phase: str
    def __init__(self, level: _Optional[str] = ..., with_stack: bool = ..., with_modules: bool = ..., record_shapes: bool = ..., profile_memory: bool = ..., phase: _Optional[str] = ...) -> None: ...

class StartProfileRequest(_message.Message):
    __slots__ = ("pool", "options")
    POOL_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    pool: str
    options: ProfileOptions
    def __init__(self, pool: _Optional[str] = ..., options: _Optional[_Union[ProfileOptions, _Mapping]] = ...) -> None: ...

class StartProfileReply(_message.Message):
    __slots__ = ("nodes",)
    NODES_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, nodes: _Optional[_Iterable[str]] = ...) -> None: ...

class StopProfileRequest(_message.Message):
    __slots__ = ("pool",)
    POOL_FIELD_NUMBER: _ClassVar[int]
    pool: str
    def __init__(self, pool: _Optional[str] = ...) -> None: ...

class StopProfileReply(_message.Message):
    __slots__ = ("traces", "failures")
    class FailuresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TRACES_FIELD_NUMBER: _ClassVar[int]
    FAILURES_FIELD_NUMBER: _ClassVar[int]
    traces: _containers.RepeatedCompositeFieldContainer[NodeTrace]
    failures: _containers.ScalarMap[str, str]
    def __init__(self, traces: _Optional[_Iterable[_Union[NodeTrace, _Mapping]]] = ..., failures: _Optional[_Mapping[str, str]] = ...) -> None: ...

class StartRecordingReply(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class StopRecordingRequest(_message.Message):
    __slots__ = ("discard",)
    DISCARD_FIELD_NUMBER: _ClassVar[int]
    discard: bool
    def __init__(self, discard: bool = ...) -> None: ...

class NodeTrace(_message.Message):
    __slots__ = ("node", "path", "truncated", "phases")
    NODE_FIELD_NUMBER: _ClassVar[int]
    PATH_FIELD_NUMBER: _ClassVar[int]
    TRUNCATED_FIELD_NUMBER: _ClassVar[int]
    PHASES_FIELD_NUMBER: _ClassVar[int]
    node: str
    path: str
    truncated: bool
    phases: _containers.RepeatedCompositeFieldContainer[PhaseSummary]
    def __init__(self, node: _Optional[str] = ..., path: _Optional[str] = ..., truncated: bool = ..., phases: _Optional[_Iterable[_Union[PhaseSummary, _Mapping]]] = ...) -> None: ...

class PhaseSummary(_message.Message):
    __slots__ = ("name", "count", "host_ms", "operator_ms", "operators")
    NAME_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    HOST_MS_FIELD_NUMBER: _ClassVar[int]
    OPERATOR_MS_FIELD_NUMBER: _ClassVar[int]
    OPERATORS_FIELD_NUMBER: _ClassVar[int]
    name: str
    count: int
    host_ms: float
    operator_ms: float
    operators: _containers.RepeatedCompositeFieldContainer[OperatorSummary]
    def __init__(self, name: _Optional[str] = ..., count: _Optional[int] = ..., host_ms: _Optional[float] = ..., operator_ms: _Optional[float] = ..., operators: _Optional[_Iterable[_Union[OperatorSummary, _Mapping]]] = ...) -> None: ...

class OperatorSummary(_message.Message):
    __slots__ = ("name", "calls", "self_ms")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    SELF_MS_FIELD_NUMBER: _ClassVar[int]
    name: str
    calls: int
    self_ms: float
    def __init__(self, name: _Optional[str] = ..., calls: _Optional[int] = ..., self_ms: _Optional[float] = ...) -> None: ...
