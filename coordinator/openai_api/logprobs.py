"""Log probabilities in the shapes of the completion and chat routes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from coordinator.generation.answers import PromptAnswers
from coordinator.text.detokenizer import Detokenizer
from coordinator.text.model_text import ModelText
from kvrelay_proto.v1.common_pb2 import TokenLogprob

# JSON has no infinity, and this is what OpenAI sends for it.
_IMPOSSIBLE = -9999.0


def _finite(logprob: float) -> float:
    return logprob if logprob > _IMPOSSIBLE else _IMPOSSIBLE


def _alternatives(entry: TokenLogprob) -> Iterable[tuple[int, float]]:
    return zip(entry.top_token_ids, map(_finite, entry.top_logprobs), strict=True)


class TokenNames:
    def __init__(self, text: ModelText, as_ids: bool) -> None:
        self.token_bytes = text.token_bytes()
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

    content = [
        {
            **describe(entry.token_id, _finite(entry.logprob)),
            "top_logprobs": [describe(*alternative) for alternative in _alternatives(entry)],
        }
        for entry in entries
    ]
    return {"content": content}


def prompt_logprobs(prompt: PromptAnswers, names: TokenNames) -> list[dict[int, Any] | None]:
    """vLLM's shape. The rank of a token that is not among the alternatives is not known."""
    positions: list[dict[int, Any] | None] = [None]
    for entry in prompt.logprobs:
        ranked: dict[int, tuple[float, int | None]] = {entry.token_id: (_finite(entry.logprob), None)}
        ranked |= {token: (logprob, rank) for rank, (token, logprob) in enumerate(_alternatives(entry), 1)}
        positions.append(
            {
                token: {"logprob": logprob, "rank": rank, "decoded_token": names(token)}
                for token, (logprob, rank) in ranked.items()
            }
        )
    return positions


class CompletionLogprobs:
    """Writes one answer's log probabilities, keeping count of where each token starts in its text."""

    def __init__(self, names: TokenNames, shown_bytes: Sequence[bytes]) -> None:
        self._names = names
        self._detokenizer = Detokenizer(shown_bytes)
        self._offset = 0

    def write(self, entries: Sequence[TokenLogprob], echoed: PromptAnswers | None) -> dict[str, list[Any]]:
        columns: dict[str, list[Any]] = {
            "tokens": [],
            "token_logprobs": [],
            "top_logprobs": [],
            "text_offset": [],
        }
        if echoed is not None:
            self._write_prompt(columns, echoed)
        for entry in entries:
            self._write_token(columns, entry.token_id, entry, self._offset)
            self._offset += len(self._detokenizer.add(entry.token_id))
        return columns

    def _write_prompt(self, columns: dict[str, list[Any]], prompt: PromptAnswers) -> None:
        detokenizer = Detokenizer(self._names.token_bytes)
        pieces = [detokenizer.add(token_id) for token_id in prompt.token_ids]
        # The tokenizer may have put a BOS token or a space before the echoed text.
        offset = -max(0, "".join(pieces).find(prompt.echo))
        entries = (None, *prompt.logprobs)
        for token_id, entry, piece in zip(prompt.token_ids, entries, pieces, strict=True):
            self._write_token(columns, token_id, entry, min(max(offset, 0), len(prompt.echo)))
            offset += len(piece)
        self._offset = len(prompt.echo)

    def _write_token(
        self, columns: dict[str, list[Any]], token_id: int, entry: TokenLogprob | None, offset: int
    ) -> None:
        logprob: float | None = None
        likeliest: dict[str, float] | None = None
        if entry is not None:
            logprob, likeliest = _finite(entry.logprob), {}
            # Two ids can have one name, and then the likelier stands.
            for alternative, value in (*_alternatives(entry), (token_id, logprob)):
                likeliest.setdefault(self._names(alternative), value)
        columns["tokens"].append(self._names(token_id))
        columns["token_logprobs"].append(logprob)
        columns["top_logprobs"].append(likeliest)
        columns["text_offset"].append(offset)
