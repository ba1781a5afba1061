"""Checks the settings against the model and the memory, and settles those that were left open."""

from __future__ import annotations

from kvrelay_common.cache_sizes import CacheSizes
from kvrelay_proto.errors import StartupError
from node_runtime.models.config import ModelConfig
from node_runtime.platforms.base import Device
from node_runtime.settings import EngineSettings

BLOCK_SIZES = (16, 32, 64, 128)
# A tiny model on a large device would otherwise get millions of blocks, each with its bookkeeping.
_MOST_DEFAULT_BLOCKS = 1 << 18


def check_settings(settings: EngineSettings) -> None:
    """Checks what the types of the settings leave open."""
    if settings.block_size not in BLOCK_SIZES:
        raise StartupError(f"--block-size {settings.block_size} is not supported. Use 16, 32, 64 or 128.")
    for name in ("max_model_len", "threads"):
        if (value := getattr(settings, name)) is not None and value < 1:
            raise StartupError(f"--{name.replace('_', '-')} must be at least 1, not {value}.")


def longest_sequence(settings: EngineSettings, config: ModelConfig) -> int:
    """The limit before the pool is sized, which may lower it."""
    if settings.max_model_len is None:
        # If every layer has a window, a sequence may be longer than the pool.
        if not settings.pool_tokens or (config.windows and all(config.windows)):
            return config.max_positions
        return min(config.max_positions, settings.pool_tokens)
    if settings.max_model_len > config.max_positions:
        raise StartupError(
            f"--max-model-len {settings.max_model_len} is more than the model's {config.max_positions} "
            "positions. Lower it."
        )
    return settings.max_model_len


def check_weights_fit(device: Device, weights: int) -> None:
    if weights > (room := device.memory_for_weights()):
        raise StartupError(
            f"too little memory: the weights take {_in_units(weights)}, and this node may use "
            f"{_in_units(room)} of {device.torch_device}. {device.memory_advice}"
        )


def check_slots_fit(device: Device, size: int) -> None:
    if size > (room := device.memory_for_weights()):
        raise StartupError(
            f"too little memory: the slots for LoRA adapters take {_in_units(size)}, and the weights leave "
            f"{_in_units(room)} of {device.torch_device}. Lower --max-loras or --max-lora-rank."
        )


def count_blocks(
    settings: EngineSettings,
    device: Device,
    room: int,
    block_bytes: int,
    sizes: CacheSizes,
    max_len: int,
    max_num_seqs: int,
) -> int:
    fitting, least = room // block_bytes, sizes.blocks_for(sizes.block_size)
    if fitting < least:
        raise StartupError(
            f"too little memory: the weights and a step's work leave no room for KV on {device.torch_device} "
            f"({_in_units(least * block_bytes - room)} short). {device.memory_advice}"
        )
    if settings.kv_blocks and settings.kv_blocks > fitting:
        raise StartupError(
            f"--kv-blocks {settings.kv_blocks} takes {_in_units(settings.kv_blocks * block_bytes)}, but "
            f"memory is left for {fitting} blocks ({_in_units(room)}). Lower it or leave it out."
        )
    if settings.kv_blocks and settings.kv_blocks < least:
        raise StartupError(
            f"--kv-blocks {settings.kv_blocks} is too few: even a short sequence of this model takes {least} "
            "blocks for its layers' caches. Raise it or leave it out."
        )
    context_blocks = sizes.blocks_for(max_len)
    if settings.kv_blocks:
        blocks = settings.kv_blocks
    elif tokens := settings.kv_tokens:
        # Short sequences keep their tokens in every group, and each has a state, as far as memory goes.
        pages = sizes.paged_groups * sizes.table_length(tokens)
        if (needed := pages + 2 * sizes.state_blocks) > fitting:
            raise StartupError(
                f"--kv-tokens {tokens} takes {_in_units(needed * block_bytes)}, but only {_in_units(room)} "
                "of memory is left. Lower it or leave it out."
            )
        blocks = min(fitting, pages + (max_num_seqs + 1) * sizes.state_blocks)
    else:
        default = device.default_pool_bytes(room, context_blocks * block_bytes, max_num_seqs) // block_bytes
        asked_for = min(context_blocks, fitting) if settings.max_model_len else least
        blocks = max(min(default, _MOST_DEFAULT_BLOCKS), asked_for)
    if settings.max_model_len and blocks < context_blocks:
        flag = "--kv-blocks" if settings.kv_blocks else "--kv-tokens"
        fix = f"Raise {flag}." if settings.pool_tokens else device.memory_advice
        raise StartupError(
            f"--max-model-len {max_len} is more than the {sizes.tokens_in(blocks)} tokens that the KV "
            f"pool holds. Lower it, or make the pool larger: {fix[0].lower()}{fix[1:]}"
        )
    return blocks


def _in_units(size: int) -> str:
    return f"{size / 2**30:.1f} GiB" if size >= 2**30 else f"{max(size, 0) / 2**20:.1f} MiB"
