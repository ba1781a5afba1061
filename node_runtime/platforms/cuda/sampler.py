"""Draws tokens in Triton, by the rules in `sampling.draws`.

The first kernel spreads each row over many programs, which find the winner among all tokens. The second
joins their findings, and reads the row again only if it has a top-k, top-p or min-p. Nothing is sorted.
The k best tokens lie in the k groups of neighbours whose best are highest, so a top-k reads only those.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from node_runtime import step
from node_runtime.platforms import sampling as rules
from node_runtime.platforms.base import Device


def _word(field: str) -> Any:
    return tl.constexpr(dict(rules.SAMPLE_SETTINGS.fields or {})[field][1] // 4)


_WORDS = tl.constexpr(rules.SAMPLE_SETTINGS.itemsize // 4)
_SLOT, _POSITION, _KEY, _MASK_ROW = map(_word, ("slot", "position", "key", "mask_row"))
_TEMPERATURE, _TOP_K, _TOP_P, _LOG_MIN_P = map(_word, ("temperature", "top_k", "top_p", "log_min_p"))
_ADJUSTED, _BANS_STOPS, _REPETITION = map(_word, ("adjusted", "bans_stops", "repetition_penalty"))
_PRESENCE, _FREQUENCY = map(_word, ("presence_penalty", "frequency_penalty"))
_IN_PROMPT, _IS_STOP, _COUNT_UNIT = map(tl.constexpr, (rules.IN_PROMPT, rules.IS_STOP, rules.COUNT_UNIT))
_FIRST_MULTIPLIER, _SECOND_MULTIPLIER = map(tl.constexpr, rules.TOKEN_MULTIPLIERS)
_LARGEST_UNIFORM = tl.constexpr(rules.LARGEST_UNIFORM)
_NO_TOKEN = tl.constexpr(step.NO_TOKEN)
_BAD_SCORES = tl.constexpr(step.BAD_LOGITS)
_INFINITY = tl.constexpr(float("inf"))
# Of each chunk: its best score, its worst finite score, its winner, and the winner's noisy score.
_FINDINGS = tl.constexpr(4)

_GROUP = tl.constexpr(64)
_CHUNK = 2048
_ROW_TILE = 8192


@triton.jit
def _real(word: tl.tensor) -> tl.tensor:
    return tl.load(word).to(tl.float32, bitcast=True)


@triton.jit
def _scramble(bits: tl.tensor) -> tl.tensor:
    bits = (bits ^ (bits >> 16)) * _FIRST_MULTIPLIER
    bits = (bits ^ (bits >> 13)) * _SECOND_MULTIPLIER
    return bits ^ (bits >> 16)


@triton.jit
def _gumbel_noise(draw: tl.tensor, token_ids: tl.tensor) -> tl.tensor:
    first_key = tl.load(draw + _KEY).to(tl.uint32, bitcast=True)
    second_key = tl.load(draw + _KEY + 1).to(tl.uint32, bitcast=True)
    bits = _scramble(_scramble(token_ids.to(tl.uint32) ^ first_key) + second_key)
    uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, _LARGEST_UNIFORM)
    # Triton's interpreter has no log1p.
    series = uniform * (1 + uniform * (1 / 2 + uniform * (1 / 3 + uniform * (1 / 4))))
    return -tl.log(tl.where(uniform < 1 / 64, series, -tl.log(1 - uniform)))


@triton.jit
def _adjust(scores: tl.tensor, draw: tl.tensor, marks: tl.tensor, bias: tl.tensor) -> tl.tensor:
    scores += bias
    counts, repetition = marks // _COUNT_UNIT, _real(draw + _REPETITION)
    penalised = tl.where(scores < 0, scores * repetition, scores / repetition)
    scores = tl.where((counts > 0) | ((marks & _IN_PROMPT) != 0), penalised, scores)
    scores -= counts * _real(draw + _FREQUENCY) + tl.where(counts > 0, _real(draw + _PRESENCE), 0.0)
    return tl.where(((marks & _IS_STOP) != 0) & (tl.load(draw + _BANS_STOPS) != 0), -_INFINITY, scores)


@triton.jit
def _is_filtered(draw: tl.tensor) -> tl.tensor:
    cuts = (tl.load(draw + _TOP_K) > 0) | (_real(draw + _TOP_P) < 1) | (_real(draw + _LOG_MIN_P) > -_INFINITY)
    return cuts & (_real(draw + _TEMPERATURE) > 0)


@triton.jit
def _scan_kernel(
    logits: tl.tensor,
    settings: tl.tensor,
    masks: tl.tensor,
    marks: tl.tensor,
    bias: tl.tensor,
    final_scores: tl.tensor,
    group_bests: tl.tensor,
    findings: tl.tensor,
    VOCAB: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    chunks: tl.constexpr = (VOCAB + CHUNK - 1) // CHUNK
    row, first = (tl.program_id(0) // chunks).to(tl.int64), tl.program_id(0) % chunks * CHUNK
    draw, token_ids = settings + row * _WORDS, first + tl.arange(0, CHUNK)
    inside = token_ids < VOCAB
    scores = tl.load(logits + row * VOCAB + token_ids, inside, -_INFINITY).to(tl.float32)
    sound = scores < _INFINITY
    if tl.load(draw + _ADJUSTED) != 0:
        places = tl.load(draw + _SLOT).to(tl.int64) * VOCAB + token_ids
        scores = _adjust(
            scores, draw, tl.load(marks + places, inside, 0), tl.load(bias + places, inside, 0.0)
        )
    mask_row = tl.load(draw + _MASK_ROW)
    if mask_row >= 0:
        words = tl.load(masks + mask_row * ((VOCAB + 31) // 32) + token_ids // 32, inside, 0)
        scores = tl.where(((words >> (token_ids % 32)) & 1) != 0, scores, -_INFINITY)
    # A maximum would skip NaN, but it keeps infinity, which fails the draw as well.
    scores = tl.where(sound, scores, _INFINITY)

    best, winner = tl.max(scores, 0, return_indices=True)
    worst, noisy_best = best, 0.0
    temperature = _real(draw + _TEMPERATURE)
    if (temperature > 0) & (tl.abs(best) < _INFINITY):
        noisy = (scores - best) * (1 / temperature) + _gumbel_noise(draw, token_ids)
        noisy_best, winner = tl.max(noisy, 0, return_indices=True)
    if _is_filtered(draw):
        tl.store(final_scores + row * VOCAB + token_ids, scores, inside)
        groups = tl.program_id(0).to(tl.int64) * (CHUNK // _GROUP) + tl.arange(0, CHUNK // _GROUP)
        tl.store(group_bests + groups, tl.max(tl.reshape(scores, [CHUNK // _GROUP, _GROUP]), 1))
        worst = tl.min(tl.where(scores > -_INFINITY, scores, _INFINITY))
    found = findings + tl.program_id(0) * _FINDINGS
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
    """Places in a row, and their scores: a tile of the `listed` ones, which is SIZE if there is no list."""
    entries = first + tl.arange(0, TILE)
    places = entries
    if shortlist is not None and listed != SIZE:
        places = tl.load(shortlist + entries // _GROUP, entries < listed, 0) * _GROUP + entries % _GROUP
    return places, tl.load(row + places, (entries < listed) & (places < SIZE), -_INFINITY)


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
    """A floor that keeps the k best. Bisection, with bounds that snap to scores so that it ends soon."""
    while low < high:
        middle = low / 2 + high / 2
        middle = tl.where((middle > low) & (middle <= high), middle, high)
        counts = tl.zeros([TILE], tl.int32)
        above, below = tl.full([TILE], _INFINITY, tl.float32), tl.full([TILE], -_INFINITY, tl.float32)
        for first in range(0, listed, TILE):
            _, scores = _read_tile(row, shortlist, listed, first, SIZE, TILE)
            kept = scores >= middle
            counts += kept.to(tl.int32)
            above = tl.where(kept, tl.minimum(above, scores), above)
            below = tl.where(kept, below, tl.maximum(below, scores))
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
    draw: tl.tensor,
    winner: tl.tensor,
    worst: tl.tensor,
    best: tl.tensor,
    VOCAB: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tensor:
    """Draws again among the likelier tokens for as long as the filters reject the winner."""
    groups: tl.constexpr = (VOCAB + _GROUP - 1) // _GROUP
    sharpness = 1 / _real(draw + _TEMPERATURE)
    top_k, top_p, log_min_p = tl.load(draw + _TOP_K), _real(draw + _TOP_P), _real(draw + _LOG_MIN_P)
    floor, listed = worst, tl.full([], VOCAB, tl.int32)
    if top_k > 0:
        floor = _kth_best(group_bests, None, groups, top_k, floor, best, groups, GROUP_TILE)
        listed = _list_groups(group_bests, shortlist, floor, VOCAB, GROUP_TILE)
        floor = _kth_best(row, shortlist, listed, top_k, floor, best, VOCAB, TILE)

    score = tl.load(row + winner)
    while score < best:
        accepted = (score >= floor) & ((score - best) * sharpness >= log_min_p)
        if accepted & (top_p < 1):
            total, likelier = tl.zeros([TILE], tl.float32), tl.zeros([TILE], tl.float32)
            for first in range(0, listed, TILE):
                token_ids, scores = _read_tile(row, shortlist, listed, first, VOCAB, TILE)
                weights = tl.exp((scores - best) * sharpness)
                total += tl.where(scores >= floor, weights, 0.0)
                likelier += tl.where(scores > score, weights, 0.0)
            accepted = tl.sum(likelier) < tl.sum(total) * top_p
        if accepted:
            score = best
        else:
            leading, leaders = tl.full([TILE], -_INFINITY, tl.float32), tl.zeros([TILE], tl.int32)
            for first in range(0, listed, TILE):
                token_ids, scores = _read_tile(row, shortlist, listed, first, VOCAB, TILE)
                scaled = (scores - best) * sharpness
                noisy = scaled + _gumbel_noise(draw, token_ids)
                leads = (scores > score) & (scores >= floor) & (scaled >= log_min_p) & (noisy > leading)
                leading, leaders = tl.where(leads, noisy, leading), tl.where(leads, token_ids, leaders)
            winner = tl.min(tl.where(leading == tl.max(leading), leaders, VOCAB))
            score = tl.load(row + winner)
    return winner


@triton.jit
def _pick_kernel(
    settings: tl.tensor,
    final_scores: tl.tensor,
    group_bests: tl.tensor,
    shortlists: tl.tensor,
    findings: tl.tensor,
    marks: tl.tensor,
    token_table: tl.tensor,
    drawn: tl.tensor,
    VOCAB: tl.constexpr,
    TABLE_WIDTH: tl.constexpr,
    CHUNKS: tl.constexpr,
    CHUNK: tl.constexpr,
    CHUNK_TILE: tl.constexpr,
    ROW_TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    draw, chunks = settings + row * _WORDS, tl.arange(0, CHUNK_TILE)
    found, inside = findings + (row * CHUNKS + chunks) * _FINDINGS, chunks < CHUNKS
    bests = tl.load(found, inside, -_INFINITY)
    best = tl.max(bests)
    usable = tl.abs(best) < _INFINITY

    winner = 0
    if usable:
        temperature = _real(draw + _TEMPERATURE)
        contest = bests
        if temperature > 0:
            contest = (bests - best) * (1 / temperature) + tl.load(found + 3, inside, 0.0)
        winners = tl.load(found + 2, inside, 0.0).to(tl.int32)
        winner = tl.min(tl.where(contest == tl.max(contest), winners, VOCAB))
        if _is_filtered(draw):
            worst = tl.min(tl.load(found + 1, inside, _INFINITY))
            first_group = row * CHUNKS * (CHUNK // _GROUP)
            winner = _filtered_winner(
                final_scores + row * VOCAB,
                group_bests + first_group,
                shortlists + first_group,
                draw,
                winner,
                worst,
                best,
                VOCAB,
                CHUNK_TILE * (CHUNK // _GROUP),
                ROW_TILE,
            )

    slot = tl.load(draw + _SLOT).to(tl.int64)
    tl.store(drawn + row, tl.where(usable, winner, tl.where(best > 0, _BAD_SCORES, _NO_TOKEN)))
    tl.store(token_table + slot * TABLE_WIDTH + tl.load(draw + _POSITION), winner)
    tl.atomic_add(
        marks + slot * VOCAB + winner, _COUNT_UNIT, usable & (tl.load(draw + _ADJUSTED) != 0), "relaxed"
    )


def sample_tokens(
    device: Device,
    logits: torch.Tensor,
    draws: rules.SamplingMetadata,
    state: rules.LogitAdjustments,
    tokens: torch.Tensor,
) -> torch.Tensor:
    count, vocab = len(draws), logits.shape[1]
    chunks = -(-vocab // _CHUNK)
    settings = device.upload(draws.settings.view(np.int32))
    # Without a grammar no mask is read, and any int32 pointer keeps the kernel the same.
    masks = device.upload(draws.masks) if len(draws.masks) else settings
    final_scores = state.bias.new_empty(count, vocab)
    group_bests = state.bias.new_empty(count, chunks * _CHUNK // _GROUP.value)
    shortlists = tokens.new_empty(group_bests.shape)
    findings = state.bias.new_empty(count, chunks, _FINDINGS.value)
    drawn = tokens.new_empty(count)
    _scan_kernel[(count * chunks,)](
        logits, settings, masks, state.marks, state.bias, final_scores, group_bests, findings, vocab, _CHUNK
    )
    _pick_kernel[(count,)](
        settings,
        final_scores,
        group_bests,
        shortlists,
        findings,
        state.marks,
        tokens,
        drawn,
        VOCAB=vocab,
        TABLE_WIDTH=tokens.shape[1],
        CHUNKS=chunks,
        CHUNK=_CHUNK,
        CHUNK_TILE=triton.next_power_of_2(chunks),
        ROW_TILE=min(_ROW_TILE, triton.next_power_of_2(vocab)),
        num_warps=16,
    )
    return drawn
