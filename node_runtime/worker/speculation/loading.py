"""Decides how a node speculates, and loads the drafter's weights beside the model's."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import torch

from kvrelay_common.model_files import read_config
from kvrelay_common.model_overrides import drafter_folder
from kvrelay_common.settings.speculation import LOOKUPS, MOST_DRAFTS, SpeculativeConfig
from kvrelay_proto.errors import StartupError
from node_runtime.distributed.group import RankGroup
from node_runtime.kv_cache.spec import CacheLayer
from node_runtime.models.base import AttentionLayer
from node_runtime.models.causal_lm import CausalLM
from node_runtime.models.checkpoint import open_checkpoint
from node_runtime.models.config import ModelConfig
from node_runtime.models.device_support import check_device
from node_runtime.models.drafters.mtp import mtp_names
from node_runtime.models.drafters.registry import build_drafter, check_method
from node_runtime.models.feature_tap import FeatureTap
from node_runtime.models.hybrid_config import recurrent_config
from node_runtime.models.latent_config import LatentLayer
from node_runtime.models.layers.base import Layer
from node_runtime.models.layers.linear import ColumnParallelLinear, RowParallelLinear
from node_runtime.models.layers.moe import FusedMoE
from node_runtime.models.layers.vocabulary import ParallelLMHead
from node_runtime.models.loader import WeightLoader
from node_runtime.models.quantization.schemes import QuantConfig
from node_runtime.models.registry import FusedArchitecture, check_quantization, is_fused, resolve_architecture
from node_runtime.models.shard import Shard
from node_runtime.models.weight_digests import fingerprint
from node_runtime.platforms.base import Device
from node_runtime.scheduler.draft_lengths import MOST_VERIFIED
from node_runtime.scheduler.output import Speculation
from node_runtime.settings import EngineSettings
from node_runtime.worker.limits import check_weights_fit
from node_runtime.worker.model_loader import LoadedModel, load_fused, open_weights
from node_runtime.worker.speculation.proposers import (
    Binding,
    BlockProposer,
    DraftModelProposer,
    Proposer,
    TokenProposer,
)

logger = logging.getLogger(__name__)

_DRAFT_MODEL_DRAFTS = 5
# Models that share a tokenizer pad their vocabularies by fewer tokens than this.
_MOST_PADDING = 1024
# However small its weights, a pass takes about this share of the model's step to launch.
_LEAST_PASS_SHARE = 0.03


class Choice(NamedTuple):
    config: SpeculativeConfig
    method: str
    folder: Path  # with the drafter, if the method has one


class _Loaded(NamedTuple):
    bind: Callable[[Binding], Proposer]
    cache_layers: list[CacheLayer]
    fingerprint: str
    weight_bytes: int
    weights_read: float  # by one pass
    default_drafts: int
    block_drafts: int = 0


def choose_method(folder: Path, settings: EngineSettings, progress: Callable[[str], None]) -> Choice | None:
    """Raises StartupError for a drafter that this node cannot run. It comes before any weights are loaded."""
    config = SpeculativeConfig.read(settings.speculative_config)
    method, is_dummy = config.method, settings.load_format == "dummy"
    # Random weights repeat themselves, which would flatter benchmarks.
    if method == "none" or (config.is_default and (is_dummy or _verifies_outside_graphs(folder, settings))):
        return None
    if config.is_default:
        method = "ngram" if _obstacle(folder, settings) or _mtp_obstacle(folder, settings) else "mtp"
    if method in LOOKUPS:
        return Choice(config, method, folder)
    if obstacle := _obstacle(folder, settings):
        raise StartupError(f"--speculative-config cannot use a drafter {obstacle}. Use the method ngram.")
    if config.drafter:
        progress("fetching the drafter")
        target_folder = folder
        folder = drafter_folder(config, settings.load_format, settings.download_dir)
        method = check_method(method, folder)
        _check_fit(method, folder, target_folder, settings)
    elif obstacle := _mtp_obstacle(folder, settings):
        raise StartupError(f"--speculative-config asks for mtp, but {obstacle}. Use another method.")
    return Choice(config, method, folder)


def _verifies_outside_graphs(folder: Path, settings: EngineSettings) -> bool:
    """Replicas that share experts replay the same graphs, and none of those can hold back a state."""
    if settings.device.startswith("cuda") and settings.data_parallel_size > 1:
        config = resolve_architecture(folder, settings).config
        return bool(config.moe and recurrent_config(config))
    return settings.device.startswith("npu")


def _check_fit(method: str, folder: Path, target_folder: Path, settings: EngineSettings) -> None:
    """By the configurations, so that a wrong drafter is refused before the model takes minutes to load."""
    architecture = _fused(target_folder)
    target = architecture.family(architecture.config, Shard.in_layout(architecture.config, settings.layout))
    try:
        if method == "draft_model":
            Shard.of(_draft_architecture(folder, target, settings).config, 0, target.shard.tp_size)
        else:
            build_drafter(method, folder, target)
    except StartupError as error:
        raise _refusal(error) from None


def _refusal(cause: StartupError) -> StartupError:
    return StartupError(f"the drafter in --speculative-config cannot be used: {cause}")


def _fused(folder: Path) -> FusedArchitecture:
    architecture = resolve_architecture(folder)
    assert isinstance(architecture, FusedArchitecture)
    return architecture


def expects_mtp_head(architecture: FusedArchitecture, settings: EngineSettings) -> bool:
    """Whether a node would load an MTP head, if the checkpoint has the one that it declares."""
    config = SpeculativeConfig.read(settings.speculative_config)
    is_wanted = config.method == "mtp" or (config.is_default and settings.load_format != "dummy")
    obstacle = _obstacle(architecture.folder, settings) or _family_mtp_obstacle(architecture, settings)
    return is_wanted and architecture.config.mtp_layers > 0 and not obstacle


def _mtp_obstacle(folder: Path, settings: EngineSettings) -> str | None:
    architecture = _fused(folder)
    if obstacle := _family_mtp_obstacle(architecture, settings):
        return obstacle
    names = mtp_names(architecture.family, architecture.config)
    weights = open_weights(architecture, settings.load_format, torch.device("cpu"))
    return None if names and f"{names.projection}.weight" in weights else "the checkpoint has no MTP head"


def _family_mtp_obstacle(architecture: FusedArchitecture, settings: EngineSettings) -> str | None:
    if not mtp_names(architecture.family, architecture.config):
        return "this family of models has no MTP head that kvrelay runs"
    if architecture.config.moe and settings.data_parallel_size > 1:
        return "with --data-parallel-size its experts would make the replicas draft together"
    return None


def _obstacle(folder: Path, settings: EngineSettings) -> str | None:
    if settings.pipeline_parallel_size > 1:
        return "with --pipeline-parallel-size"
    if settings.device.startswith("npu"):
        return "on an NPU"
    return None if is_fused(folder) else "for a model that runs on the generic path"


class SpeculationLoader:
    """`settings` has the runner's own limits."""

    def __init__(
        self,
        settings: EngineSettings,
        device: Device,
        ranks: RankGroup | None,
        positions: int,
        progress: Callable[[str], None],
    ) -> None:
        self._settings = settings
        self._device = device
        self._ranks = ranks
        self._positions = positions
        self._progress = progress
        self._step_tokens = settings.max_num_batched_tokens or 0

    def load(
        self, choice: Choice, loaded: LoadedModel
    ) -> tuple[Speculation, Callable[[Binding], Proposer] | None]:
        """A drafter's caches, size and identity are added to `loaded`."""
        config, most_verified = choice.config, min(MOST_VERIFIED, self._step_tokens)
        most = min(config.num_speculative_tokens or MOST_DRAFTS, MOST_DRAFTS)
        options = config.adaptive, config.prompt_lookup_min
        speculation = Speculation(
            choice.method,
            most,
            most_verified,
            self._step_tokens,
            *options,
            overlaps=self._device.applies_offsets,
            is_in_lockstep=bool(self._ranks and self._ranks.exchanges_tokens),
        )
        if not speculation.has_drafter:
            return speculation, None
        target = loaded.model
        assert isinstance(target, CausalLM)
        try:
            if choice.method == "draft_model":
                drafter = self._draft_model(choice.folder, target, loaded.compute_dtype)
            else:
                drafter = self._drafter(choice, target)
        except StartupError as error:
            if not config.is_default:
                raise _refusal(error) from None
            logger.warning("ngram drafts in place of the MTP head, which cannot be used: %s", error)
            return dataclasses.replace(speculation, method="ngram"), None
        _place_caches(drafter.cache_layers, loaded)
        share = drafter.weights_read / _weights_read_by(target)
        loaded.weight_bytes += drafter.weight_bytes
        loaded.fingerprint = fingerprint({"model": loaded.fingerprint}, {choice.method: drafter.fingerprint})
        most = min(
            config.num_speculative_tokens or drafter.default_drafts, drafter.block_drafts or most, most
        )
        speculation = dataclasses.replace(
            speculation,
            most_drafts=most,
            pass_share=max(share, _LEAST_PASS_SHARE),
            drafts_a_pass=drafter.block_drafts or 1,
        )
        return speculation, drafter.bind

    def _draft_model(self, folder: Path, target: CausalLM, dtype: str) -> _Loaded:
        settings = self._settings.replace(dtype=dtype, kv_cache_dtype="auto", enable_expert_parallel=False)
        architecture = _draft_architecture(folder, target, settings)
        check_quantization(
            architecture, settings, self._device.torch_device, self._device.quantization_obstacle
        )
        loaded = load_fused(
            architecture, settings, self._device, self._positions, self._ranks, self._drafter_progress
        )
        model = loaded.model
        assert isinstance(model, CausalLM)
        return _Loaded(
            lambda binding: DraftModelProposer(binding, model),
            model.cache_layers,
            loaded.fingerprint,
            loaded.weight_bytes,
            _weights_read_by(model),
            _DRAFT_MODEL_DRAFTS,
        )

    def _drafter(self, choice: Choice, target: CausalLM) -> _Loaded:
        settings, device, ranks, like = self._settings, self._device, self._ranks, target.embeddings
        self._drafter_progress("loading weights")
        drafter, is_own = build_drafter(choice.method, choice.folder, target), choice.method == "mtp"
        if is_own:
            architecture = _fused(choice.folder)
            checkpoint = open_weights(architecture, settings.load_format, like.device)
            quantization = architecture.quantization(settings.quantization)
        else:
            checkpoint = open_checkpoint(choice.folder, settings.load_format, like.device)
            quantization = (
                QuantConfig.on_load(settings.quantization, has_experts=False)
                if settings.quantization
                else None
            )
        all_reduce = ranks.all_reduce if ranks and ranks.divides_layers else None
        loader = WeightLoader(checkpoint, device.kernels, like.dtype, like.device, quantization, all_reduce)
        loader.positions = self._positions
        # The model's own fingerprint covers its MTP head.
        with contextlib.nullcontext() if is_own else checkpoint.hashing():
            check_weights_fit(device, size := drafter.weight_bytes(loader))
            drafter.load(loader)
            digest = "" if is_own else fingerprint(read_config(choice.folder), checkpoint.digests())
        for index, layer in enumerate(layers := drafter.cache_layers()):
            layer.index = index
        features = like.new_zeros(self._step_tokens, like.shape[1] * max(1, len(drafter.feature_layers)))
        target.tap = FeatureTap(drafter.feature_layers, features)
        kind = BlockProposer if drafter.block_drafts else TokenProposer
        read: list[Layer] = [drafter, target.head] if drafter.uses_target_head else [drafter]
        return _Loaded(
            lambda binding: kind(binding, drafter, features),
            layers,
            digest,
            size + features.nbytes,
            _weights_read(read, drafter.config, drafter.shard),
            drafter.default_drafts,
            drafter.block_drafts,
        )

    def _drafter_progress(self, phrase: str) -> None:
        self._progress(f"{phrase} for the drafter")


def _draft_architecture(folder: Path, target: CausalLM, settings: EngineSettings) -> FusedArchitecture:
    if not is_fused(folder):
        raise StartupError("it is not a fused model. Choose one from docs/reference/models.md.")
    architecture = _fused(folder)
    config, vocab_size = architecture.config, target.config.vocab_size
    if abs(config.vocab_size - vocab_size) > _MOST_PADDING:
        raise StartupError(
            f"it has {config.vocab_size} tokens, and the model {vocab_size}. Choose one with its tokenizer."
        )
    if recurrent_config(config):
        raise StartupError("it has recurrent layers. Choose one with attention alone, or the method mtp.")
    if config.moe and settings.data_parallel_size > 1:
        raise StartupError("its experts would make the replicas draft together. Choose a dense one.")
    check_device(config, settings.device)
    return architecture


def _place_caches(layers: list[CacheLayer], loaded: LoadedModel) -> None:
    """Numbers them after the model's. In an FP8 pool they are stored unscaled."""
    for layer in layers:
        layer.index += len(loaded.model.cache_layers)
        if loaded.kv_scales is not None and isinstance(layer, AttentionLayer | LatentLayer):
            heads = layer.kv_heads if isinstance(layer, AttentionLayer) else 1
            layer.kv_scales = loaded.model.embeddings.new_ones(2, heads, dtype=torch.float32)
    loaded.drafter_caches = layers


def _weights_read(layers: Iterable[Layer], config: ModelConfig, shard: Shard) -> float:
    """About how many of these layers' weights one token reads on this rank."""
    count = 0.0
    for layer in (each for outer in layers for each in outer.walk()):
        if isinstance(layer, ColumnParallelLinear | RowParallelLinear):
            count += math.prod(layer.shape)
        elif isinstance(layer, ParallelLMHead):
            count += config.vocab_size * config.hidden_size / shard.tp_size
        elif isinstance(layer, FusedMoE) and (moe := config.moe):
            count += 3 * moe.top_k * moe.intermediate_size * config.hidden_size / shard.tp_size
    return count


def _weights_read_by(model: CausalLM) -> float:
    return _weights_read([*model.layers, model.head], model.config, model.shard)
