"""The disk tier's folder, and the file in which one rank keeps one entry.

    DIR/kvrelay-kv-v1/journal                    which entries there are; see disk_index.py
    DIR/kvrelay-kv-v1/NODE/RANK/KEY-GROUP        a header, and then the entry's blocks

RANK is a digest of a rank's KV layout, which names the weights too. NODE is a digest of a node's RANKs.
"""

from __future__ import annotations

import hashlib
import os
import re
import stat
import struct
from collections.abc import Iterable
from pathlib import Path

from kvrelay_proto.v1.node_pb2 import KvLayout
from node_runtime.kv_cache.block_pool import Entry
from node_runtime.kv_transfer.transports.frames import checksum_of

FORMAT_VERSION = 1
DIGEST_BYTES = 16
_MAGIC = b"kvrelay\0"
# The magic, the version, the group, the rank's digest, the key, and the blocks' length and checksum.
_HEADER = struct.Struct(f"<8sII{DIGEST_BYTES}s32sQQ")
_FILE_NAME = re.compile(r"([0-9a-f]{64})-([0-9]{1,4})")
_DISK_BLOCK_BYTES = 4096


def rank_digest(layout: KvLayout) -> bytes:
    return node_digest([layout.SerializeToString(deterministic=True)])


def node_digest(ranks: Iterable[bytes]) -> bytes:
    return hashlib.sha256(b"".join(ranks)).digest()[:DIGEST_BYTES]


def private_root(folder: Path) -> Path:
    """Makes the folder of this format inside the user's. Raises OSError unless it is this user's alone."""
    root = folder / f"kvrelay-kv-v{FORMAT_VERSION}"
    folder.mkdir(0o700, parents=True, exist_ok=True)
    root.mkdir(0o700, exist_ok=True)
    found = root.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
        raise PermissionError(f"{root} is a link, or belongs to another user")
    if stat.S_IMODE(found.st_mode) & 0o077:
        root.chmod(0o700)
    return root


def open_private(path: Path, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


def file_name(entry: Entry) -> str:
    group, key = entry
    return f"{key.hex()}-{group}"


def entry_of(name: str) -> Entry | None:
    found = _FILE_NAME.fullmatch(name)
    return (int(found[2]), bytes.fromhex(found[1])) if found else None


def bytes_on_disk(file_bytes: int) -> int:
    return file_bytes + -file_bytes % _DISK_BLOCK_BYTES


def file_bytes(payload_bytes: int) -> int:
    return _HEADER.size + payload_bytes


class RankFiles:
    """Nothing is flushed, and a file is written in place: one that is cut short fails its checksum."""

    def __init__(self, node_folder: Path, digest: bytes) -> None:
        self._folder = node_folder / digest.hex()
        self._digest = digest

    def make_folder(self) -> None:
        for folder in (self._folder.parent, self._folder):
            folder.mkdir(0o700, exist_ok=True)

    def write(self, entry: Entry, payload: memoryview) -> None:
        """Raises OSError."""
        descriptor = open_private(self._folder / file_name(entry), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
        with os.fdopen(descriptor, "wb") as file:
            file.write(self._header(entry, payload))
            file.write(payload)

    def read(self, entry: Entry, payload: memoryview) -> None:
        """Fills `payload`. Raises OSError if the file is missing, or is not exactly what was written."""
        with os.fdopen(open_private(self._folder / file_name(entry), os.O_RDONLY), "rb") as file:
            header, count = file.read(_HEADER.size), file.readinto(payload)
        if count != len(payload) or header != self._header(entry, payload):
            raise OSError(f"{self._folder / file_name(entry)} is damaged")

    def _header(self, entry: Entry, payload: memoryview) -> bytes:
        group, key = entry
        checksum = checksum_of([payload])
        return _HEADER.pack(_MAGIC, FORMAT_VERSION, group, self._digest, key, len(payload), checksum)
