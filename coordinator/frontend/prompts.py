"""Turns text, token ids or a conversation into the ids that nodes run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from coordinator.bad_input import bad_request
from coordinator.frontend.chat.reply_format import PLAIN, ReplyFormat
from coordinator.frontend.tokenizer import ModelTokenizer
from kvrelay_proto.errors import Reason, RelayError
from kvrelay_proto.v1 import inference_pb2

PromptSource = str | Sequence[int] | inference_pb2.Chat


@dataclass(frozen=True, slots=True)
class Prompt:
    token_ids: Sequence[int]
    # As the user wrote it, if that is all that token_ids holds.
    text: str | None = None
    reply_format: ReplyFormat = PLAIN


def only_source(text: str, token_ids: Sequence[int], chat: inference_pb2.Chat | None = None) -> PromptSource:
    given: list[PromptSource] = [source for source in (text, token_ids, chat) if source]
    if len(given) > 1:
        raise bad_request("give the prompt in one form only: text, token ids or a chat.", "prompt")
    return given[0] if given else ""


def source_size(source: PromptSource) -> int:
    return source.ByteSize() if isinstance(source, inference_pb2.Chat) else len(source)


def check_token_ids(field: str, token_ids: Sequence[int], vocab_size: int) -> None:
    if not token_ids:
        return
    ids = np.asarray(token_ids)  # it reads a repeated field in place
    for token_id in (int(ids.min()), int(ids.max())):
        if not 0 <= token_id < vocab_size:
            raise bad_request(
                f"{field} has the token id {token_id}, outside the vocabulary of {vocab_size} "
                f"(0 to {vocab_size - 1}).",
                field,
            )


def too_long(count: int | str, limit: int) -> RelayError:
    return RelayError(
        Reason.TOO_LONG,
        # Clients such as LiteLLM know this error by OpenAI's opening words.
        f"This model's maximum context length is {limit} tokens, the completion included. "
        f"The prompt has {count} tokens. Shorten it.",
        "prompt",
    )


def read_prompt(
    tokenizer: ModelTokenizer,
    source: PromptSource,
    add_special_tokens: bool | None,
    limit: int,
    cache_salt: str = "",
) -> Prompt:
    """This may take seconds. It raises TOO_LONG if there are more than `limit` tokens."""
    reply_format = PLAIN
    if add_special_tokens is None:
        add_special_tokens = isinstance(source, str)
    if isinstance(source, inference_pb2.Chat):
        source, reply_format = tokenizer.chat_template.render(source)
    text: str | None = None
    token_ids: Sequence[int] | None
    if isinstance(source, str):
        text = source
        token_ids = tokenizer.prompt_encoder.encode(source, add_special_tokens, limit, cache_salt)
    else:
        token_ids = source
    if token_ids is None:
        raise too_long(f"more than {limit}", limit)
    if len(token_ids) > limit:
        raise too_long(len(token_ids), limit)
    check_token_ids("prompt", token_ids, tokenizer.vocab_size)
    return Prompt(token_ids, text, reply_format)


def after_prefix(tokenizer: ModelTokenizer, prefix: Sequence[int], prompt: Prompt) -> Prompt:
    """The prompt with the prefix before it, unless it begins with the prefix already."""
    prefix = list(prefix)
    head, body = _without_bos(tokenizer, prefix), _without_bos(tokenizer, list(prompt.token_ids[:]))
    if body[: len(head)] == head:
        return Prompt(prefix + body[len(head) :], prompt.text, prompt.reply_format)
    # A text can begin with the prefix and yet differ in the token that spans the prefix's end.
    if prompt.text is not None and tokenizer.decode(body).startswith(tokenizer.decode(head)):
        return prompt
    return Prompt(prefix + body, None, prompt.reply_format)


def _without_bos(tokenizer: ModelTokenizer, token_ids: list[int]) -> list[int]:
    return token_ids[1:] if token_ids[:1] == [tokenizer.bos_token_id] else token_ids
