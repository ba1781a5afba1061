import copy
import random

import pytest
from tokenizers import AddedToken, normalizers, pre_tokenizers, processors

from coordinator.frontend import token_cache
from coordinator.frontend.token_cache import CachingEncoder
from tests.support.model_tokenizers import model_tokenizer

NO_LIMIT = 2**20
WORDS = [
    "the",
    "relay",
    " ",
    "  ",
    "\n",
    "\n\n",
    "é",
    "e\u0301",
    "\u0301",
    "提示",
    "🙂",
    "<",
    "|",
    ">",
    "x",
    "12",
]
# Tokens that a careless cut would get wrong, beside two that are safe.
AWKWARD = [
    AddedToken("<|turn|>", normalized=False, special=True),
    AddedToken("<|end|>", normalized=False, rstrip=True),
    AddedToken("[left]", normalized=False, lstrip=True),
    AddedToken("[word]", normalized=False, single_word=True),
    AddedToken("name", normalized=False),
    AddedToken(" [spaced]", normalized=False),
    AddedToken("{loose}", normalized=True),
    AddedToken("(inner)", normalized=False),
    AddedToken("x(inner)", normalized=False),
    AddedToken("#tail", normalized=False),
    AddedToken("12#", normalized=False),
    AddedToken("@@", normalized=False),
]
MARKS = [token.content for token in AWKWARD]


class Counting:
    """A tokenizer that counts the characters that it is given."""

    def __init__(self, tokenizer):
        self._tokenizer, self.characters = tokenizer, 0

    def __getattr__(self, name):
        return getattr(self._tokenizer, name)

    def encode_batch_fast(self, texts, **options):
        self.characters += sum(map(len, texts))
        return self._tokenizer.encode_batch_fast(texts, **options)


def tokenizer_of(kind):
    tokenizer = copy.deepcopy(model_tokenizer("smollm" if kind.startswith("bytes") else "qwen")._tokenizer)
    if kind == "bytes with NFC and a space":
        tokenizer.normalizer = normalizers.NFC()
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=True)
    elif kind == "prepending normalizer":
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([])
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    elif kind != "bytes":
        tokenizer.normalizer = normalizers.Sequence([])
        tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=kind)
    tokenizer.add_tokens(AWKWARD)
    tokenizer.post_processor = processors.TemplateProcessing("A $0 B", special_tokens=[("A", 1), ("B", 2)])
    return tokenizer


@pytest.mark.parametrize(
    "kind", ["bytes", "bytes with NFC and a space", "prepending normalizer", "first", "always"]
)
def test_the_ids_are_those_of_a_fresh_tokenisation_however_a_text_grows_or_branches(kind, monkeypatch):
    monkeypatch.setattr(token_cache, "_MIN_SEGMENT_CHARS", 3)
    tokenizer, rng = tokenizer_of(kind), random.Random(kind)
    counting = Counting(tokenizer)
    encoder = CachingEncoder(counting, " ".join(MARKS))
    text, characters = "", 0
    for _ in range(150):
        kept = len(text) if rng.random() < 0.8 else rng.randint(0, len(text))
        text = text[:kept] + "".join(rng.choices([*WORDS, *MARKS, "@", "<|turn|>"], k=rng.randint(0, 40)))
        special = rng.random() < 0.5
        expected = tokenizer.encode(text, add_special_tokens=special).ids
        assert list(encoder.encode(text, special, NO_LIMIT)) == expected, text
        characters += len(text)
    assert counting.characters < characters / 2


def conversation(turns):
    return "".join(f"<|im_start|>user\n{turn} {'Pass the baton. ' * 80}<|im_end|>\n" for turn in range(turns))


@pytest.fixture
def counted():
    counting = Counting(model_tokenizer("smollm")._tokenizer)
    return counting, CachingEncoder(counting, "<|im_start|> <|im_end|>")


def test_a_further_turn_tokenizes_only_itself_unless_its_salt_differs(counted):
    counting, encoder = counted
    encoder.encode(conversation(20), False, NO_LIMIT, "ours")
    counting.characters = 0
    encoder.encode(conversation(21), False, NO_LIMIT, "ours")
    assert counting.characters == len(conversation(21)) - len(conversation(20))
    counting.characters = 0
    encoder.encode(conversation(21), False, NO_LIMIT, "theirs")
    assert counting.characters == len(conversation(21))


def test_the_cache_is_bounded_and_a_text_larger_than_it_is_still_right(monkeypatch):
    monkeypatch.setattr(token_cache, "_CACHE_BYTES", 3000)
    tokenizer = model_tokenizer("smollm")._tokenizer
    encoder = CachingEncoder(tokenizer, "<|im_end|>")
    text = conversation(10) + "One long turn. " * 1000
    for _ in range(2):
        assert list(encoder.encode(text, False, NO_LIMIT)) == tokenizer.encode(text).ids
    assert 0 < encoder._cache.currsize <= 3000


def test_a_huge_conversation_is_refused_before_most_of_it_is_tokenized(counted):
    counting, encoder = counted
    assert encoder.encode(conversation(2000), False, 1000) is None
    assert counting.characters == 2**15


def test_special_tokens_that_are_read_as_text_are_no_boundaries():
    tokenizer = copy.deepcopy(model_tokenizer("smollm")._tokenizer)
    tokenizer.encode_special_tokens = True
    text = conversation(3).replace(" <|", "!<|")
    assert CachingEncoder(tokenizer, "<|im_end|>").encode(text, False, NO_LIMIT) == tokenizer.encode(text).ids
