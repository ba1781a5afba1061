"""Rotary position embeddings and the ways in which models stretch them.

The arithmetic is float32 throughout, as in transformers: a more exact angle would differ
from the one that the model was trained with.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from kvrelay_proto.errors import StartupError

if TYPE_CHECKING:  # launchers read a config, and load no torch
    import torch

_KINDS = ("default", "linear", "llama3", "yarn", "proportional")
_TRAINED_KEYS = ("rope_theta", "partial_rotary_factor")


@dataclass(frozen=True, slots=True)
class Rope:
    kind: str
    theta: float
    factor: float = 1.0
    trained_positions: int = 0
    # Frequencies that turn fewer times than `slow_turns` over the trained positions are stretched
    # fully, and those that turn more than `fast_turns` not at all.
    slow_turns: float = 0.0
    fast_turns: float = 0.0
    whole_dimensions: bool = True
    amplitude: float = 1.0
    # The share of a head that turns. With "proportional" rope, it is the fastest pairs of the whole head.
    # Otherwise it is the head's first features, which are paired and turned as a smaller head's would be.
    share: float = 1.0

    @property
    def stretched_positions(self) -> int:
        """YaRN is switched on by editing a config, which keeps its old max_position_embeddings."""
        return int(self.trained_positions * self.factor) if self.kind == "yarn" else 0

    def rotated_features(self, head_dim: int) -> int:
        return head_dim if self.kind == "proportional" else int(head_dim * self.share)

    def table(self, head_dim: int, positions: int) -> torch.Tensor:
        """[position, cosine or sine, rotated_features / 2]."""
        import torch

        frequencies = self._frequencies(self.rotated_features(head_dim))
        angles = torch.outer(torch.arange(positions, dtype=torch.float32), frequencies)
        return torch.stack((angles.cos(), angles.sin()), dim=1).mul_(self.amplitude)

    def _frequencies(self, head_dim: int) -> torch.Tensor:
        import torch

        periods = self.theta ** (torch.arange(0, head_dim, 2, dtype=torch.float32) / head_dim)
        plain = 1.0 / periods
        if self.kind == "llama3":
            turns = self.trained_positions / (2 * math.pi / plain)
            kept = ((turns - self.slow_turns) / (self.fast_turns - self.slow_turns)).clamp(0, 1)
            return (1 - kept) * plain / self.factor + kept * plain
        if self.kind == "yarn":
            kept = 1 - self._yarn_ramp(head_dim)
            return 1.0 / (self.factor * periods) * (1 - kept) + plain * kept
        if self.kind == "proportional":
            plain[int(self.share * head_dim // 2) :] = 0
        return plain / self.factor

    def _yarn_ramp(self, head_dim: int) -> torch.Tensor:
        import torch

        first, last = (
            head_dim * math.log(self.trained_positions / (turns * 2 * math.pi)) / (2 * math.log(self.theta))
            for turns in (self.fast_turns, self.slow_turns)
        )
        if self.whole_dimensions:
            first, last = math.floor(first), math.ceil(last)
        first, last = max(first, 0), min(last, head_dim - 1)
        return ((torch.arange(head_dim // 2, dtype=torch.float32) - first) / (last - first or 0.001)).clamp(
            0, 1
        )


def read_rope(config: dict[str, Any], *, partial: bool = False) -> Rope:
    """`partial` says whether the family honours partial_rotary_factor."""
    given = rope_parameters(config)
    kind = given.get("rope_type") or given.get("type") or "default"
    if any(isinstance(value, dict) for value in given.values()):
        raise StartupError("rope parameters that differ between layers are not supported.")
    if kind not in _KINDS:
        raise StartupError(f"{kind} rope scaling is not supported, only {', '.join(_KINDS[1:])}.")
    share = float(given.get("partial_rotary_factor") or config.get("partial_rotary_factor") or 1)
    if share != 1 and not partial:
        raise StartupError("partial rope (partial_rotary_factor) is not supported for this family.")

    theta = float(given.get("rope_theta") or config.get("rope_theta") or 10000)
    check_rope_kept(config, {"rope_theta": theta, "partial_rotary_factor": share})
    return replace(_stretched_rope(kind, theta, given, config), share=share)


def rope_parameters(config: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 4 writes rope_theta and rope_scaling, and 5 writes rope_parameters."""
    return config.get("rope_scaling") or config.get("rope_parameters") or {}


def _stretched_rope(kind: str, theta: float, given: dict[str, Any], config: dict[str, Any]) -> Rope:
    if kind == "default":
        return Rope(kind, theta)
    if kind == "proportional":
        return Rope(kind, theta, float(given.get("factor") or 1))
    if kind == "linear":
        return Rope(kind, theta, float(given["factor"]))

    positions = config["max_position_embeddings"]
    key = "original_max_position_embeddings"
    trained = int(config.get(key) or given.get(key) or positions)
    if kind == "llama3":
        slow, fast = float(given["low_freq_factor"]), float(given["high_freq_factor"])
        if fast < slow:
            raise StartupError("the rope's high_freq_factor is below its low_freq_factor. Swap them.")
        return Rope(kind, theta, float(given["factor"]), trained, slow, fast)
    factor = float(given.get("factor") or positions / trained)
    slow, fast = float(given.get("beta_slow") or 1), float(given.get("beta_fast") or 32)
    whole_dimensions = bool(given.get("truncate", True))
    return Rope(kind, theta, factor, trained, slow, fast, whole_dimensions, _yarn_amplitude(given, factor))


def check_rope_kept(written: Mapping[str, Any], in_effect: Mapping[str, Any]) -> None:
    """Refuses a rope_scaling that silently discards what the model was trained with.

    Guides say to add rope_scaling to config.json. transformers 5 then drops rope_parameters whole.
    """
    scaling, parameters = written.get("rope_scaling"), written.get("rope_parameters")
    if not scaling or not parameters:
        return
    for key, value in parameters.items():
        if isinstance(value, Mapping):  # the parameters of one type of layer
            check_rope_kept({**written, "rope_parameters": value}, in_effect.get(key) or in_effect)
        elif key in _TRAINED_KEYS and key not in scaling and value and value != in_effect.get(key, 1):
            raise StartupError(
                f"config.json has rope_scaling beside rope_parameters, whose {key} of {value} would be "
                "lost. Move the keys of rope_scaling into rope_parameters."
            )


def yarn_magnitude(factor: float, weight: float = 1.0) -> float:
    """By how much YaRN lengthens queries and keys, to keep attention sharp over more positions."""
    return 1.0 + 0.1 * weight * math.log(max(factor, 1.0))


def _yarn_amplitude(given: dict[str, Any], factor: float) -> float:
    if given.get("attention_factor") is not None:
        return float(given["attention_factor"])
    if given.get("mscale") and given.get("mscale_all_dim"):
        return yarn_magnitude(factor, given["mscale"]) / yarn_magnitude(factor, given["mscale_all_dim"])
    return yarn_magnitude(factor)
