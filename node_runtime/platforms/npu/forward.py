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
from node_runtime.models.forward_batch import ForwardBatch, SlotTables, StepSize
from node_runtime.models.torch_latent_attention import TorchIndexer, TorchLatentAttention
from node_runtime.platforms.base import Device
from node_runtime.platforms.npu.attention import NpuAttention
from node_runtime.platforms.npu.latent_attention import NpuIndexer, NpuLatentAttention
from node_runtime.platforms.npu.paging import MASK_SIDE, GroupInputs, PagedStep, StepInputs, rows_per_call
from node_runtime.platforms.npu.pool import AscendPool, NpuStepCache

# Few, because each graph takes streams and events, of which a card has a fixed number. No gap is wider
# than the spare block, to which the padding writes.
_GRAPH_ROWS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)

# A step is described in one array. Its first two lines have an entry a token, and the next four one a row.
_LINES = 6
_TOKEN_PLACES, _POSITIONS, _STARTS, _ENDS, _QUERY_ENDS, _STATE_SLOTS = range(_LINES)
# Each group of pages has two more: where each token's KV goes, and each row's slot or, in a window, the
# place of its first live table entry.
_KV_PLACES, _TABLE_PLACES = slice(_LINES, None, 2), slice(_LINES + 1, None, 2)


class _Graph(NamedTuple):
    graph: Any
    words: Tensor
    hidden: Tensor
    groups_attended: list[int]


class NpuForwardPass:
    def __init__(
        self,
        device: Device,
        model: CausalLM,
        pool: AscendPool,
        tables: SlotTables,
        max_tokens: int,
        graphs: bool,
    ) -> None:
        self._device = device
        self._model = model
        self._pool = pool
        self._tables = tables
        self._mask = device.upload(np.triu(np.ones((MASK_SIDE, MASK_SIDE), np.int8), 1))
        self._rope_amplitudes: dict[int, float] = {}
        windows = [group.window for group in pool.plan.groups if not group.state_blocks]
        self._windows = np.array(windows, np.int64)[:, None]
        self._columns = device.upload(np.arange(tables.blocks.shape[2], dtype=np.int32))
        most = min(len(tables.tokens), max_tokens, pool.blocks, _GRAPH_ROWS[-1])
        if model.shard.layout.data > 1:  # an idle replica's whole step is padding
            most = min(most, pool.block_size)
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
        kv_lengths = self._kv_lengths(batch, len(batch.slots))
        size = batch.largest_step or StepSize(batch.size, len(batch.slots) - batch.decode_rows)
        if captured := self._graph_for(size):
            rows = len(captured.hidden)
            if self._takes_one_call(padded := self._kv_lengths(batch, rows)):
                return self._replay(captured, self._describe(batch, rows), padded)
        return self._forward(self._device.upload(self._describe(batch, batch.size)), batch, kv_lengths)[0]

    def avoids_graph(self, batch: ForwardBatch) -> bool:
        """Replicas that step together decide this before they know which graph they will share."""
        rows = max(len(batch.slots), *self._graph_rows[-1:], 0)
        return not self._takes_one_call(self._kv_lengths(batch, rows))

    def replay_idle(self, largest: StepSize) -> bool:
        """Replays the graph that the other replicas do, on padding. False if they replay none."""
        if captured := self._graph_for(largest):
            rows = len(captured.hidden)
            self._replay(captured, self._padding(rows), np.ones((len(self._windows), rows), np.int64))
        return captured is not None

    def logits(self, hidden: Tensor, tokens: np.ndarray) -> Tensor:
        return self._model.head(hidden.index_select(0, self._device.upload(tokens)))

    def advance_states(self, batch: ForwardBatch, accepted: Tensor) -> None:
        if self._cache:
            self._cache.advance_states(accepted)

    def _graph_for(self, size: StepSize) -> _Graph | None:
        place = bisect.bisect_left(self._graph_rows, size.tokens)
        fits = place < len(self._graphs) and not (size.prefill_rows or size.avoids_graph)
        return self._graphs[place] if fits else None

    def _kv_lengths(self, batch: ForwardBatch, rows: int) -> np.ndarray:
        """[group, row], padded to so many rows."""
        lengths = batch.ends - self._first_live_blocks(batch) * self._pool.block_size
        return np.pad(lengths, ((0, 0), (0, rows - len(batch.slots))), constant_values=1)

    def _takes_one_call(self, kv_lengths: np.ndarray) -> bool:
        return all(len(list(rows_per_call(each, self._pool))) == 1 for each in kv_lengths)

    def _first_live_blocks(self, batch: ForwardBatch) -> np.ndarray:
        """[group, row]. The operator reads all of a table, so it gets none of the freed entries."""
        first_positions = np.maximum(batch.starts + 1 - self._windows, 0) * (self._windows > 0)
        return first_positions // self._pool.block_size

    def _padding(self, tokens: int, first: int = 0) -> np.ndarray:
        """From `first` on, each row writes to the spare block, and reads one position of slot 0."""
        words = np.zeros((_LINES + 2 * len(self._windows), tokens), np.int32)
        words[_ENDS], words[_QUERY_ENDS], words[_STATE_SLOTS] = 1, np.arange(tokens) + 1, -1
        spare = (self._pool.blocks - 1) * self._pool.block_size
        words[_KV_PLACES, first:] = spare + np.arange(tokens - first)
        return words

    def _describe(self, batch: ForwardBatch, tokens: int) -> np.ndarray:
        words, block_size = self._padding(tokens, batch.size), self._pool.block_size
        by_token, by_row = words[:, : batch.size], words[:, : len(batch.slots)]
        by_token[_TOKEN_PLACES] = batch.token_slots * self._tables.tokens.shape[1] + batch.positions
        by_token[_POSITIONS] = batch.positions
        by_row[_STARTS:_LINES] = batch.starts, batch.ends, batch.counts.cumsum(), batch.slots
        if paged := len(self._windows):
            indices, offsets = np.divmod(batch.positions, block_size)
            blocks = self._tables.host_blocks[:paged, batch.token_slots, indices]
            by_token[_KV_PLACES] = blocks * block_size + offsets
            entries = batch.slots * len(self._columns) + self._first_live_blocks(batch)
            by_row[_TABLE_PLACES] = np.where(self._windows > 0, entries, batch.slots)
        return words

    def _forward(
        self, words: Tensor, batch: ForwardBatch, kv_lengths: np.ndarray
    ) -> tuple[Tensor, list[int]]:
        """Returns the hidden states and PagedStep.groups_attended."""
        token_ids = self._tables.tokens.view(-1).index_select(0, words[_TOKEN_PLACES])
        positions, by_row = words[_POSITIONS], words[:, : len(batch.slots)]
        groups = [
            GroupInputs(
                words[_KV_PLACES][group], self._block_table(group, by_row[_TABLE_PLACES][group]), lengths
            )
            for group, lengths in enumerate(kv_lengths)
        ]
        inputs = StepInputs(batch, positions, by_row[_QUERY_ENDS], by_row[_ENDS], groups)
        step = PagedStep(self._pool, inputs, self._mask, self._rope_amplitudes)
        self._cache = self._states(by_row, batch) if self._pool.has_states else None
        context = ForwardContext(
            NpuAttention(self._model, step),
            positions,
            cache=self._cache,
            backends={TorchLatentAttention: NpuLatentAttention(step), TorchIndexer: NpuIndexer(step)},
        )
        return self._model.forward(token_ids, context), step.groups_attended

    def _block_table(self, group: int, places: Tensor) -> Tensor:
        table = self._tables.blocks[group]
        if not self._windows[group, 0]:
            return table.index_select(0, places)
        # What follows a row's last block is never read.
        entries = (places[:, None] + self._columns).clamp(0, table.numel() - 1)
        return table.view(-1).index_select(0, entries.view(-1)).view(entries.shape)

    def _states(self, by_row: Tensor, batch: ForwardBatch) -> NpuStepCache:
        pool, slots = self._pool, by_row[_STATE_SLOTS]
        table = self._tables.blocks[-1].index_select(0, slots.clamp(min=0))
        table = table[:, : pool.plan.groups[-1].state_blocks].masked_fill(slots[:, None] < 0, pool.blocks - 1)
        return NpuStepCache(pool, self._tables, batch, self._device.upload, table, by_row[_STARTS] == 0)

    def _capture(self, hidden: Tensor, memory: object) -> _Graph:
        rows, pool, graph = len(hidden), self._pool, npu.NPUGraph()
        # Before serving, any place may be written, and a whole graph of padding outgrows the spare block.
        padding = self._padding(rows)
        padding[_KV_PLACES] = np.arange(rows)
        words, batch = self._device.upload(padding), ForwardBatch([0] * rows, [0] * rows, [1] * rows)
        ones = np.ones((len(self._windows), rows), np.int64)
        _, groups_attended = self._forward(words, batch, ones)  # loads the kernels, which a capture cannot
        # The workspace is sized now, so the rows are as long as they can all be.
        longest = min(self._tables.blocks.shape[2], pool.blocks // rows) * pool.block_size
        # With auto_dispatch_capture, torch_npu keeps each attention call so that `update` can reissue it.
        with npu.graph(
            graph,
            pool=memory,
            stream=npu.current_stream(),
            auto_dispatch_capture=True,
            capture_error_mode="thread_local",
        ):
            hidden.copy_(self._forward(words, batch, ones * longest)[0])
        captured = _Graph(graph, words, hidden, groups_attended)
        self._replay(captured, padding, ones)
        return captured

    def _replay(self, captured: _Graph, words: np.ndarray, kv_lengths: np.ndarray) -> Tensor:
        self._device.upload(words, into=captured.words)
        # A graph keeps the lists of lengths that it was captured with. They are replaced on a stream of
        # torch_npu's own, which would not wait for a replay that still reads the old ones.
        self._last_replay()
        updates = [{"actual_seq_kvlen": each} for each in kv_lengths.tolist()]
        captured.graph.update(cpu_update_input=[updates[group] for group in captured.groups_attended])
        captured.graph.replay()
        self._last_replay = self._device.fence()
        return captured.hidden
