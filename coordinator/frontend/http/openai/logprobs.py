"""Log probabilities in the shapes of the completion and chat routes.

The arrays are generators, so that a large reply is never in memory as Python objects.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from coordinator.frontend.detokenizer import Detokenizer
from coordinator.frontend.output_processor import PromptOutput
from coordinator.frontend.tokenizer import ModelTokenizer
from kvrelay_proto.v1.common_pb2 import TokenLogprob

# JSON has no infinity, and this is what OpenAI sends for it.
_IMPOSSIBLE = -9999.0


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE


def _alternatives(entry: TokenLogprob) -> Iterable[tuple[int, float]]:
    return zip(entry.top_token_ids, map(_finite, entry.top_logprobs), strict=True)


class TokenNames:
    def __init__(self, tokenizer: ModelTokenizer, as_ids: bool) -> None:
        self.token_bytes = tokenizer.token_bytes()
        self._as_ids = as_ids

    def __call__(self, token_id: int) -> str:
        if self._as_ids:
            return f"token_id:{token_id}"
        data = self.token_bytes[token_id]
        try:
            return data.decode()
        except UnicodeDecodeError:
            # OpenAI's spelling, which keeps parts of different characters apart as keys.
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data)


def chat_logprobs(entries: Sequence[TokenLogprob], names: TokenNames) -> dict[str, Any]:
    def describe(token_id: int, logprob: float) -> dict[str, Any]:
        return {"token": names(token_id), "logprob": logprob, "bytes": list(names.token_bytes[token_id])}

    content = (
        {
            **describe(entry.token_id, _finite(entry.logprob)),
            "top_logprobs": [describe(*alternative) for alternative in _alternatives(entry)],
        }
        for entry in entries
    )
    return {"content": content}


def prompt_logprobs(prompt: PromptOutput, names: TokenNames) -> Iterator[dict[int, Any] | None]:
    """vLLM's shape. The rank of a token that is not among the alternatives is not known."""
    yield None
    for entry in prompt.logprobs:
        ranked: dict[int, tuple[float, int | None]] = {entry.token_id: (_finite(entry.logprob), None)}
        ranked |= {token: (logprob, rank) for rank, (token, logprob) in enumerate(_alternatives(entry), 1)}
        yield (
            {
                token: {"logprob": logprob, "rank": rank, "decoded_token": names(token)}
                for token, (logprob, rank) in ranked.items()
            }
        )


class CompletionLogprobs:
    """Writes one choice's log probabilities, keeping count of where each token starts in its text."""

    def __init__(self, names: TokenNames, shown_bytes: Sequence[bytes]) -> None:
        self._names = names
        self._detokenizer = Detokenizer(shown_bytes)
        self._offset = 0

    def write(self, entries: Sequence[TokenLogprob], echoed: PromptOutput | None) -> dict[str, Any]:
        """Each result must be encoded before the next one, which goes on from its offsets."""

        def scored() -> Iterator[TokenLogprob | None]:
            # A prompt's first token has no log probability.
            return iter(entries) if echoed is None else itertools.chain([None], echoed.logprobs, entries)

        token_ids = itertools.chain(echoed.token_ids if echoed else (), (each.token_id for each in entries))
        return {
            "tokens": (self._names(token_id) for token_id in token_ids),
            "token_logprobs": (None if each is None else _finite(each.logprob) for each in scored()),
            "top_logprobs": (None if each is None else self._likeliest(each) for each in scored()),
            "text_offset": self._offsets(entries, echoed),
        }

    def _offsets(self, entries: Sequence[TokenLogprob], echoed: PromptOutput | None) -> Iterator[int]:
        if echoed is not None:
            token_bytes = self._names.token_bytes
            spelt = b"".join(map(token_bytes.__getitem__, echoed.token_ids)).decode(errors="replace")
            # The tokenizer may have put a BOS token or a space before the echoed text.
            offset = -max(0, spelt.find(echoed.echo))
            detokenizer = Detokenizer(token_bytes)
            for token_id in echoed.token_ids:
                yield min(max(offset, 0), len(echoed.echo))
                offset += len(detokenizer.add(token_id))
            self._offset = len(echoed.echo)
        for entry in entries:
            yield self._offset
            self._offset += len(self._detokenizer.add(entry.token_id))

    def _likeliest(self, entry: TokenLogprob) -> dict[str, float]:
        likeliest: dict[str, float] = {}
        # Two ids can have one name, and then the likelier one is kept.
        for token_id, logprob in (*_alternatives(entry), (entry.token_id, _finite(entry.logprob))):
            likeliest.setdefault(self._names(token_id), logprob)
        return likeliest
