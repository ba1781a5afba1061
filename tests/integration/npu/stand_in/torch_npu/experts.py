"""The experts' operators, computed from their documented meaning and held to their documented limits."""

import math

import torch

from torch_npu import state, tensors
from torch_npu.operators import HALVES, operator
from torch_npu.state import require


@operator
def npu_moe_gating_top_k(
    x, k, *, bias=None, k_group=1, group_count=1, group_select_mode=0, norm_type=0, routed_scaling_factor=1.0
):
    size, rest = divmod(x.shape[1], group_count)
    require(not rest and size > 2, "groups must be equal, and have more than 2 experts")
    require(math.ceil(size / 32) * 32 * group_count <= 2048, "there are too many experts")
    require(1 <= k_group <= group_count and 1 <= k <= size * k_group, "wrong k or k_group")
    require(
        bias is None or (bias.shape, bias.dtype) == (x.shape[1:], x.dtype), "bias must be like a row of x"
    )
    require(state.thread.graph or not x.isnan().any(), "what NaN chooses is not documented")
    scores = x.float().sigmoid() if norm_type else x.float().softmax(-1)
    merits = (scores if bias is None else scores + bias).unflatten(1, (group_count, size))
    ranks = merits.topk(1 + group_select_mode).values.sum(-1).argsort(descending=True).argsort()
    chosen = merits.masked_fill(ranks[..., None] >= k_group, -math.inf).flatten(1).topk(k).indices
    weights = scores.gather(1, chosen)
    if norm_type:
        weights /= weights.sum(-1, keepdim=True) + 1e-20
    return (weights * routed_scaling_factor).to(x.dtype), chosen.int(), tensors.poison(scores)


@operator
def npu_moe_init_routing_v2(
    x,
    expert_idx,
    *,
    active_num=-1,
    expert_num=-1,
    expert_tokens_num_type=0,
    expert_tokens_num_flag=False,
    active_expert_range=[],  # noqa: B006
):
    require(x.dim() == expert_idx.dim() == 2 and len(x) == len(expert_idx), "each token needs its experts")
    require(expert_idx.dtype == torch.int32, "expert_idx must be int32")
    require(expert_tokens_num_flag and expert_tokens_num_type == 1, "the counts must be asked for")
    require(active_num in (-1, 0, expert_idx.numel()), "dropping tokens is not imitated")
    first, last = active_expert_range
    require(0 <= first < last <= expert_num <= 10240, "wrong range of experts")
    require(expert_idx.min() >= 0 and expert_idx.max() < expert_num, "an expert is out of range")
    experts, pairs = expert_idx.flatten().sort(stable=True)
    pairs = pairs[(first <= experts) & (experts < last)]
    rows = tensors.poison(x.new_empty(len(experts), x.shape[1]))
    rows[: len(pairs)] = x[pairs // expert_idx.shape[1]]
    places = torch.full_like(experts, -1).index_put_((pairs,), torch.arange(len(pairs), dtype=torch.int32))
    counts = experts.bincount(minlength=expert_num)[first:last]
    return rows, places, counts, tensors.poison(torch.empty(len(experts)))


@operator
def npu_grouped_matmul(
    x, weight, *, bias=None, group_list=None, split_item=0, group_type=None, group_list_type=0
):
    require(
        (split_item, group_type, group_list_type) == (2, 0, 1), "only counted groups of rows are imitated"
    )
    (rows,), (stack,) = x, weight
    require(rows.dtype == stack.dtype in HALVES, "the rows and the weights must have one 16-bit dtype")
    require(rows.dim() == 2 and rows.is_contiguous(), "the rows cannot be transposed")
    require(stack.dim() == 3 and (stack.is_contiguous() or stack.mT.is_contiguous()), "wrong weights")
    require(max(stack.shape[1:]) < 65536, "a matrix is too large")
    require(group_list.dtype == torch.int64 and group_list.shape == stack.shape[:1], "wrong group_list")
    require(1 < len(group_list) <= 1024, "there must be 2 to 1024 groups")
    require(group_list.min() >= 0 and group_list.sum() <= len(rows), "the groups must lie within the rows")
    if bias:
        wanted = torch.float16 if rows.dtype == torch.float16 else torch.float32
        require(bias[0].dtype == wanted, f"the bias must be {wanted}")
        require(bias[0].shape == (len(stack), stack.shape[2]), "the bias must be [group, output]")
    output, counts = tensors.poison(rows.new_empty(len(rows), stack.shape[2])), group_list.tolist()
    groups = (each[: sum(counts)].split(counts) for each in (rows, output))
    for group, (own, out) in enumerate(zip(*groups, strict=True)):
        out.copy_(own.float() @ stack[group].float() + (bias[0][group] if bias else 0))
    return [output]


@operator
def npu_moe_finalize_routing(
    expanded_permuted_rows,
    skip1,
    skip2,
    bias,
    scales,
    expanded_src_to_dst_row,
    export_for_source_row,
    drop_pad_mode=0,
):
    rows, places, experts = expanded_permuted_rows, expanded_src_to_dst_row, export_for_source_row
    require(skip1 is skip2 is None and drop_pad_mode in (0, 2), "skips and dropping are not imitated")
    require(all(each is None or each.dtype == rows.dtype for each in (bias, scales)), "the dtypes must agree")
    require(places.dtype == experts.dtype == torch.int32, "indices must be int32")
    require(len(rows) == len(places) == scales.numel() and experts.shape == scales.shape, "wrong shapes")
    require(places.min() >= 0 and places.max() < len(rows), "a place is out of range")
    by_token = places.view(scales.shape) if drop_pad_mode else places.view(scales.shape[::-1]).T
    terms = rows.float()[by_token.long()]
    if bias is not None:
        require(experts.min() >= 0 and experts.max() < len(bias), "an expert is out of range")
        terms += bias[experts.long()]
    return (terms * scales[..., None]).sum(1).to(rows.dtype)
