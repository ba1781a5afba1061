"""What transformers computes for a checkpoint: the answers that kvrelay must match."""

from __future__ import annotations

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch


@functools.lru_cache(maxsize=4)
def reference_model(folder: Path, dtype: torch.dtype = torch.float32, device: str = "cpu") -> Any:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, GenerationConfig

    is_multimodal = "vision_config" in json.loads((folder / "config.json").read_bytes())
    loader = AutoModelForImageTextToText if is_multimodal else AutoModelForCausalLM
    model = loader.from_pretrained(folder, dtype=dtype).to(device).eval()
    # The checkpoint's own settings would end the text early or change its scores.
    model.generation_config = GenerationConfig(do_sample=False, pad_token_id=0)
    return model


def greedy_tokens(folder: Path, prompt_ids: Sequence[int], count: int) -> list[int]:
    """The next `count` tokens in float32. An end-of-text token ends nothing."""
    return list(_generated(folder, tuple(prompt_ids), count))


@functools.cache
def _generated(folder: Path, prompt_ids: tuple[int, ...], count: int) -> list[int]:
    prompt, model = torch.tensor([prompt_ids]), reference_model(folder)
    with torch.inference_mode():
        output = model.generate(prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=count)
    return output[0, len(prompt_ids) :].tolist()


def assert_greedy(folder: Path, prompt_ids: Sequence[int], tokens: Sequence[int], count: int) -> None:
    """Checks as much as `greedy_tokens` would, in one forward pass and not one for each token."""
    assert len(tokens) == count, f"{len(tokens)} tokens came, and not {count}"
    best = _likeliest(folder, (*prompt_ids, *tokens)[:-1])[len(prompt_ids) - 1 :]
    assert list(tokens) == best, f"{list(tokens)} came, where transformers chooses {best}"


@functools.cache
def _likeliest(folder: Path, ids: tuple[int, ...]) -> list[int]:
    return all_logits(folder, ids).argmax(-1).tolist()


def all_logits(
    folder: Path, ids: Sequence[int], dtype: torch.dtype = torch.float32, device: str = "cpu"
) -> torch.Tensor:
    """The scores after each of `ids`, as float32 on the CPU."""
    model = reference_model(folder, dtype, device)
    with torch.inference_mode():
        return model(torch.tensor([list(ids)], device=device)).logits[0].float().cpu()


def next_logits(
    folder: Path, ids: Sequence[int], dtype: torch.dtype = torch.float32, device: str = "cpu"
) -> torch.Tensor:
    """The scores of the token that follows `ids`, as float32 on the CPU."""
    return all_logits(folder, ids, dtype, device)[-1]
