"""What the bytes of a KV pool mean, and when two pools may exchange them."""

from __future__ import annotations

from collections.abc import Sequence

from kvrelay_proto.v1.node_pb2 import GroupLayout, KvLayout, TensorLayout

LAYOUT_VERSION = 1
# The version of layouts with FP8 weights or KV. It is part of `identity`, and so of every block key.
FP8_LAYOUT_VERSION = 2
FP8_DTYPE = "float8_e4m3fn"
COMPUTE_DTYPES = ("float32", "float16", "bfloat16")
DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2, FP8_DTYPE: 1}
# The names of the tensors that are kept for each token.
KV_TENSOR, LATENT_TENSOR, INDEXER_TENSOR = "kv", "latent", "indexer"

# The values of `page_order`, each with the axes of its pool.
ASCEND_ORDER = "ascend"
POOL_AXES = {
    "": ("layer", "block", "key or value", "head", "token", "dim"),
    # Ascend's operators take a layer's keys and its values as two arrays. See `plane_edges`.
    ASCEND_ORDER: ("layer", "key or value", "block", "token", "head", "dim"),
}

# The fields that describe the whole model's KV, whichever rank holds a part of it.
_SHARED_FIELDS = ("version", "dtype", "block_size", "layers", "kv_heads", "head_dim", "model_fingerprint")


def page_bytes(layout: KvLayout) -> int:
    """The size of one block in one plane. Without groups, that is one layer's keys and values."""
    if layout.groups:
        return layout.page_bytes
    return 2 * layout.head_count * layout.block_size * layout.head_dim * DTYPE_BYTES[layout.dtype]


def block_bytes(layout: KvLayout) -> int:
    return (layout.planes or layout.layers) * page_bytes(layout)


def groups_of(layout: KvLayout) -> Sequence[GroupLayout]:
    """A layout that lists no groups has one, of full attention."""
    if layout.groups:
        return layout.groups
    group, heads = GroupLayout(), range(layout.first_head, layout.first_head + layout.head_count)
    for layer in range(layout.layers):
        group.tensors.add(
            layer=layer,
            name=KV_TENSOR,
            dtype=layout.dtype,
            offset=layer * page_bytes(layout),
            parts=2,
            row_bytes=layout.block_size * layout.head_dim * DTYPE_BYTES[layout.dtype],
            rows=heads,
        )
    return [group]


def tensor_bytes(tensor: TensorLayout) -> int:
    """Its size on one rank: in one block, or in a whole state."""
    return tensor.parts * len(tensor.rows) * tensor.row_bytes


def array_spans(layout: KvLayout, tensor: TensorLayout) -> list[range]:
    """The bytes of a block that each of a paged tensor's arrays has in Ascend's order.

    They are the keys and the values, or the latents and their `layout.head_dim` rotated features.
    """
    start, end = tensor.offset, tensor.offset + tensor_bytes(tensor)
    if tensor.name == KV_TENSOR:
        middle = (start + end) // 2
    elif tensor.name == LATENT_TENSOR:
        middle = end - layout.block_size * layout.head_dim * DTYPE_BYTES[tensor.dtype]
    else:
        return [range(start, end)]
    return [range(start, middle), range(middle, end)]


def plane_edges(layout: KvLayout) -> list[int]:
    """Where a block's bytes are cut. A pool has every block's first piece, then their second, and so on.

    Ascend's order cuts between all arrays, except where the cut would divide another group's.
    """
    if layout.page_order != ASCEND_ORDER:
        return list(range(0, block_bytes(layout) + 1, page_bytes(layout)))
    paged = (tensor for group in groups_of(layout) if not group.state_blocks for tensor in group.tensors)
    spans = sorted((span.start, span.stop) for tensor in paged for span in array_spans(layout, tensor))
    edges, end = {0, block_bytes(layout)}, 0
    for start, stop in spans:
        if start >= end:
            edges.add(start)
        end = max(end, stop)
    return sorted(edges | {end})


def token_bytes(layout: KvLayout) -> int:
    """One token's KV in all of a node's ranks, while it is within every window."""
    paged = (tensor for group in groups_of(layout) if not group.state_blocks for tensor in group.tensors)
    return layout.width * sum(map(tensor_bytes, paged)) // layout.block_size


def hand_off_bytes(layout: KvLayout, tokens: int, cached: int = 0) -> int:
    """What a reader's ranks pull of a prompt: the state, and the live pages after the `cached` tokens."""
    total, size = 0, layout.block_size
    for group in groups_of(layout):
        first = max(cached, tokens - group.window if group.window else 0) // size
        count = 1 if group.state_blocks else -(-tokens // size) - first
        total += count * sum(map(tensor_bytes, group.tensors))
    return layout.width * total


def identity(layout: KvLayout) -> bytes:
    """Equal for two layouts exactly when the same tokens give them the same KV."""
    shared = "|".join(str(getattr(layout, name)) for name in _SHARED_FIELDS).encode()
    if not (layout.quantization or layout.kv_scales):
        return shared
    return shared + f"|{layout.quantization}|{layout.compute_dtype}|".encode() + layout.kv_scales


def mismatch(ours: KvLayout, theirs: KvLayout) -> str | None:
    """Names the first field that keeps two pools from exchanging blocks. Page orders and ranks may differ."""
    if theirs.page_order not in POOL_AXES:
        return f"page_order is {theirs.page_order[:40]!r}, which this release does not know"
    if ours.quantization != theirs.quantization:
        return f"quantization is {theirs.quantization or 'none'}, not {ours.quantization or 'none'}"
    if (ours.dtype == FP8_DTYPE) != (theirs.dtype == FP8_DTYPE):
        return f"dtype (--kv-cache-dtype) is {theirs.dtype}, not {ours.dtype}"
    for name in _SHARED_FIELDS:
        if getattr(ours, name) != getattr(theirs, name):
            meaning = " (other weights)" if name == "model_fingerprint" else ""
            return f"{name}{meaning} is {getattr(theirs, name)}, not {getattr(ours, name)}"
    if ours.compute_dtype != theirs.compute_dtype:
        return f"compute_dtype (--dtype) is {theirs.compute_dtype}, not {ours.compute_dtype}"
    if ours.kv_scales != theirs.kv_scales:
        return "kv_scales are not the same"
    if not _same_groups(ours, theirs):
        return "its cache groups are not the same (another kind of device, or another release)"
    return None


def _same_groups(ours: KvLayout, theirs: KvLayout) -> bool:
    """A pipeline stage is compared in the tensors that both have."""
    if not (ours.groups or theirs.groups):
        return True
    kinds = [[(each.window, bool(each.state_blocks)) for each in groups_of(side)] for side in (ours, theirs)]
    own, other = _tensors(ours), _tensors(theirs)
    compared = own.keys() & other.keys() if ours.is_stage or theirs.is_stage else own.keys() | other.keys()
    return kinds[0] == kinds[1] and all(own.get(key) == other.get(key) for key in compared)


def _tensors(layout: KvLayout) -> dict[tuple[int, str], tuple[object, ...]]:
    return {
        (each.layer, each.name): (number, each.dtype, each.parts, each.row_bytes)
        for number, group in enumerate(groups_of(layout))
        for each in group.tensors
    }
