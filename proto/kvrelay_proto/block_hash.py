"""Block keys: a chain of hashes under which equal prefixes find each other's KV."""

from __future__ import annotations

import hashlib
from array import array

from kvrelay_proto.layout import identity
from kvrelay_proto.v1.node_pb2 import KvLayout

TOKEN_TYPECODE = "I"
# The key of a state, or of a window's block, differs from its block's in one bit. So do their short keys.
STATE_BIT, WINDOW_BIT = 1, 2


def root_key(layout: KvLayout, cache_salt: str, adapter_digest: str = "") -> bytes:
    """The parent of a prompt's first block. The adapter is hashed apart, so that no salt can pass for one."""
    root = hashlib.sha256(identity(layout) + b"\0" + cache_salt.encode()).digest()
    return hashlib.sha256(b"adapter" + root + adapter_digest.encode()).digest() if adapter_digest else root


def extend_keys(keys: list[bytes], root: bytes, tokens: array[int], block_size: int, blocks: int) -> None:
    """Appends to `keys` until it has the keys of the first `blocks` full blocks of `tokens`."""
    parent = keys[-1] if keys else root
    for start in range(len(keys) * block_size, blocks * block_size, block_size):
        parent = hashlib.sha256(parent + tokens[start : start + block_size].tobytes()).digest()
        keys.append(parent)


def state_key(key: bytes) -> bytes:
    """The key of the recurrent state that follows a block's last token."""
    return bytes([key[0] ^ STATE_BIT]) + key[1:]


def window_key(key: bytes) -> bytes:
    """The key under which coordinators hear that a block's sliding windows are cached."""
    return bytes([key[0] ^ WINDOW_BIT]) + key[1:]


def prompt_digest(root: bytes, tokens: array[int]) -> bytes:
    """Lets a sender and a receiver check that they mean the same prompt."""
    return hashlib.sha256(b"prompt" + root + tokens.tobytes()).digest()


def short_key(key: bytes) -> int:
    """Enough of a key to route by. A collision costs a cache miss, never wrong KV."""
    return int.from_bytes(key[:8], "little")
