"""The attention operators, computed from their documented meaning and held to their documented limits."""

import itertools
import math

import torch

from torch_npu.operators import HALVES, operator
from torch_npu.state import require

_UNLIMITED = 2**31 - 1
_TRIANGLE = torch.ones(2048, 2048, dtype=torch.int8).triu(1)


@operator
def npu_fused_infer_attention_score_v2(
    query,
    key,
    value,
    *,
    query_rope=None,
    key_rope=None,
    atten_mask=None,
    actual_seq_qlen=None,
    actual_seq_kvlen=None,
    block_table=None,
    learnable_sink=None,
    num_query_heads=1,
    num_key_value_heads=0,
    softmax_scale=1.0,
    pre_tokens=_UNLIMITED,
    next_tokens=_UNLIMITED,
    input_layout="BSH",
    sparse_mode=0,
    block_size=0,
    return_softmax_lse=False,
):
    require(input_layout in ("TND", "BSND"), "only the layouts TND and BSND are imitated")
    is_ragged, kv_heads, size = input_layout == "TND", num_key_value_heads or num_query_heads, query.shape[-1]
    require(query.dtype == key.dtype == value.dtype in HALVES, "attention takes float16 or bfloat16")
    require(query.dim() == len(input_layout) and query.shape[-2] == num_query_heads, "wrong query axes")
    require(key.shape == value.shape, "keys and values must have one shape")
    if query_rope is not None or key_rope is not None:
        require(
            is_ragged and block_table is not None and kv_heads == 1, "latents need paged TND, in one head"
        )
        _check_latent(query, query_rope, key, key_rope)
    else:
        _check_heads(num_query_heads, kv_heads, size, is_ragged)
    if learnable_sink is not None:
        require(is_ragged and size <= 128, "a sink needs TND, and heads of up to 128")
        require(learnable_sink.dtype == query.dtype == torch.bfloat16, "a sink needs bfloat16")
        require(learnable_sink.shape == (num_query_heads,), "there must be a sink for each head")
    for lengths in (actual_seq_qlen, actual_seq_kvlen):
        require(
            lengths is None or (isinstance(lengths, list) and all(type(each) is int for each in lengths)),
            "lengths must be lists of integers on the host",
        )
    counts = _counts(query, actual_seq_qlen) if is_ragged else [query.shape[1]] * len(query)
    _check_mask(atten_mask, sparse_mode)
    require(is_ragged or query.shape[1] > 1 or not sparse_mode, "a single query in BSND ignores the mode")
    require(query_rope is None or max(counts) <= 16, "older releases take at most 16 queries of latents")

    if block_table is None:
        require(not is_ragged and key.shape[2:] == (kv_heads, size), "without pages, only BSND is imitated")
        keys, values = key, value
    else:
        require(block_size == 128, "the block size must be 128")
        require(key.shape[1:] == (block_size, kv_heads * size), "a cache must be [block, token, head * dim]")
        keys, values = (_paged(each, block_table, actual_seq_kvlen, counts) for each in (key, value))
        require(sum(-(-each // block_size) for each in actual_seq_kvlen) <= len(key), "too many blocks named")
    queries = query.flatten(0, -3)
    if query_rope is not None:
        queries = torch.cat((queries, query_rope), -1)
        rotated = _paged(key_rope, block_table, actual_seq_kvlen, counts)
        keys = [torch.cat(each, -1) for each in zip(keys, rotated, strict=True)]

    before, after = {0: (_UNLIMITED, _UNLIMITED), 3: (_UNLIMITED, 0), 4: (pre_tokens, next_tokens)}[
        sparse_mode
    ]
    outputs, log_sums = [], []
    for own, its_keys, its_values in zip(queries.split(counts), keys, values, strict=True):
        its_keys, its_values = (each.view(len(each), kv_heads, -1).float() for each in (its_keys, its_values))
        scores = torch.einsum("qhgd,khd->qhgk", own.float().unflatten(1, (kv_heads, -1)), its_keys)
        behind = _behind(len(own), len(its_keys))[:, None, None]
        scores = (scores * softmax_scale).masked_fill((behind > before) | (-behind > after), -math.inf)
        log_sum = scores.logsumexp(-1, keepdim=True)
        if learnable_sink is not None:
            log_sum = torch.logaddexp(log_sum, learnable_sink.float().view(kv_heads, -1, 1))
        outputs.append(torch.einsum("qhgk,khd->qhgd", (scores - log_sum).exp(), its_values).flatten(1, 2))
        log_sums.append(log_sum.flatten(1, 2))
    require(is_ragged or not return_softmax_lse, "log sums are imitated only in TND")
    output = torch.cat(outputs).to(query.dtype).contiguous().view(query.shape)
    return output, torch.cat(log_sums) if return_softmax_lse else torch.zeros(1)


@operator
def npu_lightning_indexer(
    query,
    key,
    weights,
    *,
    actual_seq_lengths_query=None,
    actual_seq_lengths_key=None,
    block_table=None,
    layout_query="BSND",
    layout_key="BSND",
    sparse_count=2048,
    sparse_mode=3,
):
    require(query.dtype == key.dtype == weights.dtype in HALVES, "the indexer takes one 16-bit dtype")
    require(query.shape[1] <= 64 and query.shape[2:] == (128,), "the indexer takes up to 64 heads of 128")
    require(key.shape[2:] == (1, 128) and weights.shape == query.shape[:2], "wrong keys or weights")
    require(0 < sparse_count <= 2048 or sparse_count in range(3072, 8193, 1024), "wrong sparse_count")
    counts, lengths = _sparse_rows(
        query, key, actual_seq_lengths_query, actual_seq_lengths_key, (layout_query, layout_key, sparse_mode)
    )
    chosen = torch.full((len(query), 1, sparse_count), -1, dtype=torch.int32)
    rows = (each.split(counts) for each in (query.float(), weights.float(), chosen))
    for own, its_weights, out, keys in zip(*rows, _paged(key, block_table, lengths, counts), strict=True):
        scores = torch.einsum("qhk,qh->qk", (own @ keys[:, 0].float().T).relu(), its_weights)
        is_later = _behind(len(own), len(keys)) < 0
        best = scores.masked_fill(is_later, -math.inf).topk(min(sparse_count, len(keys))).indices
        out[:, 0, : best.shape[1]] = best.masked_fill(is_later.gather(1, best), -1)
    return chosen, query.new_empty(0)


@operator
def npu_sparse_flash_attention(
    query,
    key,
    value,
    sparse_indices,
    scale_value,
    *,
    block_table=None,
    actual_seq_lengths_query=None,
    actual_seq_lengths_kv=None,
    query_rope=None,
    key_rope=None,
    layout_query="BSND",
    layout_kv="BSND",
    sparse_mode=3,
    attention_mode=0,
):
    require(attention_mode == 2 and key.data_ptr() == value.data_ptr(), "keys and values must be one array")
    require(query.dtype == key.dtype in HALVES and key.shape[2:] == (1, 512), "latents must be PA_BSND")
    _check_latent(query, query_rope, key, key_rope)
    counts, lengths = _sparse_rows(
        query, key, actual_seq_lengths_query, actual_seq_lengths_kv, (layout_query, layout_kv, sparse_mode)
    )
    require(sparse_indices.dtype == torch.int32, "sparse_indices must be int32")
    require(sparse_indices.shape[:-1] == (len(query), 1), "sparse_indices must be [token, 1, choice]")
    require((sparse_indices < 0).int().diff().min() >= 0, "valid indices must come first")
    caches = (_paged(each, block_table, lengths, counts) for each in (key, key_rope))
    rows = torch.cat((query, query_rope), -1).float().split(counts), sparse_indices[:, 0].long().split(counts)
    outputs = []
    for own, chosen, latents, rotated in zip(*rows, *caches, strict=True):
        require(chosen.max() < len(latents), "an index is beyond its row")
        vectors = torch.cat((latents, rotated), -1)[:, 0].float()[chosen]
        is_hidden = (chosen < 0) | (_behind(len(own), len(latents)).gather(1, chosen.clamp(min=0)) < 0)
        scores = (own @ vectors.mT * scale_value).masked_fill(is_hidden[:, None], -math.inf)
        outputs.append(scores.softmax(-1) @ vectors[..., :512])
    return torch.cat(outputs).to(query.dtype), torch.zeros(0), torch.zeros(0)


def _behind(queries, keys):
    """[query, key]. A row's last query is at its last key."""
    return torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)


def _check_heads(heads, kv_heads, size, is_ragged):
    require(heads % kv_heads == 0 and heads // kv_heads <= 64, "KV heads must serve equal groups of up to 64")
    require(size % 16 == 0 and size <= 512 and heads <= 256, "wrong head size")
    require(
        not is_ragged or size in (64, 128) or (heads > kv_heads and size <= 256), "wrong head size for TND"
    )
    require(is_ragged or heads * size < 65535, "a token has too many features for BSND")


def _check_latent(query, query_rope, key, key_rope):
    require(query_rope is not None and key_rope is not None, "query_rope and key_rope go together")
    require(query.shape[1] in (1, 2, 4, 8, 16, 32, 64, 128), "latent heads must be a power of two")
    require(query.shape[2] == 512, "a latent must have 512 features")
    for whole, rotated in ((query, query_rope), (key, key_rope)):
        require(rotated.shape == (*whole.shape[:-1], 64), "64 features must rotate")
        require(rotated.dtype == whole.dtype, "the rotated features must have the others' dtype")


def _check_mask(mask, sparse_mode):
    if not sparse_mode:
        require(mask is None, "a whole mask is not imitated")
        return
    require(sparse_mode in (3, 4), "only the causal and band modes are imitated")
    require(mask is not None and mask.dtype in (torch.bool, torch.int8, torch.uint8), "a mask must be given")
    # Comparing 4 MB in every call would be most of the stand-in's time.
    if getattr(mask, "checked_version", None) != mask._version:
        require(mask.to(torch.int8).equal(_TRIANGLE), "the mask is 2048 x 2048, with ones above the diagonal")
        mask.checked_version = mask._version


def _counts(query, query_ends):
    counts = [end - start for start, end in itertools.pairwise([0, *query_ends])]
    require(min(counts) > 0 and query_ends[-1] == len(query), "query lengths must be cumulative")
    require(len(counts) <= 4096, "there are too many rows")
    return counts


def _sparse_rows(query, cache, query_ends, kv_lengths, modes):
    require(modes == ("TND", "PA_BSND", 3), "only causal TND over pages is imitated")
    require(cache.shape[1] in range(16, 1025, 16), "the block size must be a multiple of 16")
    for lengths in (query_ends, kv_lengths):
        require(torch.is_tensor(lengths) and lengths.dtype == torch.int32, "lengths must be int32 tensors")
    return _counts(query, query_ends.tolist()), kv_lengths.tolist()


def _paged(cache, block_table, lengths, counts):
    """Each row's tokens."""
    require(block_table.dtype == torch.int32 and block_table.dim() == 2, "block_table must be 2-D int32")
    require(len(counts) == len(lengths) == len(block_table), "each row needs its lengths and blocks")
    require(all(map(int.__le__, counts, lengths)), "a row has more queries than keys")
    require(cache.numel() <= _UNLIMITED, "a cache has too many elements")
    rows = []
    for blocks, length in zip(block_table, lengths, strict=True):
        require(
            length <= len(blocks) * cache.shape[1], "KV lengths must be each row's own, and fit its blocks"
        )
        blocks = blocks[: math.ceil(length / cache.shape[1])].long()
        require(blocks.min() >= 0 and blocks.max() < len(cache), "a block is out of range")
        rows.append(cache[blocks].flatten(0, 1)[:length])
    return rows
