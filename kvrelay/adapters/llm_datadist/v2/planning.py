"""Turns a selection of two caches into spans, or refuses it. Nothing here touches memory."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kvrelay.adapters.llm_datadist.arguments import invalid
from kvrelay.adapters.llm_datadist.data_type import DataType
from kvrelay.adapters.llm_datadist.memory import Storage
from kvrelay_proto.v1.datadist_pb2 import CacheOffer, CacheSelection
from node_runtime.kv_transfer.transports import Spans


@dataclass(frozen=True)
class CacheView:
    """The source or the target of a transfer. `shape` starts at the batch dimension."""

    num_tensors: int
    shape: list[int]
    data_type: DataType
    is_blocks: bool
    tokens_are_outermost: bool
    row: int

    @classmethod
    def local(cls, storage: Storage, row: int = 0) -> CacheView:
        desc = storage.desc
        outermost = desc.seq_len_dim_index in (-1, desc.batch_dim + 1)
        shape = desc.shape[desc.batch_dim :]
        return cls(desc.num_tensors, shape, desc.data_type, storage.is_blocks, outermost, row)

    @classmethod
    def offered(cls, offer: CacheOffer) -> CacheView:
        if offer.data_type not in DataType.__members__ or not offer.shape:
            raise invalid(f"the peer's cache is {offer.shape} {offer.data_type}, which is not supported")
        data_type = DataType[offer.data_type]
        outermost = offer.tokens_are_outermost
        return cls(offer.num_tensors, list(offer.shape), data_type, offer.is_blocks, outermost, offer.row)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.data_type.torch_dtype.itemsize

    def tensors(self, side: str, chosen: Sequence[int]) -> list[int]:
        if chosen and max(chosen) >= self.num_tensors:
            raise invalid(f"the layers need {max(chosen) + 1} tensors, but the {side} has {self.num_tensors}")
        return list(chosen or range(self.num_tensors))

    def row_offsets(self, side: str, blocks: Sequence[int]) -> np.ndarray:
        """Where the chosen blocks, or else the one batch entry, start within a tensor."""
        if self.is_blocks and not blocks:
            raise invalid(f"the {side} is a blocks cache, so name its blocks")
        if blocks and not self.is_blocks:
            raise invalid(f"the {side} is not a blocks cache, so it has no blocks to name")
        if self.is_blocks and self.row:
            raise invalid(f"the {side} is a blocks cache, so its batch index must be 0, not {self.row}")
        rows = list(blocks) or [self.row]
        if max(rows) >= self.shape[0]:
            what = "block" if blocks else "batch index"
            raise invalid(f"{side} {what} {max(rows)} is out of range: there are {self.shape[0]}")
        return np.array(rows, dtype=np.int64) * self.row_bytes

    def region_offsets(self, tensors: list[int], offsets: np.ndarray) -> np.ndarray:
        """Repeats offsets within a tensor for each of `tensors`."""
        starts = np.array(tensors, dtype=np.int64) * (self.shape[0] * self.row_bytes)
        return (starts[:, None] + offsets).ravel()


def plan(source: CacheView, target: CacheView, selection: CacheSelection) -> Spans:
    _check_alike(source, target)
    source_tensors = source.tensors("source", selection.source_tensors)
    target_tensors = target.tensors("target", selection.target_tensors)
    if len(source_tensors) != len(target_tensors):
        raise invalid(
            f"{len(source_tensors)} source tensors cannot fill {len(target_tensors)} target tensors. "
            "Give layer ranges of one length"
        )
    sources = source.row_offsets("source", selection.source_blocks)
    targets = target.row_offsets("target", selection.target_blocks)
    if len(set(selection.target_blocks)) < len(selection.target_blocks):
        raise invalid("a target block is named twice")
    if selection.target_block_bytes not in (0, target.row_bytes):
        raise invalid(
            f"dst_block_memory_size is {selection.target_block_bytes}, "
            f"but the target's blocks have {target.row_bytes} bytes"
        )

    if source.is_blocks:
        if len(sources) != len(targets):
            raise invalid(f"{len(sources)} source blocks cannot fill {len(targets)} target blocks")
        lengths = np.full(len(targets), target.row_bytes)
    elif target.is_blocks:
        skipped = np.arange(len(targets)) * target.row_bytes
        if skipped[-1] >= source.row_bytes:
            filled = -(-source.row_bytes // target.row_bytes)
            raise invalid(f"the source's batch entry fills {filled} blocks, but {len(targets)} are named")
        sources, lengths = sources + skipped, np.minimum(source.row_bytes - skipped, target.row_bytes)
    else:
        lengths = np.array([_bytes_of_row(source, target, selection)])
        sources, targets = sources + selection.offset, targets + selection.offset
    return Spans(
        source.region_offsets(source_tensors, sources),
        target.region_offsets(target_tensors, targets),
        np.tile(lengths, len(source_tensors)),
    )


def _check_alike(source: CacheView, target: CacheView) -> None:
    if source.data_type is not target.data_type:
        raise invalid(f"the source is {source.data_type.name}, but the target is {target.data_type.name}")
    if source.is_blocks and not target.is_blocks:
        raise invalid("blocks cannot be moved into a contiguous cache. Use a blocks cache as the target")
    # Bytes keep their meaning in a longer or shorter row only if its tokens are outermost.
    length_may_differ = not source.is_blocks and source.tokens_are_outermost and target.tokens_are_outermost
    fixed = 2 if length_may_differ else 1
    if len(source.shape) != len(target.shape) or source.shape[fixed:] != target.shape[fixed:]:
        raise invalid(
            f"the source's shape {source.shape} does not fit the target's {target.shape}: "
            f"they must match from dimension {fixed} on"
        )


def _bytes_of_row(source: CacheView, target: CacheView, selection: CacheSelection) -> int:
    nbytes = selection.nbytes or source.row_bytes - selection.offset
    if nbytes <= 0 or selection.offset + nbytes > min(source.row_bytes, target.row_bytes):
        raise invalid(
            f"{nbytes} bytes from offset {selection.offset} do not fit: a batch entry has {source.row_bytes} "
            f"bytes in the source and {target.row_bytes} in the target. Pass a size that fits both"
        )
    itemsize = source.data_type.torch_dtype.itemsize
    if nbytes % itemsize or selection.offset % itemsize:
        raise invalid(f"size and offset are in bytes, so each must be a multiple of {itemsize}")
    return nbytes
