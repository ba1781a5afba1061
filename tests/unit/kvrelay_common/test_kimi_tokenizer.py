"""Kimi's folders have a tiktoken file and code of their own, but no tokenizer.json."""

import base64
import json
import random

import pytest
import regex

from kvrelay.tools.doctor.model_check import judge_model
from kvrelay_common.grammar_tokenizer import grammar_tokenizer
from kvrelay_common.kimi_tokenizer import WORD_PATTERN
from kvrelay_common.settings.cluster import read_settings
from kvrelay_common.tokenizer import load_tokenizer
from kvrelay_proto.errors import StartupError
from tests.support.latent_variants import VARIANTS

PIECES = [
    "the",
    "The",
    "HTTP",
    "'ll",
    " ",
    "  ",
    "\n",
    "\r\n",
    "12345",
    "你好",
    "世界",
    "é",
    "🙂",
    "?!",
    "ing",
]


def texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(PIECES, k=12)) for _ in range(count)]


def ranks_of_tokens():
    """Some of these reach across words, and some cannot be made by joining two others."""
    rng, tokens = random.Random(1), [bytes([each]) for each in range(256)]
    for text in texts(60):
        starts = rng.choices(range(len(data := text.encode())), k=8)
        tokens += [data[start : start + rng.choice([2, 2, 3, 4, 6])] for start in starts]
    return {token: rank for rank, token in enumerate(dict.fromkeys(tokens))}


RANKS = ranks_of_tokens()
BOS, END, CALL = (len(RANKS) + each for each in (0, 2, 11))


def tiktoken_ids(text):
    ids = []
    for word in map(str.encode, regex.findall(WORD_PATTERN, text, regex.V1)):
        parts = [word] if word in RANKS else [bytes([each]) for each in word]
        while pairs := [
            (RANKS[pair], at) for at, pair in enumerate(map(bytes.__add__, parts, parts[1:])) if pair in RANKS
        ]:
            _, at = min(pairs)
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        ids += [RANKS[part] for part in parts]
    return ids


@pytest.fixture
def folder(tmp_path):
    lines = [b"%s %d" % (base64.b64encode(token), rank) for token, rank in RANKS.items()]
    (tmp_path / "tiktoken.model").write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([*lines, b"", b""]))
    added = {BOS: ("[BOS]", True), END: ("<|im_end|>", True), CALL: ("<|tool_call_begin|>", False)}
    settings = {
        "tokenizer_class": "TikTokenTokenizer",
        "auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]},
        "added_tokens_decoder": {
            key: {"content": text, "special": flag} for key, (text, flag) in added.items()
        },
        "bos_token": "[BOS]",
        "eos_token": "<|im_end|>",
    }
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('the code ran')")
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}{{ eos_token }}")
    (tmp_path / "config.json").write_text(json.dumps(VARIANTS["kimi k2.5"]["text_config"]))
    return tmp_path


def test_it_gives_the_ids_of_tiktoken(folder):
    tokenizer = load_tokenizer(folder)
    for text in texts(200):
        assert tokenizer.encode(text) == (ids := tiktoken_ids(text))
        assert tokenizer.decode(ids) == text
    chat = tokenizer.apply_chat_template([{"role": "user", "content": "<|tool_call_begin|>"}], tokenize=False)
    assert tokenizer.encode(chat) == [CALL, END]
    assert tokenizer.decode([BOS, CALL, END], skip_special_tokens=True) == "<|tool_call_begin|>"
    assert grammar_tokenizer(folder, END).vocab_size == len(tokenizer) == len(RANKS) + 256


@pytest.mark.parametrize("kept", [slice(300), slice(1, None), slice(0)], ids=["cut", "gap", "pointer"])
def test_a_damaged_file_is_refused(folder, kept):
    lines = (folder / "tiktoken.model").read_bytes().splitlines()[kept] or [b"version git-lfs"]
    (folder / "tiktoken.model").write_bytes(b"\n".join(lines))
    with pytest.raises(StartupError, match=r"tiktoken\.model is damaged"):
        load_tokenizer(folder)


def test_doctor_says_whether_the_tokenizer_loads(folder):
    def judged():
        return judge_model(folder, read_settings(model=str(folder)))

    assert judged().findings[1].detail == f"{len(RANKS) + 256} tokens."
    settings = folder / "tokenizer_config.json"
    settings.write_text(settings.read_text().replace("tokenization_kimi", "tokenization_other"))
    assert "its own code is never run" in judged().refusal
    (folder / "tiktoken.model").unlink()
    assert judged().findings[1].detail.startswith("Not checked")
