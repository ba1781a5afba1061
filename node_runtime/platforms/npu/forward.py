"""The forward pass on an NPU. A step in which every row decodes is replayed from a graph."""

from __future__ import annotations

import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor
from torch_npu import npu

from node_runtime.models.base import ForwardContext
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.forward_batch import ForwardBatch, SlotTables
from node_runtime.models.kv_pool import KVPool
from node_runtime.platforms.base import Device
from node_runtime.platforms.npu.attention import GroupInputs, PagedAttention, StepAttention

# Few, because each graph takes streams and events, of which a card has a fixed number. No gap is wider
# than the spare block, to which the padding writes.
_GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)

# A step is described in one array. Its first two lines have an entry a token. Each cache group has two more:
# where each token's KV goes, and each row's slot or, in a window, the place of its first live table entry.
_TOKEN_PLACES, _POSITIONS = 0, 1
_KV_PLACES, _TABLE_PLACES = slice(2, None, 2), slice(3, None, 2)


class _Graph(NamedTuple):
    graph: Any
    words: Tensor
    hidden: Tensor


class NpuForwardPass:
    def __init__(
        self,
        device: Device,
        model: CausalLM,
        pool: KVPool,
        tables: SlotTables,
        max_tokens: int,
        graphs: bool,
    ) -> None:
        self._device = device
        self._model = model
        self._tables = tables
        self._attention = PagedAttention(device, model, pool)
        self._windows = np.array([[group.window] for group in pool.plan.groups])
        self._columns = device.upload(np.arange(tables.blocks.shape[2], dtype=np.int32))
        most = min(len(tables.tokens), max_tokens, self._attention.blocks, _GRAPH_ROWS[-1])
        self._graph_rows = [*(rows for rows in _GRAPH_ROWS if rows < most), most] if graphs else []
        self._graphs: list[_Graph] = []  # one for each of `_graph_rows`, once captured
        self._last_replay: Callable[[], None] = lambda: None

    def prepare(self, progress: Callable[[str], None]) -> None:
        if not self._graph_rows:
            return
        progress("capturing NPU graphs")
        memory = npu.graph_pool_handle()
        hidden = self._model.embeddings.new_empty(self._graph_rows[-1], self._model.config.hidden_size)
        # Largest first, so that the later graphs reuse its memory.
        self._graphs = [self._capture(hidden[:rows], memory) for rows in reversed(self._graph_rows)][::-1]

    def run(self, batch: ForwardBatch) -> Tensor:
        place = bisect.bisect_left(self._graph_rows, batch.size)
        kv_lengths = batch.ends - self._first_live_blocks(batch) * self._attention.block_size  # [group, row]
        if batch.decode_rows == batch.size and place < len(self._graphs):
            rows = self._graph_rows[place]
            padded = np.pad(kv_lengths, ((0, 0), (0, rows - batch.size)), constant_values=1)
            if all(len(list(self._attention.calls_for(each))) == 1 for each in padded):
                return self._replay(self._graphs[place], self._describe(batch, rows), padded)
        return self._forward(self._device.upload(self._describe(batch, batch.size)), batch.counts, kv_lengths)

    def logits(self, hidden: Tensor, tokens: np.ndarray) -> Tensor:
        return self._model.head(hidden.index_select(0, self._device.upload(tokens)))

    def _first_live_blocks(self, batch: ForwardBatch) -> np.ndarray:
        """[group, row]. The operator reads all of a table, so it gets none of the freed entries."""
        first_positions = np.maximum(batch.starts + 1 - self._windows, 0) * (self._windows > 0)
        return first_positions // self._attention.block_size

    def _padding(self, tokens: int, first: int = 0) -> np.ndarray:
        """From `first` on, each row writes to the spare block, and reads one position of slot 0."""
        words = np.zeros((2 + 2 * len(self._windows), tokens), np.int32)
        spare = (self._attention.blocks - 1) * self._attention.block_size
        words[_KV_PLACES, first:] = spare + np.arange(tokens - first)
        return words

    def _describe(self, batch: ForwardBatch, tokens: int) -> np.ndarray:
        words, block_size = self._padding(tokens, batch.size), self._attention.block_size
        indices, offsets = np.divmod(batch.positions, block_size)
        own = words[:, : batch.size]
        own[_TOKEN_PLACES] = batch.token_slots * self._tables.tokens.shape[1] + batch.positions
        own[_POSITIONS] = batch.positions
        own[_KV_PLACES] = self._tables.host_blocks[:, batch.token_slots, indices] * block_size + offsets
        entries = batch.slots * len(self._columns) + self._first_live_blocks(batch)
        own[_TABLE_PLACES, : len(batch.slots)] = np.where(self._windows > 0, entries, batch.slots)
        return words

    def _forward(self, words: Tensor, counts: np.ndarray, kv_lengths: np.ndarray) -> Tensor:
        token_ids = self._tables.tokens.view(-1).index_select(0, words[_TOKEN_PLACES])
        positions = words[_POSITIONS]
        groups = [
            GroupInputs(
                words[2 + 2 * group], self._block_table(group, words[3 + 2 * group, : len(counts)]), lengths
            )
            for group, lengths in enumerate(kv_lengths)
        ]
        attention = StepAttention(self._attention, positions, counts, groups)
        return self._model.forward(token_ids, ForwardContext(attention, positions))

    def _block_table(self, group: int, places: Tensor) -> Tensor:
        table = self._tables.blocks[group]
        if not self._windows[group, 0]:
            return table.index_select(0, places)
        # What follows a row's last block is never read.
        entries = (places[:, None] + self._columns).clamp(0, table.numel() - 1)
        return table.view(-1).index_select(0, entries.view(-1)).view(entries.shape)

    def _capture(self, hidden: Tensor, memory: object) -> _Graph:
        rows, attention = len(hidden), self._attention
        # Before serving, any place may be written, and a whole graph of padding outgrows the spare block.
        padding = self._padding(rows)
        padding[_KV_PLACES] = np.arange(rows)
        captured = _Graph(npu.NPUGraph(), self._device.upload(padding), hidden)
        ones = np.ones((len(self._windows), rows), np.int64)
        self._forward(captured.words, ones[0], ones)  # loads the kernels, which a capture cannot
        # The workspace is sized now, so the rows are as long as they can all be.
        longest = min(self._tables.blocks.shape[2], attention.blocks // rows) * attention.block_size
        # With auto_dispatch_capture, torch_npu keeps each attention call so that `update` can reissue it.
        with npu.graph(
            captured.graph,
            pool=memory,
            stream=npu.current_stream(),
            auto_dispatch_capture=True,
            capture_error_mode="thread_local",
        ):
            hidden.copy_(self._forward(captured.words, ones[0], ones * longest))
        self._replay(captured, padding, ones)
        return captured

    def _replay(self, captured: _Graph, words: np.ndarray, kv_lengths: np.ndarray) -> Tensor:
        self._device.upload(words, into=captured.words)
        # A graph keeps the lists of lengths that it was captured with. They are replaced on a stream of
        # torch_npu's own, which would not wait for a replay that still reads the old ones.
        self._last_replay()
        updates = [{"actual_seq_lengths_kv": each} for each in kv_lengths.tolist()]
        if len(updates) > 1:  # one update serves all layers, or else each has its own
            updates = [updates[group] for group in self._attention.groups]
        captured.graph.update(cpu_update_input=updates)
        captured.graph.replay()
        self._last_replay = self._device.fence()
        return captured.hidden
