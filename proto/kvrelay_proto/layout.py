"""What the bytes of a KV pool mean, and when two pools may exchange them."""

from __future__ import annotations

from kvrelay_proto.v1.node_pb2 import KvLayout

LAYOUT_VERSION = 1
DTYPE_BYTES = {"float32": 4, "float16": 2, "bfloat16": 2}

# The fields that describe the whole model's KV, whichever rank holds a part of it.
_SHARED_FIELDS = ("version", "dtype", "block_size", "layers", "kv_heads", "head_dim", "model_fingerprint")


def page_bytes(layout: KvLayout) -> int:
    """The size of one block in one layer: its keys and its values."""
    return 2 * layout.head_count * layout.block_size * layout.head_dim * DTYPE_BYTES[layout.dtype]


def block_bytes(layout: KvLayout) -> int:
    return layout.layers * page_bytes(layout)


def identity(layout: KvLayout) -> bytes:
    """Equal for two layouts exactly when the same tokens give them the same KV."""
    return "|".join(str(getattr(layout, name)) for name in _SHARED_FIELDS).encode()


def mismatch(ours: KvLayout, theirs: KvLayout) -> str | None:
    """Names the first field that keeps two pools from exchanging blocks."""
    for name in (*_SHARED_FIELDS, "width"):
        if getattr(ours, name) != getattr(theirs, name):
            meaning = " (other weights)" if name == "model_fingerprint" else ""
            return f"{name}{meaning} is {getattr(theirs, name)}, not {getattr(ours, name)}"
    return None
