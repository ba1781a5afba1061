from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class HostMessage(_message.Message):
    __slots__ = ("hello", "welcome", "started", "calls", "plans", "drain", "end", "rank")
    HELLO_FIELD_NUMBER: _ClassVar[int]
    WELCOME_FIELD_NUMBER: _ClassVar[int]
    STARTED_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    PLANS_FIELD_NUMBER: _ClassVar[int]
    DRAIN_FIELD_NUMBER: _ClassVar[int]
    END_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    hello: HostHello
    welcome: HostWelcome
    started: StartedRanks
    calls: bytes
    plans: bytes
    drain: bool
    end: str
    rank: int
    def __init__(self, hello: _Optional[_Union[HostHello, _Mapping]] = ..., welcome: _Optional[_Union[HostWelcome, _Mapping]] = ..., started: _Optional[_Union[StartedRanks, _Mapping]] = ..., calls: _Optional[bytes] = ..., plans: _Optional[bytes] = ..., drain: bool = ..., end: _Optional[str] = ..., rank: _Optional[int] = ...) -> None: ...

class HostHello(_message.Message):
    __slots__ = ("node_rank", "host", "version", "settings")
    NODE_RANK_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    node_rank: int
    host: str
    version: str
    settings: str
    def __init__(self, node_rank: _Optional[int] = ..., host: _Optional[str] = ..., version: _Optional[str] = ..., settings: _Optional[str] = ...) -> None: ...

class HostWelcome(_message.Message):
    __slots__ = ("node_key", "store_port", "settings")
    NODE_KEY_FIELD_NUMBER: _ClassVar[int]
    STORE_PORT_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    node_key: int
    store_port: int
    settings: str
    def __init__(self, node_key: _Optional[int] = ..., store_port: _Optional[int] = ..., settings: _Optional[str] = ...) -> None: ...

class StartedRanks(_message.Message):
    __slots__ = ("pids", "devices")
    PIDS_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    pids: _containers.RepeatedScalarFieldContainer[int]
    devices: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, pids: _Optional[_Iterable[int]] = ..., devices: _Optional[_Iterable[str]] = ...) -> None: ...
