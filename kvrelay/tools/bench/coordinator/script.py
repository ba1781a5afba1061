"""What the mock node generates: text in several alphabets, so that some tokens end inside a character."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from tokenizers import Tokenizer

from kvrelay.tools.loadgen.timing import Output

_TEXT = (
    'The relay hands each prompt to one pool and its answer to another. "Why?" asked the operator.\n'
    "Because a long prompt would hold up every stream in the batch, and 256 readers would notice.\n"
    "Le café reste chaud pendant que la réponse s'écrit. 提示词在一个节点上计算。 Ответ идёт дальше. 🙂\n"
    "def total(blocks):\n    return sum(block.size for block in blocks)\n"
)


def token_at(script: Sequence[int], stream: int, position: int) -> int:
    """Each stream starts elsewhere, so a token that reached the wrong client would show."""
    return script[(stream + position) % len(script)]


class Script:
    """It uses the tokenizer directly, and so is a check on the coordinator's detokenizer."""

    def __init__(self, folder: Path) -> None:
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self.token_ids: list[int] = self._tokenizer.encode(_TEXT, add_special_tokens=False).ids
        self.vocab_size: int = self._tokenizer.get_vocab_size()

    def output(self, stream: int, length: int) -> Output:
        token_ids = [token_at(self.token_ids, stream, position) for position in range(length)]
        return Output(self._tokenizer.decode(token_ids), token_ids)
