"""Samples tokens in Triton, by the rules in `platforms.sampling`.

The first kernel spreads each row over many programs, which find the winner among all tokens. The second
combines their results, and reads the row again only if it has a top-k, top-p or min-p. Nothing is sorted.
The k best tokens lie in the k groups of adjacent tokens with the highest maxima, so a top-k reads only those.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from node_runtime.platforms import sampling as rules
from node_runtime.platforms.base import Device
from node_runtime.scheduler import output


def _word(field: str) -> Any:
    return tl.constexpr(dict(rules.SAMPLE_SETTINGS.fields or {})[field][1] // 4)


_WORDS = tl.constexpr(rules.SAMPLE_WORDS)
_WORD_TILE = tl.constexpr(triton.next_power_of_2(rules.SAMPLE_WORDS))
_SLOT, _POSITION, _KEY, _MASK_ROW = map(_word, ("slot", "position", "key", "mask_row"))
_TEMPERATURE, _TOP_K, _TOP_P, _LOG_MIN_P = map(_word, ("temperature", "top_k", "top_p", "log_min_p"))
_ADJUSTED, _BANS_STOPS, _REPETITION = map(_word, ("adjusted", "bans_stops", "repetition_penalty"))
_PRESENCE, _FREQUENCY = map(_word, ("presence_penalty", "frequency_penalty"))
_CHOICE_KEY, _FIRST_STOP = map(_word, ("choice_key", "first_stop_position"))
_KEY_INCREMENT = tl.constexpr(rules.KEY_INCREMENT)
_FIRST_KEY_MULTIPLIER, _SECOND_KEY_MULTIPLIER = map(tl.constexpr, rules.KEY_MULTIPLIERS)
_IN_PROMPT, _IS_STOP, _COUNT_UNIT = map(tl.constexpr, (rules.IN_PROMPT, rules.IS_STOP, rules.COUNT_UNIT))
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, rules.TOKEN_MULTIPLIERS)
_LARGEST_UNIFORM = tl.constexpr(rules.LARGEST_UNIFORM)
_NO_TOKEN = tl.constexpr(output.NO_TOKEN)
_BAD_LOGITS = tl.constexpr(output.BAD_LOGITS)
_INFINITY = tl.constexpr(float("inf"))
# For each chunk: its best logit, its worst finite logit, its winner, and the winner's noisy logit.
_CHUNK_FIELDS = tl.constexpr(4)

_GROUP = tl.constexpr(64)
_CHUNK = 2048
_ROW_TILE = 8192


@triton.jit
def _load_float(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 13)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel_noise(record: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    first_key = tl.load(record + _KEY).to(tl.uint32, bitcast=True)
    second_key = tl.load(record + _KEY + 1).to(tl.uint32, bitcast=True)
    bits = _scramble(_scramble(token_ids.to(tl.uint32) ^ first_key) + second_key)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _LARGEST_UNIFORM)
    # Triton's interpreter has no log1p.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return -tl.log(tl.where(uniform < 1 / 64, series, -tl.log(1 - uniform)))


@triton.jit
def _adjust(logits: tl.tensor, record: tl.tensor, token_flags: tl.tensor, bias: tl.tensor) -> tl.tensor:
    logits += bias
    counts, repetition = token_flags // _COUNT_UNIT, _load_float(record + _REPETITION)
    penalised = tl.where(logits < 0, logits * repetition, logits / repetition)
    logits = tl.where((counts > 0) | ((token_flags & _IN_PROMPT) != 0), penalised, logits)
    logits -= counts * _load_float(record + _FREQUENCY) + tl.where(
        counts > 0, _load_float(record + _PRESENCE), 0.0
    )
    return tl.where(
        ((token_flags & _IS_STOP) != 0) & (tl.load(record + _BANS_STOPS) != 0), -_INFINITY, logits
    )


@triton.jit
def _is_filtered(record: tl.tensor) -> tl.tensor:
    cuts = (
        (tl.load(record + _TOP_K) > 0)
        | (_load_float(record + _TOP_P) < 1)
        | (_load_float(record + _LOG_MIN_P) > -_INFINITY)
    )
    return cuts & (_load_float(record + _TEMPERATURE) > 0)


@triton.jit
def _move_kernel(planned: tl.tensor, moved: tl.tensor, offsets: tl.tensor) -> None:
    """Does to one record what `set_positions` does, at its position plus its slot's offset."""
    record, fields = planned + tl.program_id(0) * _WORDS, tl.arange(0, _WORD_TILE)
    position = tl.load(record + _POSITION)
    position += tl.load(offsets + tl.load(record + _SLOT), position > 0, 0)
    low = tl.load(record + _CHOICE_KEY).to(tl.uint32, bitcast=True).to(tl.uint64)
    high = tl.load(record + _CHOICE_KEY + 1).to(tl.uint32, bitcast=True).to(tl.uint64)
    key = (high << 32 | low) + (position + 1).to(tl.uint64) * tl.full([], _KEY_INCREMENT, tl.uint64)
    key = (key ^ (key >> 30)) * tl.full([], _FIRST_KEY_MULTIPLIER, tl.uint64)
    key = (key ^ (key >> 27)) * tl.full([], _SECOND_KEY_MULTIPLIER, tl.uint64)
    key ^= key >> 31
    words = tl.where(fields == _POSITION, position, tl.load(record + fields, fields < _WORDS, 0))
    words = tl.where(fields == _KEY, key.to(tl.uint32).to(tl.int32, bitcast=True), words)
    words = tl.where(fields == _KEY + 1, (key >> 32).to(tl.uint32).to(tl.int32, bitcast=True), words)
    words = tl.where(fields == _BANS_STOPS, (position < tl.load(record + _FIRST_STOP)).to(tl.int32), words)
    tl.store(moved + tl.program_id(0) * _WORDS + fields, words, fields < _WORDS)


@triton.jit
def _scan_kernel(
    model_logits: tl.tensor,
    settings: tl.tensor,
    masks: tl.tensor,
    token_flags: tl.tensor,
    bias: tl.tensor,
    final_logits: tl.tensor,
    group_bests: tl.tensor,
    chunk_results: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    chunks: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    row, first = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks * CHUNK
    record, token_ids = settings + row * _WORDS, first + tl.arange(0, CHUNK)
    inside = token_ids < VOCAB
    logits = tl.load(model_logits + row * VOCAB + token_ids, inside, -_INFINITY).to(tl.float32)
    is_valid = logits < _INFINITY
    if tl.load(record + _ADJUSTED) != 0:
        indices = tl.load(record + _SLOT).to(tl.int64) * VOCAB + token_ids
        logits = _adjust(
            logits, record, tl.load(token_flags + indices, inside, 0), tl.load(bias + indices, inside, 0.0)
        )
    mask_row = tl.load(record + _MASK_ROW)
    if mask_row >= 0:
        words = tl.load(masks + mask_row * ((VOCAB + 31) // 32) + token_ids // 32, inside, 0)
        logits = tl.where(((words >> (token_ids % 32)) & 1) != 0, logits, -_INFINITY)
    # A maximum would skip NaN, but it keeps infinity, which fails the sample as well.
    logits = tl.where(is_valid, logits, _INFINITY)

    best, winner = tl.max(logits, 0, return_indices=True)
    worst, noisy_best = best, 0.0
    temperature = _load_float(record + _TEMPERATURE)
    if (temperature > 0) & (tl.abs(best) < _INFINITY):
        noisy = (logits - best) * (1 / temperature) + _gumbel_noise(record, token_ids)
        noisy_best, winner = tl.max(noisy, 0, return_indices=True)
    if _is_filtered(record):
        tl.store(final_logits + row * VOCAB + token_ids, logits, inside)
        groups = tl.program_id(0).to(tl.int64) * (CHUNK // _GROUP) + tl.arange(0, CHUNK // _GROUP)
        tl.store(group_bests + groups, tl.max(tl.reshape(logits, [CHUNK // _GROUP, _GROUP]), 1))
        worst = tl.min(tl.where(logits > -_INFINITY, logits, _INFINITY))
    found = chunk_results + tl.program_id(0) * _CHUNK_FIELDS
    tl.store(found, best)
    tl.store(found + 1, worst)
    tl.store(found + 2, (first + winner).to(tl.float32))
    tl.store(found + 3, noisy_best)


@triton.jit
def _read_tile(
    row: tl.tensor,
    shortlist: tl.tensor,
    listed: tl.tensor,
    first: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Indices into a row, and their logits, for one tile of `listed` entries (SIZE with no shortlist)."""
    entries = first + tl.arange(0, TILE)
    indices = entries
    if shortlist is not None and listed != SIZE:
        indices = tl.load(shortlist + entries // _GROUP, entries < listed, 0) * _GROUP + entries % _GROUP
    return indices, tl.load(row + indices, (entries < listed) & (indices < SIZE), -_INFINITY)


@triton.jit
def _kth_best(
    row: tl.tensor,
    shortlist: tl.tensor,
    listed: tl.tensor,
    k: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Finds a floor that keeps the k best, by bisection. The bounds snap to logits, so it ends soon."""
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where((middle > low) & (middle <= high), middle, high)
        counts = tl.zeros([TILE], tl.int32)
        above, below = tl.full([TILE], _INFINITY, tl.float32), tl.full([TILE], -_INFINITY, tl.float32)
        for first in range(0, listed, TILE):
            _, logits = _read_tile(row, shortlist, listed, first, SIZE, TILE)
            kept = logits >= middle
            counts += kept.to(tl.int32)
            above = tl.where(kept, tl.minimum(above, logits), above)
            below = tl.where(kept, below, tl.maximum(below, logits))
        count = tl.sum(counts)
        low = tl.where(count >= k, tl.min(above), low)
        high = tl.where(count > k, high, tl.where(count == k, low, tl.max(below)))
    return low


@triton.jit
def _list_groups(
    group_bests: tl.tensor, shortlist: tl.tensor, floor: tl.tensor, VOCAB: tl.constexpr, TILE: tl.constexpr
) -> tl.tensor:
    """Lists the groups that reach the floor, and counts their tokens."""
    groups = tl.arange(0, TILE)
    kept = tl.load(group_bests + groups, groups * _GROUP < VOCAB, -_INFINITY) >= floor
    tl.store(shortlist + tl.cumsum(kept.to(tl.int32)) - 1, groups, kept)
    tl.debug_barrier()
    return tl.minimum(tl.sum(kept.to(tl.int32)) * _GROUP, VOCAB)


@triton.jit
def _filtered_winner(
    row: tl.tensor,
    group_bests: tl.tensor,
    shortlist: tl.tensor,
    record: tl.tensor,
    winner: tl.tensor,
    worst: tl.tensor,
    best: tl.tensor,
    VOCAB: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Samples again among the likelier tokens for as long as the filters reject the winner."""
    groups: tl.constexpr = (VOCAB + _GROUP - 1) // _GROUP
    inverse_temperature = 1 / _load_float(record + _TEMPERATURE)
    top_k, top_p, log_min_p = (
        tl.load(record + _TOP_K),
        _load_float(record + _TOP_P),
        _load_float(record + _LOG_MIN_P),
    )
    floor, listed = worst, tl.full([], VOCAB, tl.int32)
    if top_k > 0:
        floor = _kth_best(group_bests, None, groups, top_k, floor, best, groups, GROUP_TILE)
        listed = _list_groups(group_bests, shortlist, floor, VOCAB, GROUP_TILE)
        floor = _kth_best(row, shortlist, listed, top_k, floor, best, VOCAB, TILE)

    logit = tl.load(row + winner)
    while logit < best:
        accepted = (logit >= floor) & ((logit - best) * inverse_temperature >= log_min_p)
        if accepted & (top_p < 1):
            total, likelier = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
            for first in range(0, listed, TILE):
                token_ids, logits = _read_tile(row, shortlist, listed, first, VOCAB, TILE)
                weights = tl.exp((logits - best) * inverse_temperature)
                total += tl.where(logits >= floor, weights, 0.0)
                likelier += tl.where(logits > logit, weights, 0.0)
            accepted = tl.sum(likelier) < tl.sum(total) * top_p
        if accepted:
            logit = best
        else:
            leading, leaders = tl.full([TILE], -_INFINITY, tl.float32), tl.zeros([TILE], tl.int32)
            for first in range(0, listed, TILE):
                token_ids, logits = _read_tile(row, shortlist, listed, first, VOCAB, TILE)
                scaled = (logits - best) * inverse_temperature
                noisy = scaled + _gumbel_noise(record, token_ids)
                leads = (logits > logit) & (logits >= floor) & (scaled >= log_min_p) & (noisy > leading)
                leading, leaders = tl.where(leads, noisy, leading), tl.where(leads, token_ids, leaders)
            winner = tl.min(tl.where(leading == tl.max(leading), leaders, VOCAB))
            logit = tl.load(row + winner)
    return winner


@triton.jit
def _pick_kernel(
    settings: tl.tensor,
    final_logits: tl.tensor,
    group_bests: tl.tensor,
    shortlists: tl.tensor,
    chunk_results: tl.tensor,
    token_flags: tl.tensor,
    token_table: tl.tensor,
    sampled: tl.tensor,
    VOCAB: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNK_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    record, chunks = settings + row * _WORDS, tl.arange(0, CHUNK_TILE)
    found, inside = chunk_results + (row * CHUNKS + chunks) * _CHUNK_FIELDS, chunks < CHUNKS
    bests = tl.load(found, inside, -_INFINITY)
    best = tl.max(bests)
    usable = tl.abs(best) < _INFINITY

    winner = 0
    if usable:
        temperature = _load_float(record + _TEMPERATURE)
        candidates = bests
        if temperature > 0:
            candidates = (bests - best) * (1 / temperature) + tl.load(found + 3, inside, 0.0)
        winners = tl.load(found + 2, inside, 0.0).to(tl.int32)
        winner = tl.min(tl.where(candidates == tl.max(candidates), winners, VOCAB))
        if _is_filtered(record):
            worst = tl.min(tl.load(found + 1, inside, _INFINITY))
            first_group = row * CHUNKS * (CHUNK // _GROUP)
            winner = _filtered_winner(
                final_logits + row * VOCAB,
                group_bests + first_group,
                shortlists + first_group,
                record,
                winner,
                worst,
                best,
                VOCAB,
                CHUNK_TILE * (CHUNK // _GROUP),
                ROW_TILE,
            )

    slot = tl.load(record + _SLOT).to(tl.int64)
    tl.store(sampled + row, tl.where(usable, winner, tl.where(best > 0, _BAD_LOGITS, _NO_TOKEN)))
    position = tl.load(record + _POSITION)
    tl.store(token_table + slot * TABLE_WIDTH + position, winner, position > 0)
    tl.atomic_add(
        token_flags + slot * VOCAB + winner,
        _COUNT_UNIT,
        usable & (tl.load(record + _ADJUSTED) != 0),
        "relaxed",
    )


def sample_tokens(
    device: Device,
    logits: torch.Tensor,
    metadata: rules.SamplingMetadata,
    adjustments: rules.LogitAdjustments,
    tokens: torch.Tensor,
) -> torch.Tensor:
    count, vocab = len(metadata), logits.shape[1]
    chunks = -(-vocab // _CHUNK)
    settings = metadata.settings
    if isinstance(settings, np.ndarray):
        settings = device.upload(settings.view(np.int32))
    if metadata.offsets is not None:
        planned, settings = settings, settings.new_empty(settings.shape)
        _move_kernel[(count,)](planned, settings, metadata.offsets, num_warps=1)
    # Without a grammar no mask is read, and any int32 pointer keeps the kernel the same.
    masks = device.upload(metadata.masks) if len(metadata.masks) else settings
    final_logits = adjustments.bias.new_empty(count, vocab)
    group_bests = adjustments.bias.new_empty(count, chunks * _CHUNK // _GROUP.value)
    shortlists = tokens.new_empty(group_bests.shape)
    chunk_results = adjustments.bias.new_empty(count, chunks, _CHUNK_FIELDS.value)
    sampled = tokens.new_empty(count)
    _scan_kernel[(count * chunks,)](
        logits,
        settings,
        masks,
        adjustments.token_flags,
        adjustments.bias,
        final_logits,
        group_bests,
        chunk_results,
        vocab,
        _CHUNK,
    )
    _pick_kernel[(count,)](
        settings,
        final_logits,
        group_bests,
        shortlists,
        chunk_results,
        adjustments.token_flags,
        tokens,
        sampled,
        VOCAB=vocab,
        TABLE_WIDTH=tokens.shape[1],
        CHUNKS=chunks,
        CHUNK=_CHUNK,
        CHUNK_TILE=triton.next_power_of_2(chunks),
        ROW_TILE=min(_ROW_TILE, triton.next_power_of_2(vocab)),
        num_warps=16,
    )
    return sampled
