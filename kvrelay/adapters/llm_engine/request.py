"""A request, as the caller describes it."""

from __future__ import annotations

from dataclasses import dataclass

from kvrelay.adapters.llm_engine.failures import UINT64_MAX, integer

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
