"""torch_npu's fused operators, computed from their documented meaning and held to their documented limits."""

import functools
import itertools
import math

import torch

from torch_npu import state, tensors
from torch_npu.state import require

_HALVES = (torch.float16, torch.bfloat16)
_UNLIMITED = 2**31 - 1
_TRIANGLE = torch.ones(2048, 2048, dtype=torch.int8).triu(1)


def _operator(function=None, *, in_place=False):
    if function is None:
        return functools.partial(_operator, in_place=in_place)

    @functools.wraps(function)
    def call(*arguments, **options):
        given = (*arguments, *options.values())
        device = tensors.device_of(given)
        require(
            all(each.is_contiguous() for each in given if isinstance(each, torch.Tensor)),
            f"{function.__name__} takes only contiguous tensors",
        )
        result = tensors.launch(function.__name__, function, arguments, options, device, in_place)
        results = 0 if result is None else len(result) if isinstance(result, tuple) else 1
        kinds = tuple(map(_kind, arguments)), tuple((name, _kind(value)) for name, value in options.items())
        state.operator_calls.add((function.__name__, *kinds, results))
        return result

    return call


def _kind(value):
    if isinstance(value, list):
        return "|".join(sorted({_kind(each) for each in value})) + "[]"
    return "Tensor" if isinstance(value, torch.Tensor) else type(value).__name__


@_operator
def npu_rms_norm(self, gamma, epsilon=1e-6):
    return _rms_norm(self, gamma, epsilon)


@_operator
def npu_add_rms_norm(x1, x2, gamma, epsilon=1e-6):
    require((x1.shape, x1.dtype) == (x2.shape, x2.dtype), "the addends must have one shape and dtype")
    total = x1 + x2
    return (*_rms_norm(total, gamma, epsilon), total)


def _rms_norm(states, gamma, epsilon):
    require(gamma.dtype == states.dtype, "gamma must have the input's dtype")
    require(states.dim() >= 2 and gamma.shape == states.shape[-1:], "gamma must be the input's last axis")
    inverse = (states.float().square().mean(-1, keepdim=True) + epsilon).rsqrt()
    return (states.float() * inverse * gamma.float()).to(states.dtype), inverse


@_operator
def npu_swiglu(self, dim=-1):
    require(self.shape[dim] % 2 == 0, "the axis must split in two")
    first, second = self.float().chunk(2, dim)
    return (first * first.sigmoid() * second).to(self.dtype)


@_operator
def npu_rotary_mul(self, r1, r2, rotary_mode="half"):
    require(rotary_mode == "half", "only the half mode is imitated")
    require(self.dim() == 4 and self.shape[3] % 2 == 0 and self.shape[3] < 896, "the input must be BSND")
    require(max(self.shape[0], self.shape[2]) < 1000, "B and N must be below 1000")
    for factor in (r1, r2):
        require(factor.shape == (1, self.shape[1], 1, self.shape[3]), "cos and sin must be 1S1D")
        require(factor.dtype == self.dtype, "cos and sin must have the input's dtype")
        require(not (factor.abs() > 1).any(), "cos and sin must lie within [-1, 1]")
    first, second = self.float().chunk(2, -1)
    return (r1.float() * self.float() + r2.float() * torch.cat((-second, first), -1)).to(self.dtype)


@_operator(in_place=True)
def npu_scatter_pa_kv_cache(key, value, key_cache, value_cache, slot_mapping, *, cache_mode="PA_NZ"):
    require(cache_mode in ("Norm", None), "these caches are not in the NZ layout that the mode says")
    require(slot_mapping.dtype in (torch.int32, torch.int64), "slot_mapping must be int32 or int64")
    require(key.dim() == 3 and slot_mapping.shape == key.shape[:1], "there must be a slot for each token")
    require(len(slot_mapping.unique()) == len(slot_mapping), "no slot may be named twice")
    for new, cache in ((key, key_cache), (value, value_cache)):
        require(new.dtype == cache.dtype == key.dtype, "the tokens and the caches must have one dtype")
        require(cache.dim() == 4 and cache.shape[2:] == new.shape[1:], "a cache is [block, token, head, dim]")
        slots = cache.flatten(0, 1)
        require(slot_mapping.min() >= 0 and slot_mapping.max() < len(slots), "a slot is out of range")
        slots[slot_mapping.long()] = new


@_operator
def npu_fused_infer_attention_score(
    query,
    key,
    value,
    *,
    atten_mask=None,
    actual_seq_lengths=None,
    actual_seq_lengths_kv=None,
    block_table=None,
    num_heads=1,
    scale=1.0,
    pre_tokens=_UNLIMITED,
    next_tokens=_UNLIMITED,
    input_layout="BSH",
    num_key_value_heads=0,
    sparse_mode=0,
    block_size=0,
):
    require(input_layout == "TND" and block_table is not None, "only paged TND attention is imitated")
    kv_heads = num_key_value_heads or num_heads
    _check_tensors(query, key, value, num_heads, kv_heads, block_size)
    _check_mask(atten_mask, sparse_mode)
    counts = _check_lengths(query, key, block_table, actual_seq_lengths, actual_seq_lengths_kv)
    before, after = (pre_tokens, next_tokens) if sparse_mode == 4 else (_UNLIMITED, 0)

    outputs = []
    for queries, blocks, length in zip(query.split(counts), block_table, actual_seq_lengths_kv, strict=True):
        blocks = blocks[: math.ceil(length / block_size)].long()
        require(blocks.min() >= 0 and blocks.max() < len(key), "a block is out of range")
        keys, values = (
            cache[blocks].view(-1, kv_heads, query.shape[2])[:length].float() for cache in (key, value)
        )
        scores = torch.einsum("qhgd,khd->hgqk", queries.float().unflatten(1, (kv_heads, -1)), keys) * scale
        behind = torch.arange(length - len(queries), length)[:, None] - torch.arange(length)
        weights = scores.masked_fill((behind > before) | (-behind > after), -math.inf).softmax(-1)
        outputs.append(torch.einsum("hgqk,khd->qhgd", weights, values).flatten(1, 2))
    return torch.cat(outputs).to(query.dtype).contiguous(), torch.zeros(1)


def _check_tensors(query, key, value, heads, kv_heads, block_size):
    require(query.dtype == key.dtype == value.dtype in _HALVES, "attention takes float16 or bfloat16")
    require(query.dim() == 3 and query.shape[1] == heads, "the query must be [token, head, dim]")
    require(heads % kv_heads == 0 and heads // kv_heads <= 64, "KV heads must serve equal groups of up to 64")
    size = query.shape[2]
    require(size in (64, 128) or (heads > kv_heads and size % 16 == 0 and size <= 256), "wrong head size")
    require(block_size == 128, "the block size must be 128")
    require(
        key.shape == value.shape and key.shape[1:] == (block_size, kv_heads * size),
        "a cache must be [block, token, head * dim]",
    )
    require(key.numel() <= _UNLIMITED, "a cache has too many elements")


def _check_mask(mask, sparse_mode):
    require(sparse_mode in (3, 4), "only the causal and band modes are imitated")
    require(mask is not None and mask.dtype in (torch.bool, torch.int8, torch.uint8), "a mask must be given")
    # Comparing 4 MB in every call would be most of the stand-in's time.
    if getattr(mask, "checked_version", None) != mask._version:
        require(mask.to(torch.int8).equal(_TRIANGLE), "the mask is 2048 x 2048, with ones above the diagonal")
        mask.checked_version = mask._version


def _check_lengths(query, cache, block_table, query_ends, kv_lengths):
    for lengths in (query_ends, kv_lengths):
        require(
            isinstance(lengths, list) and all(type(each) is int for each in lengths),
            "lengths must be lists of integers on the host",
        )
    require(block_table.dtype == torch.int32 and block_table.dim() == 2, "block_table must be 2-D int32")
    require(len(query_ends) == len(kv_lengths) == len(block_table), "each row needs its lengths and blocks")
    counts = [end - start for start, end in itertools.pairwise([0, *query_ends])]
    require(min(counts) > 0 and query_ends[-1] == len(query), "query lengths must be cumulative")
    require(all(map(int.__le__, counts, kv_lengths)), "a row has more queries than keys")
    blocks = [math.ceil(length / cache.shape[1]) for length in kv_lengths]
    require(max(blocks) <= block_table.shape[1], "KV lengths must be each row's own, and fit its blocks")
    require(sum(blocks) <= len(cache), "the rows name more blocks than the cache has")
    return counts
