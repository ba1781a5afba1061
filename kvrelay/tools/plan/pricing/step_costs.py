"""Adds up a rank's kernels and collectives into the cost model that a node would fit to its steps."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from kvrelay.tools.model_operations import Attention, Expert, Gemm, LayerOperations, ModelOperations
from kvrelay.tools.plan.pricing.rates import Rates
from kvrelay_common.cost_model.model import CostModel, ReadLimit
from kvrelay_common.parallel import ParallelLayout
from node_runtime.platforms.cuda.shapes import MOST_GRAPHED_TOKENS, padded_sizes

_CURVE_TOKENS = (1, 2, 4, 8, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024, 1280, 2048, 4096, 8192)
_ACTIVATION_BYTES = 2
# To prepare a step's inputs and to sample.
_SMALL_KERNELS_A_STEP = 20


class StagePrices:
    """Of one pipeline stage's layers, on a rank whose replicas all have equal steps."""

    def __init__(
        self, operations: ModelOperations, layers: range, layout: ParallelLayout, rates: Rates
    ) -> None:
        self._config, self._layout, self._rates = operations.model.config, layout, rates
        own: Sequence[LayerOperations] = operations.layers[layers.start : layers.stop]
        self._head = operations.head if layers.stop == self._config.layers else None
        self._gemms = Counter(each for layer in own for each in layer.gemms)
        self._attentions = [each for layer in own for each in layer.attentions]
        self._recurrences = [each for layer in own for each in layer.recurrences]
        self._experts = Counter(self._as_held(layer.expert) for layer in own if layer.expert)
        self._all_reduces = sum(layer.all_reduces for layer in own)
        self._stage_hosts = max(1, layout.hosts // layout.pipeline)
        self._own_experts = 0
        if moe := self._config.moe:
            self._own_experts = -(-moe.num_experts // (layout.expert_ranks if layout.expert_parallel else 1))
        self.weight_bytes = sum(count * gemm.weight_bytes for gemm, count in self._gemms.items())
        self.weight_bytes += self._own_experts * sum(
            n * each.weight_bytes for each, n in self._experts.items()
        )
        has_embeddings = not layers.start and not (self._head and self._config.tied_embeddings)
        self.weight_bytes += has_embeddings * operations.embedding_bytes
        self.weight_bytes += self._head.weight_bytes if self._head else 0

    def cost_model(self, read_limits: tuple[ReadLimit, ...]) -> CostModel:
        added = self._rates.added_seconds
        return CostModel(
            _CURVE_TOKENS,
            tuple(map(self.seconds, _CURVE_TOKENS)),
            self._head_row_seconds()
            + sum(added("recurrent", 2 * each.state_bytes) for each in self._recurrences),
            sum(
                added(_kernel(each, "decode"), each.token_bytes, each.decode_flops)
                for each in self._attentions
            ),
            sum(added(_kernel(each, "prefill"), 0, each.prefill_flops) for each in self._attentions),
            tuple(padded_sizes(_CURVE_TOKENS[-1])),
            read_limits=read_limits,
        )

    def shared_seconds(self) -> tuple[float, ...]:
        is_shared = self._layout.data > 1 and self._experts
        return tuple(map(self._experts_seconds, _CURVE_TOKENS)) if is_shared else ()

    def seconds(self, tokens: int) -> float:
        """Of a step of one row that reads no cache."""
        kernel = self._rates.kernel_seconds
        seconds = sum(count * self._gemm_seconds(gemm, tokens) for gemm, count in self._gemms.items())
        seconds += self._gemm_seconds(self._head, 1) if self._head else 0
        seconds += _SMALL_KERNELS_A_STEP * kernel("elementwise", 0)
        seconds += sum(kernel(_kernel(each, "decode"), 0) for each in self._attentions)
        seconds += sum(kernel("recurrent", 0, tokens * each.token_flops) for each in self._recurrences)
        return seconds + self._experts_seconds(tokens) + self._collectives_seconds(tokens)

    def _gemm_seconds(self, gemm: Gemm, tokens: int) -> float:
        """With the norm, rope or activation that then reads and writes its output."""
        kernel, row_bytes = self._rates.kernel_seconds, tokens * _ACTIVATION_BYTES
        moved = gemm.weight_bytes + row_bytes * (gemm.inputs + gemm.outputs)
        product = kernel(f"linear/{gemm.format}", moved, 2 * tokens * gemm.inputs * gemm.outputs)
        return product + kernel("elementwise", 2 * row_bytes * gemm.outputs)

    def _head_row_seconds(self) -> float:
        """A row's logits are computed, gathered from the ranks and sampled."""
        if not self._head:
            return 0.0
        many, logit_bytes = 256, self._config.vocab_size * _ACTIVATION_BYTES
        seconds = self._gemm_seconds(self._head, many) - self._gemm_seconds(self._head, 1)
        return (seconds + self._all_reduce_seconds(many * logit_bytes)) / many

    def _as_held(self, expert: Expert) -> Expert:
        """From a tensor-parallel rank's part of an expert to this layout's."""
        layout = self._layout
        scale = layout.tensor if layout.expert_parallel else 1 / layout.data
        return expert._replace(
            weight_bytes=round(scale * expert.weight_bytes), token_flops=round(scale * expert.token_flops)
        )

    def _experts_seconds(self, tokens: int) -> float:
        """On the busiest rank, if tokens choose their experts at random. A trained router is less even."""
        if not (moe := self._config.moe):
            return 0.0
        tokens, own, ranks = (
            tokens * self._layout.data,
            self._own_experts,
            moe.num_experts / self._own_experts,
        )
        read = _largest_binomial(own, 1 - (1 - moe.top_k / moe.num_experts) ** tokens, ranks)
        rows = _largest_binomial(tokens * moe.top_k, 1 / ranks, ranks)
        return sum(
            count
            * self._rates.kernel_seconds(
                f"experts/{each.format}",
                read * each.weight_bytes + 2 * tokens * each.width * _ACTIVATION_BYTES,
                rows * each.token_flops,
            )
            for each, count in self._experts.items()
        )

    def _collectives_seconds(self, tokens: int) -> float:
        layout, moe, rates = self._layout, self._config.moe, self._rates
        states = tokens * self._config.hidden_size * _ACTIVATION_BYTES
        seconds = self._all_reduces * self._all_reduce_seconds(states)
        if layout.pipeline > 1:
            seconds += rates.collective_seconds("alltoall", 2 * states, 2, min(2, layout.hosts))
        if not moe or layout.data == 1:
            return seconds
        among, everything = (layout.data, self._stage_hosts), layout.data * states
        if tokens > MOST_GRAPHED_TOKENS and layout.expert_parallel:
            wanted = 1 - (1 - 1 / layout.expert_ranks) ** moe.top_k
            exchange = 2 * rates.collective_seconds("alltoall", wanted * everything, *among)
        else:
            exchange = sum(
                rates.collective_seconds(name, everything, *among)
                for name in ("all_gather", "reduce_scatter")
            )
        return seconds + self._experts.total() * exchange

    def _all_reduce_seconds(self, size: float) -> float:
        hosts = self._stage_hosts if self._layout.data == 1 else 1
        return self._rates.collective_seconds("all_reduce", size, self._layout.tensor, hosts)


def _kernel(attention: Attention, phase: str) -> str:
    return f"{'latent' if attention.is_latent else 'attention'}/{phase}"


def _largest_binomial(trials: int, chance: float, samples: float) -> float:
    """About the mean of the largest of so many binomial samples."""
    spread = 0.8 * math.sqrt(2 * math.log(samples) * trials * chance * (1 - chance))
    return min(trials, trials * chance + spread)
