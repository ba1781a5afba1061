"""One of an engine's models: a node, hosted or running already, and the engine's share of it."""

from __future__ import annotations

import contextlib
from collections import OrderedDict

from kvrelay.adapters.ascend_status import LLMException, LLMStatusCode
from kvrelay.adapters.llm_engine.errors import already_completed, invalid
from kvrelay.adapters.llm_engine.hosting import host_model
from kvrelay.adapters.llm_engine.node_client import RPC_TIMEOUT_SECONDS, ManualSession
from kvrelay.adapters.llm_engine.options import (
    BATCH_SIZE,
    BATCHES,
    BLOCK_SIZE,
    BLOCKS,
    MAX_PROMPT_LEN,
    MAX_SEQ_LEN,
    NODE,
    ModelOptions,
)
from kvrelay.adapters.llm_engine.sampling import Sampling, read_sampling
from kvrelay.adapters.llm_engine.types import LLMModelStatus
from kvrelay_common.cache_sizes import CacheSizes
from kvrelay_common.model_files import config_fingerprint, resolve_model
from kvrelay_common.rpc import join_address
from kvrelay_proto.errors import StartupError
from kvrelay_proto.layout import groups_of
from kvrelay_proto.v1 import common_pb2, node_pb2

_REMEMBERED_COMPLETIONS = 8192


class CompletedIds:
    """The latest ids that the caller has completed. It has no lock of its own."""

    def __init__(self) -> None:
        self._ids: OrderedDict[int, None] = OrderedDict()

    def add(self, req_id: int) -> None:
        self._ids[req_id] = None
        if len(self._ids) > _REMEMBERED_COMPLETIONS:
            self._ids.popitem(last=False)

    def forget(self, req_id: int) -> None:
        self._ids.pop(req_id, None)

    def refuse(self, req_id: int) -> None:
        if req_id in self._ids:
            raise already_completed(req_id)


class Model:
    def __init__(self, options: ModelOptions, models_to_come: int) -> None:
        self.options = options
        with contextlib.ExitStack() as stack:
            if options.node:
                address = join_address(*options.node)
            else:
                child, address = host_model(options, models_to_come)
                stack.callback(child.stop)
            self.node = ManualSession(address, options.credentials)
            stack.callback(self.node.close)
            info = self.node.describe()
            if options.node:
                _check_running_node(info, options)
            self._attach()
            self.close = stack.pop_all().close
        self._sizes = CacheSizes(groups_of(info.layout), info.layout.block_size)
        self.max_seq_len = min(options.max_seq_len or info.max_model_len, info.max_model_len)
        # The token that follows a prompt needs a position too.
        self.max_prompt_len = min(options.max_prompt_len or self.max_seq_len, self.max_seq_len - 1)

    def sampling(self, given: object) -> Sampling:
        return self.options.sampling if given is None else read_sampling(given)

    def check_prompt_length(self, length: int) -> None:
        if length > self.max_prompt_len:
            raise LLMException(
                f"the prompt has {length} tokens, over the limit of {self.max_prompt_len}. "
                f"Shorten it, or raise {MAX_PROMPT_LEN} and {MAX_SEQ_LEN}.",
                LLMStatusCode.LLM_SEQ_LEN_OVER_LIMIT,
            )

    def status(self) -> LLMModelStatus:
        quota = self._load(self.node.owner).quota
        longest = min(self._sizes.blocks_for(self.max_prompt_len), quota.total)
        return LLMModelStatus(quota.free, quota.total, quota.size, quota.free // max(longest, 1))

    def _load(self, owner: int) -> node_pb2.NodeLoad:
        request = node_pb2.GetBlockStatusRequest(owner=owner)
        return self.node.call(self.node.stub.GetBlockStatus, request, RPC_TIMEOUT_SECONDS)

    def _attach(self) -> None:
        options = self.options
        # Given 0, a running node grants a quarter of its pool.
        blocks = (options.blocks or 0) if options.node else self._load(0).blocks.total
        try:
            self.node.attach(
                node_pb2.ManualClient(cluster_id=options.cluster_id, blocks=blocks, slots=options.slots)
            )
        except LLMException as error:
            if error.status_code is not LLMStatusCode.LLM_NO_FREE_BLOCK:
                raise
            asked_by = f"{BLOCKS}, {BATCH_SIZE} and {BATCHES}"
            raise LLMException(f"{error.message} {asked_by} say how much.", error.status_code) from None


def _check_running_node(info: node_pb2.NodeInfo, options: ModelOptions) -> None:
    role = common_pb2.ROLE_DECODE if options.is_decoder else common_pb2.ROLE_PROMPT
    if info.role != role:
        raise invalid(f"the node in {NODE} has the other role. Name another, or change llm.Role.")
    if options.block_size not in (None, info.layout.block_size):
        raise invalid(f"the node's blocks have {info.layout.block_size} tokens. Change {BLOCK_SIZE}.")
    if options.name is None:
        return
    try:
        fingerprint = config_fingerprint(resolve_model(options.name, weights=False))
    except StartupError as error:
        raise invalid(str(error)) from None
    if fingerprint != info.config_fingerprint:
        raise invalid(f"the node in {NODE} does not serve {options.name}. Give its model, or None.")
