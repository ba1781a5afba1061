"""What a device's drawing kernel is given, and the rules that it follows.

The order is that of transformers: logit bias, the repetition penalty, the frequency and presence
penalties, banned stop tokens and the grammar, then temperature, top-k, top-p and min-p. The token drawn
is the one left whose score over the temperature, plus its Gumbel noise, is greatest. Tokens with equal
scores are kept or dropped together.

Top-p needs no sorting. If the winner among all tokens lies in the nucleus, it is the winner of the
nucleus too. If not, the nucleus holds only likelier tokens, and the search repeats among those.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

# Every field is made of 32-bit words, so that a kernel can read a record as a row of a matrix.
DRAW_SETTINGS = np.dtype(
    [
        ("slot", np.int32),
        ("position", np.int32),  # of the token being drawn
        ("key", np.uint32, 2),  # for the noise
        ("temperature", np.float32),  # 0 is greedy
        ("top_k", np.int32),  # 0 keeps all
        ("top_p", np.float32),
        ("log_min_p", np.float32),
        ("adjusted", np.int32),  # whether the slot's rows of SlotScores apply
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("bans_stops", np.int32),
        ("mask_row", np.int32),  # -1 without a grammar
    ]
)

# A token's mark is the sum of these flags and of COUNT_UNIT for each time that it was generated.
IN_PROMPT = 1
IS_STOP = 2
COUNT_UNIT = 4


@dataclass(frozen=True, slots=True)
class SlotScores:
    """What adjusts each slot's scores. It lives on the device, which learns a token before the host."""

    marks: torch.Tensor  # [slot, token] int32
    bias: torch.Tensor  # [slot, token] float32


@dataclass(frozen=True, slots=True)
class Draws:
    settings: np.ndarray  # of DRAW_SETTINGS
    masks: np.ndarray  # [mask_row, word] int32: one bit a token, set if the grammar allows it

    def __len__(self) -> int:
        return len(self.settings)
