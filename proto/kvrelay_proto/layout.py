"""What the bytes of a KV pool mean, and when two pools may exchange them."""

from __future__ import annotations

from kvrelay_proto.v1.node_pb2 import KvLayout

LAYOUT_VERSION = 1
DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}

# The values of `page_order`, each with the axes of its pool.
ASCEND_ORDER = "ascend"
POOL_AXES = {
    "": ("layer", "block", "key or value", "head", "token", "dim"),
    # Ascend's operators take a layer's keys and its values as two arrays.
    ASCEND_ORDER: ("layer", "key or value", "block", "token", "head", "dim"),
}

# The fields that describe the whole model's KV, whichever rank holds a part of it.
_SHARED_FIELDS = ("version", "dtype", "block_size", "layers", "kv_heads", "head_dim", "model_fingerprint")


def page_bytes(layout: KvLayout) -> int:
    """The size of one block in one layer: its keys and its values."""
    return 2 * layout.head_count * layout.block_size * layout.head_dim * DTYPE_BYTES[layout.dtype]


def block_bytes(layout: KvLayout) -> int:
    return layout.layers * page_bytes(layout)


def pool_shape(layout: KvLayout, blocks: int) -> tuple[int, ...]:
    sizes = {
        "layer": layout.layers,
        "block": blocks,
        "key or value": 2,
        "head": layout.head_count,
        "token": layout.block_size,
        "dim": layout.head_dim,
    }
    return tuple(sizes[axis] for axis in POOL_AXES[layout.page_order])


def identity(layout: KvLayout) -> bytes:
    """Equal for two layouts exactly when the same tokens give them the same KV."""
    return "|".join(str(getattr(layout, name)) for name in _SHARED_FIELDS).encode()


def mismatch(ours: KvLayout, theirs: KvLayout) -> str | None:
    """Names the first field that keeps two pools from exchanging blocks. Page orders may differ."""
    if theirs.page_order not in POOL_AXES:
        return f"page_order is {theirs.page_order[:40]!r}, which this release does not know"
    for name in (*_SHARED_FIELDS, "width"):
        if getattr(ours, name) != getattr(theirs, name):
            meaning = " (other weights)" if name == "model_fingerprint" else ""
            return f"{name}{meaning} is {getattr(theirs, name)}, not {getattr(ours, name)}"
    return None
