"""Makes up prompts that have nothing in common but the pieces that their requests share."""

from __future__ import annotations

import secrets

import numpy as np

from kvrelay.tools.traces import TraceRequest

# Many tokenizers keep their special tokens here.
_RESERVED_IDS = 256
# Each is one token, with its space, in the usual tokenizers.
_WORDS = np.array(
    """
    the of and to in is that for it as with was on be by at this have from or one had not but what all were
    when we there can an your which their said if do will each about how up out them then she many some so
    these would other into has more her two like him see time could no make than first been its who now
    people my made over did down only way find use may water long little very after called just where most
    know get through back much go good new write our me man too any day same right look think also around
    another came come work three must because does part even place well such here take why help put
    different away again off went old number
    """.split()  # noqa: SIM905
)


class Prompts:
    """No two of these make the same prompt, so a server that has been measured before has nothing cached."""

    def __init__(self, vocab_size: int) -> None:
        self._ids = range(min(_RESERVED_IDS, vocab_size // 2), vocab_size)
        self._salt = secrets.randbits(64)
        self._random = np.random.default_rng(self._salt)

    def token_ids(self, request: TraceRequest) -> list[int]:
        return self._draw(request, self._ids).tolist()

    def text(self, request: TraceRequest) -> str:
        return " ".join(_WORDS[self._draw(request, range(len(_WORDS)))])

    def _draw(self, request: TraceRequest, values: range) -> np.ndarray:
        pieces = [
            np.random.default_rng([self._salt, 1, piece]).integers(
                values.start, values.stop, request.piece_tokens
            )
            for piece in request.piece_ids
        ]
        own = max(0, request.prompt_tokens - request.piece_tokens * len(pieces))
        pieces.append(self._random.integers(values.start, values.stop, own))
        return np.concatenate(pieces)[: request.prompt_tokens]
