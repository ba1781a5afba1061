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
from node_runtime.platforms.base import Device
from node_runtime.platforms.npu.attention import PagedAttention, StepAttention

# Few, because each graph takes streams and events, of which a card has a fixed number. No gap is wider
# than the spare block, to which the padding writes.
_GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)

# A step is described in one array, with a line for each of these. The last has an entry a row, and the
# others one a token.
_TOKEN_PLACES, _POSITIONS, _KV_PLACES, _SLOTS = _LINES = range(4)


class _Graph(NamedTuple):
    graph: Any
    words: Tensor
    hidden: Tensor


class NpuForwardPass:
    def __init__(
        self,
        device: Device,
        model: CausalLM,
        pool: Tensor,
        tables: SlotTables,
        max_tokens: int,
        graphs: bool,
    ) -> None:
        self._device = device
        self._model = model
        self._tables = tables
        self._attention = PagedAttention(device, model, pool)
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
        if batch.decode_rows == batch.size and place < len(self._graphs):
            rows = self._graph_rows[place]
            kv_lengths = np.pad(batch.ends, (0, rows - batch.size), constant_values=1)
            if len(list(self._attention.calls_for(kv_lengths))) == 1:
                return self._replay(self._graphs[place], self._describe(batch, rows), kv_lengths)
        return self._forward(self._device.upload(self._describe(batch, batch.size)), batch.counts, batch.ends)

    def logits(self, hidden: Tensor, tokens: np.ndarray) -> Tensor:
        return self._model.head(hidden.index_select(0, self._device.upload(tokens)))

    def _padding(self, tokens: int, first: int = 0) -> np.ndarray:
        """From `first` on, each row writes to the spare block, and reads one position of slot 0."""
        words = np.zeros((len(_LINES), tokens), np.int32)
        spare = (self._attention.blocks - 1) * self._attention.block_size
        words[_KV_PLACES, first:] = spare + np.arange(tokens - first)
        return words

    def _describe(self, batch: ForwardBatch, tokens: int) -> np.ndarray:
        words, block_size = self._padding(tokens, batch.size), self._attention.block_size
        indices, offsets = np.divmod(batch.positions, block_size)
        own = words[:, : batch.size]
        own[_TOKEN_PLACES] = batch.token_slots * self._tables.tokens.shape[1] + batch.positions
        own[_POSITIONS] = batch.positions
        own[_KV_PLACES] = self._tables.host_blocks[0, batch.token_slots, indices] * block_size + offsets
        own[_SLOTS, : len(batch.slots)] = batch.slots
        return words

    def _forward(self, words: Tensor, counts: np.ndarray, kv_lengths: np.ndarray) -> Tensor:
        token_ids = self._tables.tokens.view(-1).index_select(0, words[_TOKEN_PLACES])
        block_table = self._tables.blocks[0].index_select(0, words[_SLOTS, : len(counts)])
        positions = words[_POSITIONS]
        attention = StepAttention(
            self._attention, positions, words[_KV_PLACES], block_table, counts, kv_lengths
        )
        return self._model.forward(token_ids, ForwardContext(attention, positions))

    def _capture(self, hidden: Tensor, memory: object) -> _Graph:
        rows, attention = len(hidden), self._attention
        # Before serving, any place may be written, and a whole graph of padding outgrows the spare block.
        padding = self._padding(rows)
        padding[_KV_PLACES] = np.arange(rows)
        captured = _Graph(npu.NPUGraph(), self._device.upload(padding), hidden)
        ones = np.ones(rows, np.int64)
        self._forward(captured.words, ones, ones)  # loads the kernels, which a capture cannot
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
            hidden.copy_(self._forward(captured.words, ones, ones * longest))
        self._replay(captured, padding, ones)
        return captured

    def _replay(self, captured: _Graph, words: np.ndarray, kv_lengths: np.ndarray) -> Tensor:
        self._device.upload(words, into=captured.words)
        # A graph keeps the lists of lengths that it was captured with. They are replaced on a stream of
        # torch_npu's own, which would not wait for a replay that still reads the old ones.
        self._last_replay()
        captured.graph.update(cpu_update_input=[{"actual_seq_lengths_kv": kv_lengths.tolist()}])
        captured.graph.replay()
        self._last_replay = self._device.fence()
        return captured.hidden
