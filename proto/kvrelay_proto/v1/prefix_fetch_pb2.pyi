from kvrelay_proto.v1 import node_pb2 as _node_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class LendPrefixRequest(_message.Message):
    __slots__ = ("ticket", "prompt", "after_tokens")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    AFTER_TOKENS_FIELD_NUMBER: _ClassVar[int]
    ticket: _node_pb2.Ticket
    prompt: _node_pb2.Prompt
    after_tokens: int
    def __init__(self, ticket: _Optional[_Union[_node_pb2.Ticket, _Mapping]] = ..., prompt: _Optional[_Union[_node_pb2.Prompt, _Mapping]] = ..., after_tokens: _Optional[int] = ...) -> None: ...

class LendPrefixReply(_message.Message):
    __slots__ = ("tokens",)
    TOKENS_FIELD_NUMBER: _ClassVar[int]
    tokens: int
    def __init__(self, tokens: _Optional[int] = ...) -> None: ...

class FetchPrefixRequest(_message.Message):
    __slots__ = ("ticket", "prompt", "source")
    TICKET_FIELD_NUMBER: _ClassVar[int]
    PROMPT_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    ticket: _node_pb2.Ticket
    prompt: _node_pb2.Prompt
    source: _node_pb2.Ticket
    def __init__(self, ticket: _Optional[_Union[_node_pb2.Ticket, _Mapping]] = ..., prompt: _Optional[_Union[_node_pb2.Prompt, _Mapping]] = ..., source: _Optional[_Union[_node_pb2.Ticket, _Mapping]] = ...) -> None: ...

class FetchPrefixReply(_message.Message):
    __slots__ = ("pull", "gained_tokens")
    PULL_FIELD_NUMBER: _ClassVar[int]
    GAINED_TOKENS_FIELD_NUMBER: _ClassVar[int]
    pull: _node_pb2.PullKvReply
    gained_tokens: int
    def __init__(self, pull: _Optional[_Union[_node_pb2.PullKvReply, _Mapping]] = ..., gained_tokens: _Optional[int] = ...) -> None: ...
