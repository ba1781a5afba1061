"""The types that a program passes to an LLMEngine, and those that it gets back."""

from __future__ import annotations

import ipaddress
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from kvrelay.adapters.llm_engine.errors import UINT64_MAX, integer, invalid
from kvrelay.api.errors import shown

# As a request's id it marks an idle slot, and as a prefix's it means that there is none.
INVALID_ID = UINT64_MAX


@dataclass(slots=True)
class LLMReq:
    """Each field is a uint64, and has the original's getter and setter. A length of 0 is not set."""

    req_id: int = INVALID_ID
    prompt_length: int = 0
    prompt_cluster_id: int = 0
    decoder_cluster_id: int = 0
    prefix_id: int = INVALID_ID
    sequence_len: int = 0

    def __setattr__(self, name: str, value: int) -> None:
        object.__setattr__(self, name, integer(name, value))

    def set_req_id(self, req_id: int) -> None:
        self.req_id = req_id

    def get_req_id(self) -> int:
        return self.req_id

    def set_prompt_length(self, prompt_length: int) -> None:
        self.prompt_length = prompt_length

    def get_prompt_length(self) -> int:
        return self.prompt_length

    def set_prompt_cluster_id(self, prompt_cluster_id: int) -> None:
        self.prompt_cluster_id = prompt_cluster_id

    def get_prompt_cluster_id(self) -> int:
        return self.prompt_cluster_id

    def set_decoder_cluster_id(self, decoder_cluster_id: int) -> None:
        self.decoder_cluster_id = decoder_cluster_id

    def get_decoder_cluster_id(self) -> int:
        return self.decoder_cluster_id

    def set_prefix_id(self, prefix_id: int) -> None:
        self.prefix_id = prefix_id

    def get_prefix_id(self) -> int:
        return self.prefix_id

    def set_sequence_len(self, sequence_len: int) -> None:
        self.sequence_len = sequence_len

    def get_sequence_len(self) -> int:
        return self.sequence_len

    SetReqId, GetReqId = set_req_id, get_req_id
    SetPromptLength, GetPromptLength = set_prompt_length, get_prompt_length
    SetPromptClusterId, GetPromptClusterId = set_prompt_cluster_id, get_prompt_cluster_id
    SetDecoderClusterId, GetDecoderClusterId = set_decoder_cluster_id, get_decoder_cluster_id
    SetPrefixId, GetPrefixId = set_prefix_id, get_prefix_id
    SetSequenceLen, GetSequenceLen = set_sequence_len, get_sequence_len


IDLE_TOKEN = -1


class Sample(NamedTuple):
    token_id: int
    logits: bytes  # little-endian float32, or empty


class LLMOutputs(NamedTuple):
    """One row for each request given. An idle slot has IDLE_TOKEN, and logits of 0."""

    token_ids: list[int]
    logits: np.ndarray | None  # [rows, vocabulary], if asked for and a row was computed


@dataclass(frozen=True, slots=True)
class LLMModelStatus:
    num_free_blocks: int
    num_total_blocks: int
    block_size: int
    # How many more prompts of the greatest length the free blocks would hold.
    empty_max_prompt_kv: int


@dataclass(frozen=True, slots=True)
class LLMEngineStatus:
    """The counts are sums over the models, and `block_size` is the first model's."""

    empty_max_prompt_kv: int
    num_free_blocks: int
    num_total_blocks: int
    block_size: int


def outputs_of(samples: Sequence[Sample | None]) -> LLMOutputs:
    token_ids = [sample.token_id if sample else IDLE_TOKEN for sample in samples]
    width = max(len(sample.logits) if sample else 0 for sample in samples)
    if not width:
        return LLMOutputs(token_ids, None)
    rows = bytearray().join(sample.logits if sample else bytes(width) for sample in samples)
    return LLMOutputs(token_ids, np.frombuffer(rows, "<f4").reshape(len(samples), -1))


class IpInfo(NamedTuple):
    ip: str | int  # a name, an address, or Ascend's uint32
    port: int


@dataclass(slots=True)
class ClusterInfo:
    """A prompt cluster to link to. The nth of `remote_ip_infos` is the node of its nth model."""

    remote_cluster_id: int = 0
    remote_role_type: int = 0
    local_ip_infos: list[IpInfo] = field(default_factory=list)
    remote_ip_infos: list[IpInfo] = field(default_factory=list)

    def append_local_ip_info(self, ip: str | int, port: int) -> None:
        self.local_ip_infos.append(IpInfo(ip, port))

    def append_remote_ip_info(self, ip: str | int, port: int) -> None:
        self.remote_ip_infos.append(IpInfo(ip, port))


def host_and_port(name: str, given: Any) -> tuple[str, int]:
    """From an IpInfo, a pair, a mapping with "ip" and "port", or "HOST:PORT"."""
    pair = given
    if isinstance(given, Mapping):
        pair = given.get("ip"), given.get("port")
    elif isinstance(given, str) and (parts := re.fullmatch(r"\[?(.+?)\]?:([0-9]{1,5})", given)):
        pair = parts[1], int(parts[2])
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise invalid(f'{name} is {shown(given)}. Give an ip and a port, such as "127.0.0.1:26000".')
    ip, port = pair
    if not isinstance(ip, str):
        # As a number, Ascend keeps an address's first byte lowest.
        ip = str(ipaddress.ip_address(integer(f"the ip of {name}", ip, 0, 2**32 - 1).to_bytes(4, "little")))
    elif not re.fullmatch(r"[\w.:%-]+", ip, re.ASCII):
        raise invalid(f"the ip of {name} is {shown(ip)}. Give an address or a host name.")
    return ip, integer(f"the port of {name}", port, 0, 65535)
