"""A token budget as the message that a node sends its sessions."""

from __future__ import annotations

import math

from kvrelay_common.cost_model.model import CostModel, ReadLimit
from kvrelay_common.cost_model.token_budget import TokenBudget
from kvrelay_proto.v1 import node_pb2


def encode_token_budget(token_budget: TokenBudget) -> node_pb2.StepCosts:
    costs = token_budget.costs
    return node_pb2.StepCosts(
        curve_tokens=costs.curve_tokens,
        curve_seconds=costs.curve_seconds,
        row_seconds=costs.row_seconds,
        context_seconds=costs.context_seconds,
        pair_seconds=costs.pair_seconds,
        expert_seconds=costs.expert_seconds,
        expert_share=costs.expert_share,
        read_limits=[node_pb2.ReadLimit(tokens=each.tokens, share=each.share) for each in costs.read_limits],
        target_seconds=token_budget.target_seconds,
        margin=token_budget.margin,
    )


def decode_token_budget(message: node_pb2.StepCosts, info: node_pb2.NodeInfo) -> TokenBudget:
    """Raises ValueError if the figures make no sense."""
    if not (0 < message.target_seconds < math.inf and 0 <= message.margin < 1):
        raise ValueError("target_seconds must be positive, and margin from 0 to 1")
    costs = CostModel(
        tuple(message.curve_tokens),
        tuple(message.curve_seconds),
        message.row_seconds,
        message.context_seconds,
        message.pair_seconds,
        tuple(info.padded_sizes),
        message.expert_seconds,
        message.expert_share,
        tuple(ReadLimit(each.tokens, each.share) for each in message.read_limits),
    )
    return TokenBudget(costs, message.target_seconds, message.margin)
